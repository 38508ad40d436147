// Paged causal attention for any mix of prompt chunks and decodes.
//
// A task takes a few neighbouring tokens and one KV head. It computes every score, then each
// row's softmax, then the weighted values. A score stands alone, and the values are summed in one
// chain in position order, so a row's bits do not depend on which rows it meets. That leaves the
// task free to read keys once for all neighbours whose block tables agree: the tokens of one
// prompt, or the rows behind a shared prefix.
#include <vector>

#include "cache.h"

namespace {

constexpr i64 SPAN = 64;                // positions over which tables are compared
constexpr i64 TASK_ROWS = 48;           // query rows in a task
constexpr i64 TASK_SCORES = 1 << 20;    // bounds a thread's scratch in long contexts

// `tokens` neighbours that all see the same entries [skipped, keys) of the span at `position`.
struct Run {
  i64 token, tokens, position, skipped, keys;
};

// Per thread, and kept between calls.
struct Scratch {
  std::vector<Run> runs;
  std::vector<float> floats;
};

// Turns base-2 scores into unnormalised weights in place, and returns their sum.
float exponentiate(float* scores, i64 count) {
  const float top = maximum(scores, count);
  store(scores + count, splat(-INFINITY));
  Vec total = {};
  for (i64 i = 0; i < count; i += LANES) {
    Vec weights = exp2_negative(load(scores + i) - top);
    store(scores + i, weights);
    total += weights;
  }
  return sum(total);
}

struct Task {
  const Cache& cache;
  const i32 *positions, *tables;  // of this task's tokens
  i64 tokens, head, group;        // `group` query heads share the KV head
  i64 window;
  std::vector<Run>& runs;

  i64 oldest(i64 token) const { return std::max<i64>(0, positions[token] + 1 - window); }

  i64 hidden(i64 token, i64 position) const {
    return std::clamp<i64>(oldest(token) - position, 0, SPAN);
  }

  i64 visible(i64 token, i64 position) const {
    return std::clamp<i64>(positions[token] + 1 - position, 0, SPAN);
  }

  bool joins(const Run& run, i64 token) const {
    auto table = [&](i64 t) { return cache.blocks + tables[t] + run.position / BLOCK; };
    return visible(token, run.position) == run.keys && hidden(token, run.position) == run.skipped &&
           std::equal(table(token), table(token) + ceil_div(run.keys, BLOCK), table(run.token));
  }

  void find_runs(i64 longest) {
    runs.clear();
    for (i64 position = 0; position < longest; position += SPAN)
      for (i64 token = 0; token < tokens;) {
        Run run = {token++, 1, position, hidden(run.token, position), visible(run.token, position)};
        if (run.skipped == run.keys) continue;
        for (; token < tokens && joins(run, token); token++) run.tokens++;
        runs.push_back(run);
      }
  }

  // Pages lie scattered, which defeats the hardware's prefetcher: each run fetches for the next.
  const Run& after(const Run& run) const { return &run == &runs.back() ? run : (&run)[1]; }

  // Stale keys at the end of a block give scores that `exponentiate` overwrites.
  const float* keys(const Run& run, i64 offset) const {
    return cache.key(tables[run.token], run.position + (offset < run.keys ? offset : 0), head);
  }

  void score(Rows queries, Rows scores) const {
    for (const Run& run : runs)
      for (i64 i = 0; i < run.keys; i += PANEL) {
        auto fetch = [left = keys(run, i), right = keys(run, i + LANES)](i64 d) {
          return Pair<Words>{load<Words>(left + d * BLOCK), load<Words>(right + d * BLOCK)};
        };
        auto ahead = [left = keys(after(run), i), right = keys(after(run), i + LANES)](i64 d) {
          prefetch(left + d * BLOCK, sizeof(Vec)), prefetch(right + d * BLOCK, sizeof(Vec));
        };
        tiles(run.tokens * group, queries.at(run.token * group, 0), fetch, ahead,
              cache.key_depth(), ZEROS, scores.at(run.token * group, run.position + i));
      }
  }

  void find_values(const Run& run, const float** rows) const {
    for (i64 i = 0; i < SPAN; i += BLOCK) {
      auto first = cache.value(tables[run.token], run.position + (i < run.keys ? i : 0), head);
      for (i64 j = 0; j < VALUE_DEPTH; j++) rows[i / TERMS + j] = first + j * PANEL;
    }
  }

