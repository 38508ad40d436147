// What the tile multiplies: 32-bit words, each of TERMS neighbouring terms of a sum. A word is one
// float, except in the bfloat16 build, where one instruction adds the products of two terms.
#pragma once

#include "simd.h"

#if defined(__AVX512BF16__)
constexpr int TERMS = 2;
using TermBits = uint16_t;

struct Words {
  Vec bits;
};

INLINE Vec fma(Vec a, Words b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b.bits); }

// Rounds `count` floats to words, padded with zero. The two may overlap, unless `to` is the later.
INLINE void narrow(float* to, const float* from, i64 count) {
  i64 i = 0;
  for (; i + 2 * LANES <= count; i += 2 * LANES)
    store(to + i / 2, (Vec)_mm512_cvtne2ps_pbh(load(from + i + LANES), load(from + i)));
  if (i == count) return;
  const Vec low = load_some(from + i, count - i);
  const Vec high = load_some(from + i + LANES, count - i - LANES);
  store_some(to + i / 2, ceil_div(count - i, 2), (Vec)_mm512_cvtne2ps_pbh(high, low));
}

INLINE Vec load_terms(const float* words) { return load_bfloat16((const uint16_t*)words); }

// Rounds two vectors, and stores them as consecutive terms.
INLINE void store_terms(void* to, Vec low, Vec high) {
  store(static_cast<float*>(to), (Vec)_mm512_cvtne2ps_pbh(high, low));
}
#else
constexpr int TERMS = 1;
using TermBits = uint32_t;
using Words = Vec;

INLINE void narrow(float* to, const float* from, i64 count) {
  if (to != from) std::copy_n(from, count, to);
}

INLINE Vec load_terms(const float* words) { return load(words); }

INLINE void store_terms(void* to, Vec low, Vec high) {
  store(static_cast<float*>(to), low);
  store(static_cast<float*>(to) + LANES, high);
}
#endif

// Of whole vectors of terms.
INLINE float sum_terms(const float* words, i64 count) {
  Vec total = {};
  for (i64 i = 0; i < count; i += LANES) total += load_terms(words + i / TERMS);
  return sum(total);
}
