// The tile of Intel's AMX: up to 32 rows by one panel, in bfloat16.
//
// One instruction adds AMX_DEPTH words to a sum. A row's bits depend on where those steps fall, but
// not on the other rows, nor on where a longer sum is cut between steps and carried on.
#pragma once

#include "tile.h"

#if defined(__AMX_BF16__)
constexpr bool HAS_AMX = true;
#else
constexpr bool HAS_AMX = false;
#endif

constexpr int AMX_DEPTH = 16;                // words in a step
constexpr int AMX_STEP = AMX_DEPTH * PANEL;  // words of b in a step, as [AMX_DEPTH][PANEL]
constexpr int AMX_ROWS = 32;

// A b whose steps follow one another.
struct Steps {
  const float* words;
  INLINE const float* operator()(i64 step) const { return words + step * AMX_STEP; }
};

// The eight registers of one thread. Other libraries use them too, so keep this within a kernel.
class Amx {
  // A register has up to 16 rows of 16 words, so a tile's sums take four.
  static constexpr int HALF = 16;
  enum { UPPER_LEFT, UPPER_RIGHT, LOWER_LEFT, LOWER_RIGHT, A_UPPER, A_LOWER, B_LEFT, B_RIGHT };

  int height = 0;  // for which the registers are shaped

  void reshape(int rows) {
    if (rows == height) return;
    height = rows;
    const int upper = std::min(rows, HALF);
    const int lower = rows - upper;
    const int heights[] = {upper, upper, lower, lower, upper, lower, AMX_DEPTH, AMX_DEPTH};
    struct alignas(64) {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    for (int i = 0; i < 8; i++) {
      shapes.rows[i] = heights[i];
      shapes.row_bytes[i] = heights[i] ? sizeof(Vec) : 0;
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }

  // These are not GCC's intrinsics, which do not tell it that they touch memory.
  template <int TO>
  static INLINE void load(Rows from) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from.data), "r"(from.stride), "i"(TO)
                 : "memory");
  }

  // For what will not be read again soon.
  template <int TO>
  static INLINE void stream(Rows from) {
    asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from.data), "r"(from.stride), "i"(TO)
                 : "memory");
  }

  template <int FROM>
  static INLINE void store(Rows to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to.data), "r"(to.stride), "i"(FROM)
                 : "memory");
  }

  template <int SUMS>
  static INLINE void begin(Rows start, i64 row, i64 column) {
    if (start.data == ZEROS.data)
      asm volatile("tilezero %%tmm%c0" ::"i"(SUMS));
    else
      load<SUMS>(start.at(row, column));
  }

  template <int SUMS, int A, int B>
  static INLINE void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUMS), "i"(A), "i"(B));
  }

  template <bool HAS_LOWER, class Fetch, class Ahead>
  static INLINE void tile(Rows a, Fetch b, Ahead ahead, i64 steps, Rows start, Rows out) {
    begin<UPPER_LEFT>(start, 0, 0);
    begin<UPPER_RIGHT>(start, 0, LANES);
    if (HAS_LOWER) begin<LOWER_LEFT>(start, HALF, 0);
    if (HAS_LOWER) begin<LOWER_RIGHT>(start, HALF, LANES);
    for (i64 step = 0; step < steps; step++) {
      const Rows words = {const_cast<float*>(b(step)), PANEL};
      load<B_LEFT>(words);
      stream<A_UPPER>(a.at(0, step * AMX_DEPTH));
      multiply_add<UPPER_LEFT, A_UPPER, B_LEFT>();
      load<B_RIGHT>(words.at(0, LANES));
      multiply_add<UPPER_RIGHT, A_UPPER, B_RIGHT>();
      if (HAS_LOWER) {
        stream<A_LOWER>(a.at(HALF, step * AMX_DEPTH));
        multiply_add<LOWER_LEFT, A_LOWER, B_LEFT>();
        multiply_add<LOWER_RIGHT, A_LOWER, B_RIGHT>();
      }
      ahead(step);
    }
    store<UPPER_LEFT>(out);
    store<UPPER_RIGHT>(out.at(0, LANES));
    if (HAS_LOWER) store<LOWER_LEFT>(out.at(HALF, 0));
    if (HAS_LOWER) store<LOWER_RIGHT>(out.at(HALF, LANES));
  }

 public:
  ~Amx() {
    if (height) asm volatile("tilerelease");
  }

  // out = start + a * b, where b(step) gives a step's words. The tiles share the prefetching of
  // next(step), which is the following call's b.
  template <class Fetch, class Next>
  INLINE void multiply(i64 rows, Rows a, Fetch b, Next next, i64 steps, Rows start, Rows out) {
    const i64 count = ceil_div(rows, AMX_ROWS);
    const i64 lines = next(0) == b(0) ? 0 : ceil_div(AMX_STEP / LANES, count);  // for each tile
    for (i64 i = 0; i < count; i++) {
      const i64 row = i * AMX_ROWS;
      const i64 share = i * lines * LANES;
      auto ahead = [=](i64 step) { prefetch(next(step) + share, lines * sizeof(Vec)); };
      reshape(std::min<i64>(AMX_ROWS, rows - row));
      // Another core may hold these lines, and the stores would wait for each in turn.
      for (i64 r = row; out.data != start.data && r < row + height; r++)
        prefetch<true>(out[r], PANEL * sizeof(float));
      if (height > HALF)
        tile<true>(a.at(row, 0), b, ahead, steps, start.at(row, 0), out.at(row, 0));
      else
        tile<false>(a.at(row, 0), b, ahead, steps, start.at(row, 0), out.at(row, 0));
    }
  }

  // Multiply-adds that touch no memory. Returns how many.
  i64 burn(i64 turns) {
    reshape(AMX_ROWS);
    for (i64 turn = 0; turn < turns; turn++) {
      multiply_add<UPPER_LEFT, A_UPPER, B_LEFT>();
      multiply_add<UPPER_RIGHT, A_UPPER, B_RIGHT>();
      multiply_add<LOWER_LEFT, A_LOWER, B_LEFT>();
      multiply_add<LOWER_RIGHT, A_LOWER, B_RIGHT>();
    }
    return turns * AMX_ROWS * AMX_STEP * TERMS;
  }
};
