// Cuts the outputs of a matmul, or of a stack of experts, into blocks for the threads.
#pragma once

#include <numeric>
#include <vector>

#include "shares.h"
#include "tile.h"

// Some rows with some panels, or strips, of one matrix.
struct Block {
  i64 matrix;
  i64 row, rows;
  i64 panel, panels;
};

// Rows from `offsets[m]` up to `offsets[m + 1]` meet matrix m. Without offsets there is one matrix.
struct Stack {
  const i32* offsets;
  i64 matrices;
  i64 rows;

  i64 first_row(i64 matrix) const { return offsets ? offsets[matrix] : matrix * rows; }
};

class Blocks {
  static constexpr i64 MOST_PANELS = 6;

  std::vector<Block> bands;  // each with all the panels
  std::vector<i64> cuts;     // the first panel of each of a band's blocks, and then their end
  Shares shares;

  i64 across() const { return cuts.size() - 1; }

 public:
  // A block is best a multiple of `step` panels.
  Blocks(const Stack& stack, i64 panels, i64 most_rows, i64 threads, i64 step = 1) {
    for (i64 matrix = 0; matrix < stack.matrices; matrix++) {
      const i64 first = stack.first_row(matrix);
      const i64 end = stack.first_row(matrix + 1);
      if (first == end) continue;
      const i64 height = even_part(end - first, most_rows);
      for (i64 row = first; row < end; row += height)
        bands.push_back({matrix, row, std::min(height, end - row), 0, panels});
    }
    // Several blocks for each thread, or a narrow matrix leaves some of them idle.
    const i64 width = std::clamp<i64>(bands.size() * panels / (16 * threads), 1, MOST_PANELS);
    // The threads that share a band get equal portions of it, whatever the blocks' width.
    const i64 portions = threads / std::gcd<i64>(bands.size(), threads);
    for (i64 portion = 0; portion < portions; portion++) {
      const i64 end = panels * (portion + 1) / portions;
      for (i64 panel = panels * portion / portions; panel < end; panel += round_up(width, step))
        cuts.push_back(panel);
    }
    cuts.push_back(panels);
    shares = Shares(bands.size() * across(), threads);
  }

  // For every thread of a parallel region to call.
  template <class Work>
  void run(Work work) {
    shares.run([&](i64 task) {
      Block block = bands[task / across()];
      block.panel = cuts[task % across()];
      block.panels = cuts[task % across() + 1] - block.panel;
      work(block);
    });
  }
};
