// The vector type and the few primitives that differ between instruction sets.
// Everything is compiled with -ffp-contract=off: the only fused operations are the written ones,
// so two instantiations of one template round alike.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")

using i32 = int32_t;
using i64 = int64_t;

// ROWS is the height of the register tile: 2 * ROWS accumulators and their operands must fit.
#if defined(__AVX512F__)
constexpr int LANES = 16, ROWS = 12;
#elif defined(__AVX2__)
constexpr int LANES = 8, ROWS = 6;
#elif defined(__aarch64__)
constexpr int LANES = 4, ROWS = 8;
#else
constexpr int LANES = 4, ROWS = 4;
#endif

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = i32 __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));

template <class V = Vec>
INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }
INLINE Vec splat(float x) { return x - Vec{}; }

// Reads go only as far as L2, which can wait for more lines at once than L1.
template <bool WRITE = false>
INLINE void prefetch(const void* from, size_t bytes) {
  asm volatile("");  // GCC drops the calls of a function that only prefetches
  UNROLL for (size_t line = 0; line < bytes; line += 64)
    __builtin_prefetch(static_cast<const char*>(from) + line, WRITE, WRITE ? 3 : 2);
}

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// The size of the fewest equal parts of `whole` that are no larger than `most`.
constexpr i64 even_part(i64 whole, i64 most) { return ceil_div(whole, ceil_div(whole, most)); }

// A stride for rows of `width` floats that spreads them over L1's sets: an odd number of lines.
constexpr i64 spread_stride(i64 width) { return (ceil_div(width, 16) | 1) * 16; }

#if defined(__AVX512F__)
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec load_half(const uint16_t* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
#elif defined(__AVX2__)
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec load_half(const uint16_t* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
#elif defined(__aarch64__)
INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec load_half(const uint16_t* p) { return vcvt_f32_f16(load<float16x4_t>(p)); }
#else
INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Vec load_half(const uint16_t* p) {
  Bits half = {p[0], p[1], p[2], p[3]}, size = (half & 0x7fff) << 13;
  Bits finite = (Bits)((Vec)size * 0x1p112f);  // moves the exponent's bias, subnormals included
  return (Vec)((size >= 0x0f800000 ? size | 0x7f800000 : finite) | (half & 0x8000) << 16);
}
#endif

// Each of LANES small integers in a lane of its own. GCC does not find these instructions itself.
#if defined(__AVX512F__)
INLINE Ints extend(const int8_t* p) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(p)); }
INLINE Ints extend(const uint16_t* p) { return (Ints)_mm512_cvtepu16_epi32(load<__m256i>(p)); }
#elif defined(__AVX2__)
INLINE Ints extend(const int8_t* p) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(p)); }
INLINE Ints extend(const uint16_t* p) { return (Ints)_mm256_cvtepu16_epi32(load<__m128i>(p)); }
#else
template <class Small>
INLINE Ints extend(const Small* p) {
  return Ints{p[0], p[1], p[2], p[3]};
}
#endif

INLINE Vec load_int8(const int8_t* p) { return __builtin_convertvector(extend(p), Vec); }
INLINE Vec load_bfloat16(const uint16_t* p) { return (Vec)((Bits)extend(p) << 16); }

// By way of 16 bits, or GCC would take the lanes one by one.
INLINE void store_low_bytes(void* to, Ints v) {
  using Shorts = int16_t __attribute__((vector_size(2 * LANES)));
  using Bytes = int8_t __attribute__((vector_size(LANES)));
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(v, Shorts), Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

#if defined(__AVX512F__)
INLINE __mmask16 first_lanes(i64 count) { return (1 << std::max<i64>(count, 0)) - 1; }
#endif

// The first `count` floats, then `fill`. Never reads past them.
INLINE Vec load_some(const float* from, i64 count, float fill = 0) {
  if (count >= LANES) return load(from);
#if defined(__AVX512F__)
  return _mm512_mask_loadu_ps(splat(fill), first_lanes(count), from);
#else
  Vec v = splat(fill);
  for (int i = 0; i < count; i++) v[i] = from[i];
  return v;
#endif
}

INLINE void store_some(float* to, i64 count, Vec v) {
  if (count >= LANES) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, first_lanes(count), v);
#else
  for (int i = 0; i < count; i++) to[i] = v[i];
#endif
}

// Keeps NaN.
INLINE Vec clamp(Vec x, float low, float high) {
  x = x < low ? splat(low) : x;
  return x > high ? splat(high) : x;
}

INLINE float sum(Vec v) {
  float total = 0;
  for (int i = 0; i < LANES; i++) total += v[i];
  return total;
}

// Ignores NaN.
INLINE float maximum(const float* x, i64 count) {
  auto larger = [](Vec v, Vec best) { return v > best ? v : best; };
  Vec even = splat(-INFINITY);
  Vec odd = even;  // two chains hide the latency
  i64 i = 0;
  for (; i + 2 * LANES <= count; i += 2 * LANES) {
    even = larger(load(x + i), even);
    odd = larger(load(x + i + LANES), odd);
  }
  for (; i < count; i += LANES) even = larger(load_some(x + i, count - i, -INFINITY), even);
  even = larger(odd, even);
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(even);
#else
  float top = -INFINITY;
  for (int lane = 0; lane < LANES; lane++) top = std::max(top, even[lane]);
  return top;
#endif
}

constexpr float LOG2_E = 1.44269504f;

// 2^x for x <= 0, within 2e-7. Keeps NaN, and is exactly 0 below -100, clear of subnormals.
INLINE Vec exp2_negative(Vec x) {
  const Vec rounder = splat(0x1.8p23f + 127);  // the sum's low bits are the biased exponent
  Vec shifted = x + rounder, r = x - (shifted - rounder);
  Vec fit = splat(0.00132647271f);  // minimax on [-0.5, 0.5]
  UNROLL for (float term : {0.00967151286f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.f})
    fit = fma(fit, r, splat(term));
  return x < -100.f ? Vec{} : fit * (Vec)((Bits)shifted << 23);
}

INLINE Vec exp_negative(Vec x) { return exp2_negative(x * LOG2_E); }