  void weigh(Rows weights, Rows sums) const {
    const float *storage[2][SPAN / TERMS], **values = storage[0], **next = storage[1];
    find_values(runs.front(), next);
    for (const Run& run : runs) {
      std::swap(values, next);
      find_values(after(run), next);
      const i64 skipped = run.skipped / TERMS, depth = ceil_div(run.keys, TERMS) - skipped;
      const i64 first = run.skipped % TERMS, end = run.keys - skipped * TERMS;
      for (i64 d = 0; d < cache.head_dim; d += PANEL) {
        auto fetch = [=, values = values + skipped, at = d * VALUE_DEPTH](i64 i) {
          return Pair<Words>{load_within(values[i] + at, i, first, end),
                             load_within(values[i] + at + LANES, i, first, end)};
        };
        auto ahead = [next, at = d * VALUE_DEPTH](i64 i) {
          prefetch(next[i] + at, 2 * sizeof(Vec));
        };
        Rows target = sums.at(run.token * group, d);
        tiles(run.tokens * group, weights.at(run.token * group, run.position / TERMS + skipped),
              fetch, ahead, depth, target, target);
      }
    }
  }

  // `in` and `out` hold one row for each token, starting at this task's query heads.
  void attend(Rows in, Rows out, float scale, std::vector<float>& floats) {
    const i64 dim = cache.head_dim, width = cache.value_width(), rows = tokens * group;
    const i64 longest = *std::max_element(positions, positions + tokens) + 1;
    const i64 stride = round_up(longest, SPAN) + 16;  // off a power of two, for L1's sets
    floats.resize(std::max<size_t>(floats.size(), rows * (2 * width + stride + 1) + 16));
    Rows queries = {(float*)round_up((i64)floats.data(), 64), width};
    Rows sums = {queries[rows], width}, scores = {sums[rows], stride};
    float* totals = scores[rows];
    auto place = [&](Rows of, i64 row) { return of[row / group] + row % group * dim; };

    for (i64 row = 0; row < rows; row++) {
      std::transform(place(in, row), place(in, row) + dim, queries[row],
                     [scale](float q) { return q * scale; });
      narrow(queries[row], queries[row], dim);
    }
    find_runs(longest);
    score(queries, scores);
    for (i64 row = 0; row < rows; row++) {
      const i64 first = oldest(row / group), end = positions[row / group] + 1;
      const i64 word = first / TERMS;
      totals[row] = exponentiate(scores[row] + first, end - first);
      std::fill(scores[row] + word * TERMS, scores[row] + first, 0.f);
      narrow(scores[row] + word, scores[row] + word * TERMS, end - word * TERMS);
    }
    std::fill(sums[0], sums[rows], 0.f);
    weigh(scores, sums);
    for (i64 row = 0; row < rows; row++)
      std::transform(sums[row], sums[row] + dim, place(out, row),
                     [total = totals[row]](float s) { return s / total; });
  }
};

}  // namespace

// `tables[t]` is where token t's block table starts in `blocks`.
EXPORT void attention(float* out, float* queries, float* pages, const i32* blocks,
                      const i32* tables, const i32* positions, i64 tokens, i64 query_stride,
                      i64 heads, i64 kv_heads, i64 head_dim, i64 window, double scale,
                      i64 threads) {
  const Cache cache = {pages, blocks, kv_heads, head_dim};
  const i64 group = heads / kv_heads;
  const i64 longest = *std::max_element(positions, positions + tokens) + 1;
  const i64 rows = std::min(TASK_ROWS, TASK_SCORES / longest);
  const i64 size = std::max<i64>(1, std::min(rows / group, tokens * kv_heads / (2 * threads)));
#pragma omp parallel for schedule(dynamic) collapse(2) num_threads(threads)
  for (i64 head = 0; head < kv_heads; head++)
    for (i64 first = 0; first < tokens; first += size) {
      thread_local Scratch scratch;
      const i64 count = std::min(size, tokens - first), column = head * group * head_dim;
      Task task = {cache, positions + first, tables + first, count, head, group, window,
                   scratch.runs};
      task.attend(Rows{queries, query_stride}.at(first, column),
                  Rows{out, heads * head_dim}.at(first, column), scale * LOG2_E, scratch.floats);
    }
}
