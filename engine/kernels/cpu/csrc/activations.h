// The activations that may follow a matmul.
#pragma once

#include "functions.h"

enum Kind { SILU, GELU_TANH, GELU, SIGMOID, CLAMPED_SILU };  // as ACTIVATIONS in interface.py

constexpr float CLAMP = 7;
constexpr float CLAMPED_SLOPE = 1.702f;

// The activation of `gate`, times `up`.
INLINE Vec gated(Vec gate, Vec up, i64 kind) {
  if (kind == SILU) return silu(gate) * up;
  if (kind == GELU_TANH) return gelu_tanh(gate) * up;
  if (kind == GELU) return gelu(gate) * up;
  if (kind == SIGMOID) return sigmoid(gate) * up;
  gate = clamp(gate, -INFINITY, CLAMP);
  return times_sigmoid(gate, CLAMPED_SLOPE * gate) * (clamp(up, -CLAMP, CLAMP) + 1);
}

// Of one row. `ups` may be null.
inline void activate_row(float* out, const float* gates, const float* ups, i64 width, i64 kind) {
  auto run = [=](i64 own_kind) __attribute__((always_inline)) {
    i64 i = 0;
    for (; i + LANES <= width; i += LANES)
      store(out + i, gated(load(gates + i), ups ? load(ups + i) : splat(1), own_kind));
    if (i == width) return;
    const Vec up = ups ? load_some(ups + i, width - i) : splat(1);
    store_some(out + i, width - i, gated(load_some(gates + i, width - i), up, own_kind));
  };
  // The usual kind gets a loop without branches.
  kind == SILU ? run(SILU) : run(kind);
}
