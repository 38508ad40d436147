// Paged causal attention for any mix of prompt chunks and decodes.
//
// A task takes a few neighbouring tokens and one KV head. It computes every score, then each
// row's softmax, then the weighted values. A score stands alone, and the values are summed in one
// chain in position order, so a row's bits do not depend on which rows it meets. That leaves the
// task free to read keys once for all neighbours whose block tables agree: the tokens of one
// prompt, or the rows behind a shared prefix.
#include "functions.h"
#include "runs.h"
#include "shares.h"

namespace {

constexpr i64 TASK_ROWS = 48;         // query rows in a task
constexpr i64 TASK_SCORES = 1 << 20;  // bounds a thread's scratch in long contexts

// The sum of a row's weights. Adding up the lanes is a long chain, so it waits until several rows'
// can overlap.
struct Mass {
  Vec lanes;
  float sink;

  float total() const { return sum(lanes) + sink; }
};

// Turns base-2 scores into unnormalised weights, padded with zero. They may overwrite the scores.
Mass exponentiate(TermBits* terms, const float* scores, i64 count, float sink) {
  const float top = std::max(maximum(scores, count), sink);
  Vec total = {};
  auto convert = [&](i64 i, Vec low, Vec high) {
    low = exp2_negative(low - top);
    high = exp2_negative(high - top);
    store_terms(terms + i, low, high);
    total = total + low + high;
  };
  i64 i = 0;
  for (; i + PANEL <= count; i += PANEL) convert(i, load(scores + i), load(scores + i + LANES));
  convert(i, load_some(scores + i, count - i, -INFINITY),
          load_some(scores + i + LANES, count - i - LANES, -INFINITY));
  return {total, sink == -INFINITY ? 0 : exp2_negative(splat(sink - top))[0]};
}

// How products with keys become weights. Scores are in base 2.
struct Softmax {
  float scale;
  float soft_cap;      // or 0
  const float* sinks;  // for each query head, in base e; or null

  Mass apply(TermBits* terms, float* scores, i64 count, i64 query_head) const {
    if (soft_cap) cap_softly(scores, count, soft_cap);
    return exponentiate(terms, scores, count, sinks ? sinks[query_head] * LOG2_E : -INFINITY);
  }
};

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

struct Task {
  const Cache& cache;
  Tokens tokens;
  i64 head;
  i64 group;  // the query heads that share it

  // A row is one member of a token's group.
  template <class Work>
  INLINE void each_row(Work work) const {
    for (i64 token = 0; token < tokens.count; token++)
      for (i64 member = 0; member < group; member++) work(token * group + member, token, member);
  }

  // Stale keys at the end of a block give scores that `exponentiate` does not read.
  void score(const Runs& runs, Rows queries, Rows scores) const {
    for (const Run& run : runs.of(KEYS)) {
      const Span own = runs.read(KEYS, run);
      const Span next = runs.upcoming(KEYS, run, own);
      const int sharers = next.differs_from(own) ? 1 : 0;
      const i64 row = run.token * group;
      across(ceil_div(run.end, PANEL), WIDE, [&](i64 panel, auto vectors) {
        auto fetch = [keys = own.keys_from<vectors>(panel)](i64 d, int v) {
          return load<Words>(keys[v] + d * BLOCK);
        };
        auto ahead = [keys = next.keys_from<vectors>(panel)](i64 d, int, int) {
          UNROLL for (const float* start : keys) prefetch(start + d * BLOCK, sizeof(Vec));
        };
        tiles<vectors>(run.tokens * group, queries.at(row, 0), fetch, ahead, sharers,
                       cache.key_depth(), ZEROS, scores.at(row, run.position + panel * PANEL));
      });
      // A short run has too few tiles to prefetch a whole one.
      for (i64 i = round_up(run.end, PANEL); sharers && i < SPAN; i += BLOCK)
        prefetch(next.keys(i), cache.bytes(KEYS));
    }
  }

  void weigh(const Runs& runs, Rows weights, Rows sums, float* spare) const {
    for (const Run& run : runs.of(VALUES)) {
      const Span span = runs.read(VALUES, run);
      const Span next = runs.upcoming(VALUES, run, span);
      const int sharers = next.differs_from(span) ? 1 : 0;
      const ValueRows own(span, run, spare, cache.words(VALUES));
      const i64 row = run.token * group;
      const i64 skipped = run.first / TERMS;  // in words
      const i64 depth = ceil_div(run.end, TERMS) - skipped;
      const Rows own_weights = weights.at(row, run.position / TERMS + skipped);
      across(ceil_div(cache.value_dim(), PANEL), WIDE, [&](i64 panel, auto vectors) {
        constexpr int COLUMNS = decltype(vectors)::value * LANES;
        const i64 first = panel * PANEL * VALUE_DEPTH;
        auto fetch = [first, rows = own.from(skipped)](i64 i, int v) {
          return load<Words>(rows[i] + first + v / 2 * PANEL * VALUE_DEPTH + v % 2 * LANES);
        };
        auto ahead = [first, blocks = next.blocks](size_t i, int, int) {
          const float* part = blocks[i / VALUE_DEPTH] + first + i % VALUE_DEPTH * COLUMNS;
          prefetch(part, COLUMNS * sizeof(float));
        };
        const Rows target = sums.at(row, panel * PANEL);
        tiles<vectors>(run.tokens * group, own_weights, fetch, ahead, sharers, depth, target,
                       target);
        for (i64 i = depth; sharers && i < SPAN / TERMS; i++) ahead(i, 0, 1);
      });
    }
  }

