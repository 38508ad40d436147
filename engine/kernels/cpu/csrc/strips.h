// Quantised weights lie in strips: [strip][lane][STRIP outputs], where a lane is 32 bits of one
// output's consecutive codes.
#pragma once

#include "matrix.h"

// A strip is as wide as registers allow, since a lone row needs several chains to hide latency.
constexpr int VECTORS = 2 * WIDE;
constexpr int STRIP = VECTORS * LANES;
constexpr int HEIGHT = std::min(6, 2 * ROWS / VECTORS);  // of a tile

// One strip of one matrix in a stack.
struct Strip {
  i64 column;  // its first, in the whole stack
  i64 lanes;
  const Bits* codes;
  const float* row_scales;
  const float* bias;  // or null

  Strip(const Matrix& matrix, i64 number, i64 strip, i64 lanes)
      : column(number * matrix.width + strip * STRIP),
        lanes(lanes),
        codes(static_cast<const Bits*>(matrix.data) + column / LANES * lanes),
        row_scales(matrix.row_scales + column),
        bias(matrix.bias ? matrix.bias + column : nullptr) {}

  // The end of every quantised product.
  INLINE Vec rescale(Vec sums, int vector, float input_scale) const {
    const Vec offset = bias ? load(bias + vector * LANES) : Vec{};
    return sums * load(row_scales + vector * LANES) * input_scale + offset;
  }
};
