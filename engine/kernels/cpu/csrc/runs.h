// Finds the neighbouring tokens that see the same stretch of the cache, and reads it for them.
#pragma once

#include <vector>

#include "cache.h"
#include "scratch.h"

constexpr i64 SPAN = 64;  // positions over which tables are compared

// Consecutive tokens of a step, and the positions that each attends to.
struct Tokens {
  const i32* tables;
  const i32* positions;
  const i32* last_seen;
  i64 count;
  i64 window;

  i64 first_seen(i64 token) const { return std::max<i64>(0, positions[token] + 1 - window); }
  i64 longest() const { return *std::max_element(last_seen, last_seen + count) + 1; }

  Tokens some(i64 first, i64 most) const {
    return {tables + first, positions + first, last_seen + first, std::min(most, count - first),
            window};
  }
};

// `tokens` neighbours that all read the same entries [first, end) of the span at `position`.
struct Run {
  i64 token, tokens;
  i64 position;
  i64 first, end;
};

// The keys or the values of each block of a span, as words.
struct Span {
  const float* blocks[SPAN / BLOCK];

  const float* keys(i64 offset) const { return blocks[offset / BLOCK] + offset % BLOCK; }

  bool differs_from(const Span& other) const {
    return std::memcmp(blocks, other.blocks, sizeof blocks) != 0;
  }

  // Where each of a tile's vectors starts, from a panel of positions.
  template <int VECTORS>
  std::array<const float*, VECTORS> keys_from(i64 panel) const {
    std::array<const float*, VECTORS> starts;
    for (int v = 0; v < VECTORS; v++) starts[v] = keys(panel * PANEL + v * LANES);
    return starts;
  }
};

// The runs of some tokens, in position order. A thread may have one of these at a time.
class Runs {
  using Lists = std::array<std::vector<Run>, 2>;  // for each Part

  const Cache& cache;
  const Tokens& tokens;
  const i64 head;
  Lists& lists = storage();

  static Lists& storage() {
    thread_local Lists kept;
    return kept;
  }

  Run alone(i64 token, i64 position) const {
    const i64 first = std::clamp<i64>(tokens.first_seen(token) - position, 0, SPAN);
    const i64 end = std::clamp<i64>(tokens.last_seen[token] + 1 - position, 0, SPAN);
    return {token, 1, position, first, end};
  }

  // Scores stand alone, so a token may get some that it does not need. Values must match exactly,
  // except on AMX, whose weights are padded with zero.
  bool can_join(Part part, const Run& run, const Run& next) const {
    if (next.position != run.position || next.token != run.token + run.tokens) return false;
    const bool is_equal = run.first == next.first && run.end == next.end;
    if (part == VALUES && !HAS_AMX && !is_equal) return false;
    const i32* ours = cache.blocks + tokens.tables[run.token] + run.position / BLOCK;
    const i32* theirs = cache.blocks + tokens.tables[next.token] + run.position / BLOCK;
    if (ours == theirs) return true;
    return run.end == next.end && std::equal(ours, ours + ceil_div(run.end, BLOCK), theirs);
  }

  void add(Part part, const Run& next) {
    std::vector<Run>& runs = lists[part];
    if (runs.empty() || !can_join(part, runs.back(), next)) return runs.push_back(next);
    runs.back().tokens += next.tokens;
    runs.back().first = std::min(runs.back().first, next.first);
    runs.back().end = std::max(runs.back().end, next.end);
  }

  // What is read after `run`: the next one, and after the last keys the first values.
  Span locate_next(Part part, const Run& run) const {
    if (&run != &of(part).back()) return locate(part, (&run)[1]);
    return locate(VALUES, part == KEYS ? of(VALUES).front() : run);
  }

  // Past the run's end, where its table may end too, this gives the first block again.
  Span locate(Part part, const Run& run) const {
    Span span;
    for (i64 i = 0; i < SPAN; i += BLOCK) {
      const i64 position = run.position + (i < run.end ? i : 0);
      const void* stored = cache.find(part, tokens.tables[run.token], position, head);
      span.blocks[i / BLOCK] = static_cast<const float*>(stored);
    }
    return span;
  }

 public:
  Runs(const Cache& cache, const Tokens& tokens, i64 head)
      : cache(cache), tokens(tokens), head(head) {
    for (auto& runs : lists) runs.clear();
    const i64 longest = tokens.longest();
    for (i64 position = 0; position < longest; position += SPAN)
      for (i64 token = 0; token < tokens.count; token++) {
        const Run run = alone(token, position);
        if (run.first < run.end) add(VALUES, run);
      }
    for (const Run& run : of(VALUES)) add(KEYS, run);
    if (of(KEYS).empty()) return;
    for (const float* block : locate(KEYS, of(KEYS).front()).blocks)
      prefetch(block, cache.bytes(KEYS));
  }

  const std::vector<Run>& of(Part part) const { return lists[part]; }

  // In the cache itself if possible, and otherwise a copy that lasts until the next call.
  Span read(Part part, const Run& run) const {
    const Span stored = locate(part, run);
    if (cache.tiles_can_read(part)) return stored;
    thread_local Scratch<float> scratch;
    float* copies = scratch.hold(SPAN / BLOCK * cache.words(part));
    const Span next = locate_next(part, run);
    Span span;
    for (i64 block = 0; block < SPAN / BLOCK; block++) {
      float* copy = copies + block * cache.words(part);
      prefetch(next.blocks[block], cache.bytes(part));
      if (block * BLOCK < run.end) cache.copy(part, copy, stored.blocks[block]);
      span.blocks[block] = copy;
    }
    return span;
  }

  // Pages lie scattered, which defeats the hardware's prefetcher. So the tiles of each run prefetch
  // this for the next, if it differs from their own. Where `read` copies, that prefetches instead.
  Span upcoming(Part part, const Run& run, const Span& own) const {
    return cache.tiles_can_read(part) ? locate_next(part, run) : own;
  }
};