  // Turns a row's scores into words of weights, in place.
  Mass to_weights(float* scores, i64 token, i64 query_head, const Softmax& softmax) const {
    const i64 first = tokens.first_seen(token);
    const i64 end = tokens.last_seen[token] + 1;
    TermBits* terms = reinterpret_cast<TermBits*>(scores) + first;
    if (first % TERMS) std::memset(terms - 1, 0, sizeof *terms);
    return softmax.apply(terms, scores + first, end - first, query_head);
  }

  // `in` and `out` hold one row for each token, starting at this task's query heads.
  void attend(Rows in, Rows out, const Softmax& softmax) const {
    thread_local Scratch<float> scratch;
    thread_local Scratch<Mass> mass_scratch;
    const i64 rows = tokens.count * group;
    const i64 value_dim = cache.value_dim();
    const i64 width = round_up(cache.head_dim, PANEL);
    const i64 stride = spread_stride(round_up(tokens.longest(), SPAN) + PANEL);
    float* spare = scratch.hold(cache.words(VALUES) + rows * (2 * width + stride));
    const Rows queries = {spare + cache.words(VALUES), width};
    const Rows sums = {queries[rows], width};
    const Rows scores = {sums[rows], stride};
    Mass* masses = mass_scratch.hold(rows);

    for (i64 token = 0; token < tokens.count; token++)
      prefetch(in[token], group * cache.head_dim * sizeof(float));
    const Runs runs(cache, tokens, head);
    each_row([&](i64 row, i64 token, i64 member) {
      const float* query = in[token] + member * cache.head_dim;
      auto scaled = [&](i64 d) { return load_some(query + d, cache.head_dim - d) * softmax.scale; };
      for (i64 d = 0; d < width; d += PANEL)
        store_terms(queries[row] + d / TERMS, scaled(d), scaled(d + LANES));
    });
    score(runs, queries, scores);
    each_row([&](i64 row, i64 token, i64 member) {
      prefetch(out[token] + member * value_dim, value_dim * sizeof(float));
      masses[row] = to_weights(scores[row], token, head * group + member, softmax);
    });
    std::fill(sums[0], sums[rows], 0.f);
    weigh(runs, scores, sums, spare);
    each_row([&](i64 row, i64 token, i64 member) {
      float* result = out[token] + member * value_dim;
      const float total = masses[row].total();
      for (i64 d = 0; d < value_dim; d += LANES)
        store_some(result + d, value_dim - d, load(sums[row] + d) / total);
    });
  }
};

struct Start {
  i64 token, head;
};

// A thread's share has the tokens that it has in the other kernels, so their rows are in its cache.
// Within that it takes one head at a time, whose keys then stay there too.
std::vector<Start> order_tasks(i64 tokens, i64 task_tokens, i64 kv_heads, i64 threads) {
  const i64 tasks = ceil_div(tokens, task_tokens);
  std::vector<Start> starts;
  for (i64 thread = 0; thread < threads; thread++)
    for (i64 head = 0; head < kv_heads; head++)
      for (i64 task = tasks * thread / threads; task < tasks * (thread + 1) / threads; task++)
        starts.push_back({task * task_tokens, head});
  return starts;
}

}  // namespace

// `tables[t]` is where token t's block table starts in `blocks`. `sinks` may be null.
EXPORT void attention(float* out, float* queries, void* pages, const i32* blocks, const i32* tables,
                      const i32* positions, const i32* last_seen, const float* sinks, i64 tokens,
                      i64 query_stride, i64 heads, i64 kv_heads, i64 head_dim, i64 latent, i64 fp8,
                      i64 window, double scale, double soft_cap, i64 threads) {
  if (tokens == 0) return;
  const Cache cache = {pages, blocks, kv_heads, head_dim, latent, fp8};
  const Tokens all = {tables, positions, last_seen, tokens, window};
  const Softmax softmax = {float(scale * LOG2_E), float(soft_cap * LOG2_E), sinks};
  const Rows in = {queries, query_stride};
  const Rows results = {out, heads * cache.value_dim()};
  const i64 group = heads / kv_heads;
  const i64 rows = std::min(TASK_ROWS, TASK_SCORES / all.longest());
  const i64 size = std::max<i64>(1, std::min(rows / group, tokens * kv_heads / (2 * threads)));
  const std::vector<Start> starts = order_tasks(tokens, size, kv_heads, threads);
  Shares shares(starts.size(), threads);
#pragma omp parallel num_threads(threads)
  shares.run([&](i64 index) {
    const auto [first, head] = starts[index];
    const Task task = {cache, all.some(first, size), head, group};
    task.attend(in.at(first, head * group * head_dim),
                results.at(first, head * group * cache.value_dim()), softmax);
  });
}
