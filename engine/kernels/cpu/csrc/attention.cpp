// Paged causal attention for any mix of prompt chunks and decodes.
//
// A task takes a few neighbouring tokens and one KV head. It computes every score, then each
// row's softmax, then the weighted values. A score stands alone, and the values are summed in
// position order, so a row's bits do not depend on which rows it meets. That leaves the task free
// to read keys once for all neighbours whose block tables agree: the tokens of one prompt, or the
// rows behind a shared prefix.
#include "amx_products.h"
#include "functions.h"
#include "shares.h"

namespace {

using Products = std::conditional_t<HAS_AMX, AmxProducts, VectorProducts>;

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

// Of whole vectors.
bool has_nan(const float* x, i64 count) {
  Vec total = {};
  for (i64 i = 0; i < count; i += LANES) total += load(x + i);
  return std::isnan(sum(total));
}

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

  void score(Products& products, const Runs& runs, Rows queries, Rows scores) const {
    for (const Run& run : runs.of(KEYS)) {
      const Span own = runs.read(KEYS, run);
      const i64 row = run.token * group;
      products.score(run, own, runs.upcoming(KEYS, run, own), run.tokens * group,
                     queries.at(row, 0), scores.at(row, run.position));
    }
  }

  void weigh(Products& products, const Runs& runs, Rows weights, Rows sums) const {
    for (const Run& run : runs.of(VALUES)) {
      const Span own = runs.read(VALUES, run);
      const i64 row = run.token * group;
      products.weigh(run, own, runs.upcoming(VALUES, run, own), run.tokens * group,
                     weights.at(row, run.position / TERMS), sums.at(row, 0));
    }
  }

  // Turns a row's scores into words of weights, in place.
  Mass to_weights(float* scores, i64 token, i64 query_head, const Softmax& softmax) const {
    const i64 first = tokens.first_seen(token);
    const i64 end = tokens.last_seen[token] + 1;
    TermBits* terms = reinterpret_cast<TermBits*>(scores);
    const Mass mass = softmax.apply(terms + first, scores + first, end - first, query_head);
    const i64 before = first % Products::PADDING;
    const i64 after = round_up(end, Products::PADDING) - end;
    if (before) std::memset(terms + first - before, 0, before * sizeof *terms);
    if (after) std::memset(terms + end, 0, after * sizeof *terms);
    return mass;
  }

  // `in` and `out` hold one row for each token, starting at this task's query heads.
  void attend(Rows in, Rows out, const Softmax& softmax) const {
    thread_local Scratch<float> scratch;
    thread_local Scratch<Mass> mass_scratch;
    const i64 rows = tokens.count * group;
    const i64 value_dim = cache.value_dim();
    const i64 width = round_up(cache.head_dim, PANEL);
    const i64 stride = spread_stride(round_up(tokens.longest(), SPAN) + PANEL);
    const i64 span_words = SPAN / BLOCK * cache.words(VALUES);
    float* spare = scratch.hold(span_words + rows * (2 * width + stride));
    const Rows queries = {spare + span_words, width};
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
    Products products = {cache, spare};
    score(products, runs, queries, scores);
    each_row([&](i64 row, i64 token, i64 member) {
      prefetch(out[token] + member * value_dim, value_dim * sizeof(float));
      masses[row] = to_weights(scores[row], token, head * group + member, softmax);
    });
    std::fill(sums[0], sums[rows], 0.f);
    weigh(products, runs, scores, sums);
    each_row([&](i64 row, i64 token, i64 member) {
      float* result = out[token] + member * value_dim;
      const float total = masses[row].total();
      for (i64 d = 0; d < value_dim; d += LANES)
        store_some(result + d, value_dim - d, load(sums[row] + d) / total);
    });
    // On AMX a token meets its neighbours' values with a weight of zero, which a NaN survives.
    if (HAS_AMX && tokens.count > 1 && has_nan(sums[0], rows * width))
      for (i64 token = 0; token < tokens.count; token++) {
        const Task alone = {cache, tokens.some(token, 1), head, group};
        alone.attend(in.at(token, 0), out.at(token, 0), softmax);
      }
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
  const i64 rows = std::min(Products::TASK_ROWS, TASK_SCORES / all.longest());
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
