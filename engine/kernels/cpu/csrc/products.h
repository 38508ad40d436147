// Attention's two products for one run, on the vector registers.
#pragma once

#include "runs.h"

// Where each word of a run's values starts, in their first panel.
class ValueRows {
  const float* rows[SPAN / TERMS];

  // Points a word to a copy with only some of its bits, since a term outside the run may be NaN.
  void keep(i64 word, uint32_t bits, float* copy, i64 words) {
    for (i64 panel = 0; panel < words; panel += PANEL * VALUE_DEPTH)
      for (i64 i = panel; i < panel + PANEL; i += LANES)
        store(copy + i, (Vec)(load<Bits>(rows[word] + i) & bits));
    rows[word] = copy;
  }

 public:
  // `spare` has room for the `words` of one block.
  ValueRows(const Span& span, const Run& run, float* spare, i64 words) {
    for (i64 block = 0; block < SPAN / BLOCK; block++)
      for (i64 i = 0; i < VALUE_DEPTH; i++)
        rows[block * VALUE_DEPTH + i] = span.blocks[block] + i * PANEL;
    if (run.first % TERMS) keep(run.first / TERMS, 0xffff0000, spare, words);
    if (run.end % TERMS) keep(run.end / TERMS, 0xffff, spare + PANEL, words);
  }

  const float* const* from(i64 word) const { return rows + word; }
};

// `scores` and `weights` start at the run's span. While reading `own`, each prefetches `next`.
struct VectorProducts {
  // A row's weights must be padded with zero, on both sides, to a multiple of this position.
  static constexpr i64 PADDING = TERMS;
  static constexpr i64 TASK_ROWS = 48;  // the query rows that are best taken together

  const Cache& cache;
  float* spare;  // room for the values of one span

  // Stale keys at the end of a block give scores that the softmax does not read.
  void score(const Run& run, const Span& own, const Span& next, i64 rows, Rows queries,
             Rows scores) const {
    const int sharers = next.differs_from(own) ? 1 : 0;
    across(ceil_div(run.end, PANEL), WIDE, [&](i64 panel, auto vectors) {
      auto fetch = [keys = own.keys_from<vectors>(panel)](i64 d, int v) {
        return load<Words>(keys[v] + d * BLOCK);
      };
      auto ahead = [keys = next.keys_from<vectors>(panel)](i64 d, int, int) {
        UNROLL for (const float* start : keys) prefetch(start + d * BLOCK, sizeof(Vec));
      };
      tiles<vectors>(rows, queries, fetch, ahead, sharers, cache.key_depth(), ZEROS,
                     scores.at(0, panel * PANEL));
    });
    // A short run has too few tiles to prefetch a whole one.
    for (i64 i = round_up(run.end, PANEL); sharers && i < SPAN; i += BLOCK)
      prefetch(next.keys(i), cache.bytes(KEYS));
  }

  void weigh(const Run& run, const Span& own, const Span& next, i64 rows, Rows weights,
             Rows sums) const {
    const int sharers = next.differs_from(own) ? 1 : 0;
    const ValueRows values(own, run, spare, cache.words(VALUES));
    const i64 skipped = run.first / TERMS;  // in words
    const i64 depth = ceil_div(run.end, TERMS) - skipped;
    across(ceil_div(cache.value_dim(), PANEL), WIDE, [&](i64 panel, auto vectors) {
      constexpr int COLUMNS = decltype(vectors)::value * LANES;
      const i64 first = panel * PANEL * VALUE_DEPTH;
      auto fetch = [first, words = values.from(skipped)](i64 i, int v) {
        return load<Words>(words[i] + first + v / 2 * PANEL * VALUE_DEPTH + v % 2 * LANES);
      };
      auto ahead = [first, blocks = next.blocks](size_t i, int, int) {
        const float* part = blocks[i / VALUE_DEPTH] + first + i % VALUE_DEPTH * COLUMNS;
        prefetch(part, COLUMNS * sizeof(float));
      };
      const Rows target = sums.at(0, panel * PANEL);
      tiles<vectors>(rows, weights.at(0, skipped), fetch, ahead, sharers, depth, target, target);
      for (i64 i = depth; sharers && i < SPAN / TERMS; i++) ahead(i, 0, 1);
    });
  }
};
