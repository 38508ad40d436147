// What Python needs to know about this build and this processor.
#include "cache.h"

EXPORT i64 panel() { return PANEL; }
EXPORT i64 block_size() { return BLOCK; }

EXPORT i64 page_bytes(i64 head_dim, i64 latent, i64 fp8) {
  return Cache{nullptr, nullptr, 1, head_dim, latent, fp8}.page_bytes();
}

// The widest vectors that this processor and its operating system can run. Asked of the baseline
// build, which runs everywhere.
EXPORT i64 widest_lanes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw")) return 16;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}

// Asked of the bfloat16 build, since older compilers do not know the name.
EXPORT i64 multiplies_bfloat16() {
#if defined(__AVX512BF16__)
  if (__builtin_cpu_supports("avx512bf16")) return 1;
#endif
  return 0;
}

// Multiply-adds that touch no memory, to measure the machine's peak. Returns the operations done.
EXPORT i64 burn(i64 turns, i64 threads) {
  float result = 0;
#pragma omp parallel num_threads(threads) reduction(+ : result)
  {
    Vec chains[2 * ROWS], factor = splat(1.f / turns);
    UNROLL for (int i = 0; i < 2 * ROWS; i++) chains[i] = splat(i);
    for (i64 turn = 0; turn < turns; turn++)
      UNROLL for (Vec& chain : chains) chain = fma(factor, Words{factor}, chain);
    UNROLL for (Vec& chain : chains) result += sum(chain);
  }
  const i64 multiply_adds = threads * turns * 2 * ROWS * LANES * TERMS;
  return result > 0 ? 2 * multiply_adds : 0;  // used, so not optimised away
}
