// The register tile under the plain matmul and both halves of attention.
#pragma once

#include <array>
#include <type_traits>

#include "words.h"

constexpr int PANEL = 2 * LANES;  // columns in a narrow tile

// With 32 registers, a tile can also be two panels wide and half as tall. That takes fewer loads,
// and gives a few rows enough chains to hide the latency of a multiply-add.
constexpr int WIDE = LANES == 16 ? 2 : 1;

// Hides a pointer's origin. GCC would otherwise work out every row's address, and spill them.
template <class T>
INLINE void keep_in_register(T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// Rows of floats. A stride of 0 repeats one row.
struct Rows {
  float* data;
  i64 stride;
  INLINE float* operator[](i64 row) const { return data + row * stride; }
  INLINE Rows at(i64 row, i64 column) const { return {(*this)[row] + column, stride}; }

  // Calls `work(r, row r)` for the first R rows.
  template <int R, class Work>
  INLINE void walk(Work work) const {
    float* row = data;
    UNROLL for (int r = 0; r < R; r++, row += stride) {
      keep_in_register(row);
      work(r, row);
    }
  }
};

alignas(64) inline float ZERO_ROW[WIDE * PANEL];
inline const Rows ZEROS = {ZERO_ROW, 0};

// out = start + a * b for R rows, where b(k, v) gives vector v of row k of b.
// Each output is one chain of multiply-adds in k order. That is why its bits depend neither on the
// tile's shape nor on where a longer sum is cut and carried on through `start`.
// It is not inlined, so that it has every register to itself.
template <int R, int VECTORS, class Fetch, class Ahead>
NOINLINE void tile(Rows a, Fetch b, Ahead ahead, i64 depth, Rows start, Rows out) {
  if (depth < 1) __builtin_unreachable();  // else GCC keeps copies of `start` on the stack
  Vec sums[R][VECTORS];
  start.walk<R>([&](int r, const float* row) {
    UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = load(row + v * LANES);
  });
  // Another core may hold these lines, and the stores would wait for each in turn.
  if (out.data != start.data)
    out.walk<R>([](int, const float* row) { prefetch<true>(row, VECTORS * sizeof(Vec)); });

  // One pointer reaches three rows, since an address can add the stride once or twice. A tall tile
  // has too few registers for more.
  const float* thirds[ceil_div(R, 3)];
  UNROLL for (int r = 0; r < R; r += 3) thirds[r / 3] = a[r];
#pragma GCC unroll 4
  for (i64 k = 0; k < depth; k++) {
    ahead(k);
    decltype(b(k, 0)) row[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) row[v] = b(k, v);
    UNROLL for (int r = 0; r < R; r++) {
      const Vec x = splat(thirds[r / 3][r % 3 * a.stride]);
      UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = fma(x, row[v], sums[r][v]);
    }
    UNROLL for (const float*& pointer : thirds) {
      pointer++;
      if (R > 8) keep_in_register(pointer);
    }
  }

  out.walk<R>([&](int r, float* row) {
    UNROLL for (int v = 0; v < VECTORS; v++) store(row + v * LANES, sums[r][v]);
  });
}

// Calls `work` with a number from 1 to MOST that is known only at run time, as a constant.
template <int MOST, class Work>
INLINE void as_constant(i64 number, Work work) {
  if (number == MOST) return work(std::integral_constant<int, MOST>{});
  if constexpr (MOST > 1) as_constant<MOST - 1>(number, work);
}

// The same for any number of rows, in tiles of even height: a thin one waits on its own sums.
//
// Up to `sharers` of the last tiles prefetch the next call's b, so that memory and arithmetic work
// at once. At its step k, the i-th of n calls `ahead(k, i, n)`. The others are spared the cost.
template <int VECTORS, class Fetch, class Ahead>
INLINE void tiles(int rows, Rows a, Fetch b, Ahead ahead, int sharers, i64 depth, Rows start,
                  Rows out) {
  constexpr int TALLEST = 2 * ROWS / VECTORS;
  // Rows that lie a multiple of 4 KiB apart share one set of L1, which has eight ways.
  const bool crowded = a.stride % 1024 == 0;
  const int count = crowded ? ceil_div(rows, std::min(TALLEST, 8)) : ceil_div(rows, TALLEST);
  const int shortest = rows / count;
  const int taller = rows % count;  // the tiles with one row more
  sharers = std::min(sharers, count);
  for (int i = 0, row = 0; i < count; i++) {
    const int height = i < taller ? shortest + 1 : shortest;
    auto run = [&](auto own_ahead) {
      as_constant<TALLEST>(height, [&](auto r) {
        tile<r, VECTORS>(a.at(row, 0), b, own_ahead, depth, start.at(row, 0), out.at(row, 0));
      });
    };
    const int share = i - (count - sharers);
    if (share < 0)
      run([](i64) {});
    else
      run([=](i64 k) { ahead(k, share, sharers); });
    row += height;
  }
}

// Covers `panels` with tiles of up to `most`: `work(first panel, vectors as a constant)`.
template <int MOST = WIDE, class Work>
INLINE void across(i64 panels, i64 most, Work work) {
  for (i64 panel = 0; panel < panels; panel += most)
    as_constant<MOST>(std::min(most, panels - panel),
                      [&](auto width) { work(panel, std::integral_constant<int, 2 * width>{}); });
}
