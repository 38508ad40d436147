// Products with a weight matrix, packed as [panel][input][PANEL outputs] in its stored precision.
#include <type_traits>

#include "activations.h"
#include "formats.h"

namespace {

// A block of activations stays in L2, and so does a slice of a panel, while the other streams by.
constexpr i64 BLOCK_ROWS = 128;
constexpr i64 BLOCK_DEPTH = 768;
constexpr int SHARERS = 6;  // of the prefetching: enough tiles for memory to keep up with

// Panels in a tile. Weights that must be widened are best shared by the most rows.
template <class Format>
constexpr int TILE_PANELS = Format::DEPTH > 1 ? WIDE : 1;

// How much of a panel's depth is multiplied at once.
template <class Format>
i64 slice_of(i64 depth) {
  return even_part(depth, BLOCK_DEPTH / Format::DEPTH);
}

// The panels of a stack of matrices, one after another.
template <class Format>
struct Panels {
  const Format* weights;
  float* bias;  // or null
  i64 depth;    // the Formats in each

  // out = bias + x * weights, for `count` panels from `first`. The thread goes on at `following`.
  void multiply(Rows out, Rows x, i64 rows, i64 first, i64 count, i64 following) const {
    const i64 slice = slice_of<Format>(depth);
    // So few rows wait for memory, which is fastest when it is read in one stream.
    const i64 widest = rows <= ROWS ? 1 : TILE_PANELS<Format>;
    for (i64 k0 = 0; k0 < depth; k0 += slice)
      across<TILE_PANELS<Format>>(count, widest, [&](i64 panel, auto vectors) {
        const i64 end = panel + vectors / 2;
        const Format* next = end < count          ? at(first + end, k0)
                             : k0 + slice < depth ? at(first, k0 + slice)
                                                  : at(following, 0);
        const Rows target = out.at(0, panel * PANEL);
        const Rows start = k0 ? target : bias ? Rows{bias + (first + panel) * PANEL, 0} : ZEROS;
        multiply_slice<vectors>(rows, x.at(0, k0), at(first + panel, k0), next,
                                std::min(slice, depth - k0), start, target);
      });
  }

  template <int VECTORS>
  void multiply_slice(i64 rows, Rows x, const Format* own, const Format* next, i64 length,
                      Rows start, Rows out) const {
    const i64 apart = depth;
    auto fetch = [=](i64 k, int v) { return own[v / 2 * apart + k].operand(v % 2); };
    auto ahead = [=](i64 k, int share, int sharers) {
      const i64 offset = (share * length + k) * ceil_div(sizeof(Format), sharers);
      // A wide tile is never alone, so one line of each panel is enough for a step.
      UNROLL for (int panel = 0; panel < VECTORS / 2; panel++)
        prefetch((const char*)(next + panel * apart) + offset, VECTORS > 2 ? 64 : sizeof(Format));
    };
    tiles<VECTORS>(rows, x, fetch, ahead, SHARERS, length, start, out);
  }

  const Format* at(i64 panel, i64 k) const { return weights + panel * depth + k; }
};

#if defined(__AMX_BF16__)
constexpr i64 SLICE_STEPS = 18;  // AMX would wait for L2, so its slice stays in L1

template <>
constexpr int TILE_PANELS<AmxWords> = 1;

template <>
i64 slice_of<AmxWords>(i64 depth) {
  return even_part(depth / AMX_DEPTH, SLICE_STEPS) * AMX_DEPTH;
}

template <>
template <int VECTORS>
void Panels<AmxWords>::multiply_slice(i64 rows, Rows x, const AmxWords* own, const AmxWords* next,
                                      i64 length, Rows start, Rows out) const {
  auto steps = [](const AmxWords* slice) { return Steps{reinterpret_cast<const float*>(slice)}; };
  Amx().multiply(rows, x, steps(own), steps(next), length / AMX_DEPTH, start, out);
}
#endif

// Shares out the blocks of `columns` outputs: `work(panels, the block's inputs, block, its panel)`.
template <class Work>
void for_each_block(Rows x, const Matrix& matrix, Stack stack, i64 columns, i64 threads,
                    Work work) {
  with_format(matrix.data, matrix.format, x.stride, [&](auto* weights) {
    using Format = std::decay_t<decltype(*weights)>;
    const Panels<Format> panels = {weights, matrix.bias, x.stride / Format::DEPTH};
    Blocks blocks(stack, columns / PANEL, BLOCK_ROWS * Format::DEPTH, threads, TILE_PANELS<Format>);
#pragma omp parallel num_threads(threads)
    {
      Rows inputs = x;
      i64 inputs_row = -1;
      blocks.run([&](const Block& block) {
        if (block.row != inputs_row) inputs = inputs_for(weights, x.at(block.row, 0), block.rows);
        inputs_row = block.row;
        work(panels, inputs, block, block.matrix * matrix.width / PANEL + block.panel);
      });
    }
  });
}

}  // namespace

