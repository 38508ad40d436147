// Attention's two products for one run, on AMX. A block of the cache is one panel of keys, and one
// step of values.
#pragma once

#include "products.h"

class AmxProducts {
  const Cache& cache;
  float* spare;
  Amx amx;

  // A copy of a block's values, with zero outside its tokens [first, end): there they may be NaN.
  const float* masked(const float* values, i64 first, i64 end, float* copy) const {
    auto bits_of = [=](i64 token) { return first <= token && token < end ? 0xffffu : 0; };
    for (i64 word = 0; word < VALUE_DEPTH; word++) {
      const uint32_t bits = bits_of(TERMS * word) | bits_of(TERMS * word + 1) << 16;
      for (i64 panel = word * PANEL; panel < cache.words(VALUES); panel += AMX_STEP)
        UNROLL for (i64 i : {panel, panel + LANES})
          store(copy + i, (Vec)(load<Bits>(values + i) & bits));
    }
    return copy;
  }

 public:
  // A weight of zero changes no sum, so a run's tokens need not end at the same position.
  static constexpr i64 PADDING = SPAN;
  static constexpr i64 TASK_ROWS = 3 * AMX_ROWS;

  AmxProducts(const Cache& cache, float* spare) : cache(cache), spare(spare) {}

  void score(const Run& run, const Span& own, const Span& next, i64 rows, Rows queries,
             Rows scores) {
    if (cache.key_depth() % AMX_DEPTH)
      return VectorProducts{cache, spare}.score(run, own, next, rows, queries, scores);
    const i64 steps = cache.key_depth() / AMX_DEPTH;
    const i64 blocks = ceil_div(run.end, BLOCK);
    for (i64 block = 0; block < blocks; block++)
      amx.multiply(rows, queries, Steps{own.blocks[block]}, Steps{next.blocks[block]}, steps, ZEROS,
                   scores.at(0, block * BLOCK));
    for (i64 block = blocks; block < SPAN / BLOCK; block++)
      prefetch(next.blocks[block], cache.bytes(KEYS));
  }

  void weigh(const Run& run, Span own, const Span& next, i64 rows, Rows weights, Rows sums) {
    const i64 skipped = run.first / BLOCK;
    const i64 steps = ceil_div(run.end, BLOCK) - skipped;
    for (i64 block = skipped; block < skipped + steps; block++) {
      const i64 first = run.first - block * BLOCK;
      const i64 end = run.end - block * BLOCK;
      float* copy = spare + block * cache.words(VALUES);
      if (first > 0 || end < BLOCK) own.blocks[block] = masked(own.blocks[block], first, end, copy);
    }
    for (i64 panel = 0; panel * PANEL < cache.value_dim(); panel++) {
      auto fetch = [&](i64 step) { return own.blocks[skipped + step] + panel * AMX_STEP; };
      auto ahead = [&](i64 step) { return next.blocks[step] + panel * AMX_STEP; };
      const Rows target = sums.at(0, panel * PANEL);
      amx.multiply(rows, weights.at(0, skipped * AMX_DEPTH), fetch, ahead, steps, target, target);
    }
    for (i64 block = steps; block < SPAN / BLOCK; block++)
      prefetch(next.blocks[block], cache.bytes(VALUES));
  }
};
