// How each precision of weights lies in a panel, and what inputs it takes.
#pragma once

#include "amx.h"
#include "matrix.h"
#include "scratch.h"

// A format is DEPTH rows of a panel, and gives the operands of either half. These three widen
// theirs in registers; measured, that beats a float32 copy.
struct Float32 {
  static constexpr int DEPTH = 1;
  float values[PANEL];
  static int place(int column, i64) { return column; }
  INLINE Vec operand(int half) const { return load(values + half * LANES); }
};

struct Float16 {
  static constexpr int DEPTH = 1;
  uint16_t values[PANEL];
  static int place(int column, i64) { return column; }
  INLINE Vec operand(int half) const { return load_half(values + half * LANES); }
};

// The halves of the row are interleaved, so that a shift gives one and a mask the other.
struct BFloat16 {
  static constexpr int DEPTH = 1;
  uint16_t values[PANEL];
  static int place(int column, i64) { return column % LANES * 2 + column / LANES; }
  INLINE Vec operand(int half) const {
    Bits both = load<Bits>(values);
    return (Vec)(half ? both & 0xffff0000u : both << 16);
  }
};

template <class Format>
float value_of(const Format& row, int column, i64) {
  return row.operand(column / LANES)[column % LANES];
}

template <class Format>
Rows inputs_for(const Format*, Rows x, i64) {
  return x;
}

#if defined(__AVX512BF16__)
// Two rows, interleaved, that the processor multiplies as they are.
struct BFloat16Words {
  static constexpr int DEPTH = 2;
  uint16_t values[2 * PANEL];
  static int place(int column, i64 k) { return 2 * column + k % 2; }
  INLINE Words operand(int half) const { return {load(values + half * PANEL)}; }
};

inline float value_of(const BFloat16Words& rows, int column, i64 k) {
  const uint32_t bits = uint32_t{rows.values[rows.place(column, k)]} << 16;
  return load<float>(&bits);
}

// A rounded copy, which lasts until this thread's next call.
inline Rows inputs_for(const BFloat16Words*, Rows x, i64 rows) {
  thread_local Scratch<float> scratch;
  const i64 stride = spread_stride(x.stride / TERMS);
  const Rows words = {scratch.hold(rows * stride), stride};
  for (i64 row = 0; row < rows; row++) narrow(words[row], x[row], x.stride);
  return words;
}

// The same, where a panel is whole steps of AMX.
struct AmxWords : BFloat16Words {};

inline float value_of(const AmxWords& rows, int column, i64 k) {
  return value_of(static_cast<const BFloat16Words&>(rows), column, k);
}

inline Rows inputs_for(const AmxWords* weights, Rows x, i64 rows) {
  return inputs_for(static_cast<const BFloat16Words*>(weights), x, rows);
}
#endif

template <class Work>
void with_format(void* weight, i64 format, [[maybe_unused]] i64 inputs, Work work) {
#if defined(__AMX_BF16__)
  if (format == BFLOAT16 && inputs % (AMX_DEPTH * TERMS) == 0)
    return work(static_cast<AmxWords*>(weight));
#endif
#if defined(__AVX512BF16__)
  if (format == BFLOAT16 && inputs % 2 == 0) return work(static_cast<BFloat16Words*>(weight));
#endif
  if (format == FLOAT32) work(static_cast<Float32*>(weight));
  if (format == FLOAT16) work(static_cast<Float16*>(weight));
  if (format == BFLOAT16) work(static_cast<BFloat16*>(weight));
}