// From [outputs][inputs] into zeroed panels.
EXPORT void pack(void* panels, const void* weight, i64 format, i64 outputs, i64 inputs,
                 i64 threads) {
  with_format(panels, format, inputs, [&](auto* packed) {
    auto* rows = static_cast<const std::decay_t<decltype(packed->values[0])>*>(weight);
#pragma omp parallel for num_threads(threads)
    for (i64 panel = 0; panel < ceil_div(outputs, PANEL); panel++)
      for (i64 column = 0; column < std::min<i64>(PANEL, outputs - panel * PANEL); column++)
        for (i64 k = 0; k < inputs; k++)
          packed[(panel * inputs + k) / packed->DEPTH].values[packed->place(column, k)] =
              rows[(panel * PANEL + column) * inputs + k];
  });
}

void multiply_plain(Rows out, Rows x, const Matrix& matrix, Stack stack, i64 threads) {
  auto work = [&](const auto& panels, Rows inputs, const Block& block, i64 panel) {
    const Rows target = out.at(block.row, block.panel * PANEL);
    panels.multiply(target, inputs, block.rows, panel, block.panels, panel + block.panels);
  };
  for_each_block(x, matrix, stack, out.stride, threads, work);
}

// A block's sums never leave its core's cache.
void multiply_and_activate(Rows out, Rows x, const Matrix& matrix, Stack stack, i64 activation,
                           i64 threads) {
  const bool is_gated = out.stride < matrix.width;
  auto work = [&](const auto& panels, Rows inputs, const Block& block, i64 panel) {
    thread_local Scratch<float> scratch;
    const i64 width = block.panels * PANEL;
    const i64 stride = spread_stride(2 * width);
    const Rows gates = {scratch.hold(block.rows * stride), stride};
    const Rows ups = gates.at(0, width);
    const i64 up_panel = panel + out.stride / PANEL;
    const i64 following = panel + block.panels;
    const i64 after_gates = is_gated ? up_panel : following;
    panels.multiply(gates, inputs, block.rows, panel, block.panels, after_gates);
    if (is_gated) panels.multiply(ups, inputs, block.rows, up_panel, block.panels, following);
    const Rows target = out.at(block.row, block.panel * PANEL);
    for (i64 row = 0; row < block.rows; row++) {
      if (row + 4 < block.rows) prefetch<true>(target[row + 4], width * sizeof(float));
      activate_row(target[row], gates[row], is_gated ? ups[row] : nullptr, width, activation);
    }
  };
  for_each_block(x, matrix, stack, out.stride, threads, work);
}

// Looks rows up in the packed matrix, so that a tied output head is stored once.
EXPORT void embed(float* out, const i32* tokens, void* weight, i64 format, i64 rows, i64 width,
                  i64 threads) {
  with_format(weight, format, width, [&](auto* packed) {
#pragma omp parallel for num_threads(threads)
    for (i64 row = 0; row < rows; row++) {
      const i64 panel = tokens[row] / PANEL;
      const i64 column = tokens[row] % PANEL;
      for (i64 k = 0; k < width; k++)
        out[row * width + k] = value_of(packed[(panel * width + k) / packed->DEPTH], column, k);
    }
  });
}
