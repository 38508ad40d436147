// What Python needs to know about this build and this processor.
#if defined(__AMX_BF16__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "cache.h"

namespace {

i64 burn_one_core(i64 turns) {
  if constexpr (HAS_AMX) return Amx().burn(turns);
  Vec chains[2 * ROWS], factor = splat(1.f / turns);
  UNROLL for (int i = 0; i < 2 * ROWS; i++) chains[i] = splat(i);
  for (i64 turn = 0; turn < turns; turn++)
    UNROLL for (Vec& chain : chains) chain = fma(factor, Words{factor}, chain);
  float result = 0;
  UNROLL for (Vec& chain : chains) result += sum(chain);
  return result > 0 ? turns * 2 * ROWS * LANES * TERMS : 0;  // used, so not optimised away
}

}  // namespace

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

// Asked of the AMX build. Linux keeps AMX's registers from a process until it asks for them.
EXPORT i64 enable_amx() {
#if defined(__AMX_BF16__)
  constexpr int ARCH_REQ_XCOMP_PERM = 0x1023;
  constexpr int XFEATURE_XTILEDATA = 18;
  if (__builtin_cpu_supports("amx-bf16"))
    return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
#endif
  return 0;
}

// Multiply-adds that touch no memory, to measure the machine's peak. Returns the operations done.
EXPORT i64 burn(i64 turns, i64 threads) {
  i64 multiply_adds = 0;
#pragma omp parallel num_threads(threads) reduction(+ : multiply_adds)
  multiply_adds += burn_one_core(turns);
  return 2 * multiply_adds;
}
