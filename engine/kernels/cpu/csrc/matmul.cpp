// Products with a weight matrix, packed as [panel][input][PANEL outputs] in its stored precision.
#include <type_traits>

#include "formats.h"

namespace {

// A block of activations stays in L2, and a slice of a panel in L1, while the other streams by.
constexpr i64 BLOCK_ROWS = 96, BLOCK_DEPTH = 768, TASK_PANELS = 6;

template <class Format>
void multiply(Rows x, const Format* weight, float* bias, Rows out, i64 rows, i64 threads) {
  const i64 inputs = x.stride / Format::DEPTH, panels = out.stride / PANEL;
  x = inputs_for(weight, x, rows, threads);
  const i64 blocks = ceil_div(rows, BLOCK_ROWS), height = ceil_div(rows, blocks);
  const i64 slice = ceil_div(inputs, ceil_div(inputs, BLOCK_DEPTH / Format::DEPTH));
  // Several tasks for each thread, or a narrow matrix leaves some of them idle.
  const i64 width = std::clamp<i64>(blocks * panels / (4 * threads), 1, TASK_PANELS);
#pragma omp parallel for schedule(dynamic) collapse(2) num_threads(threads)
  for (i64 row = 0; row < rows; row += height)
    for (i64 first = 0; first < panels; first += width)
      for (i64 k0 = 0; k0 < inputs; k0 += slice)
        for (i64 panel = first; panel < std::min(panels, first + width); panel++) {
          const Format* part = weight + panel * inputs + k0;
          auto fetch = [part](i64 k) { return part[k].operands(); };
          auto ahead = [next = part + inputs](i64 k) {
            UNROLL for (size_t line = 0; line < sizeof(Format); line += 64)
              __builtin_prefetch(reinterpret_cast<const char*>(next + k) + line, 0, 2);
          };
          Rows target = out.at(row, panel * PANEL);
          Rows start = k0 ? target : bias ? Rows{bias + panel * PANEL, 0} : ZEROS;
          tiles(std::min(height, rows - row), x.at(row, k0), fetch, ahead,
                std::min(slice, inputs - k0), start, target);
        }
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

// `outputs` is a whole number of panels. `bias` may be null.
EXPORT void linear(float* out, float* x, void* weight, float* bias, i64 format, i64 rows,
                   i64 inputs, i64 outputs, i64 threads) {
  if (rows == 0) return;
  with_format(weight, format, inputs, [&](auto* packed) {
    multiply({x, inputs}, packed, bias, {out, outputs}, rows, threads);
  });
}

// Rows from `edges[e]` up to `edges[e + 1]` meet matrix e.
EXPORT void grouped_linear(float* out, float* x, void* weights, const i32* edges, i64 format,
                           i64 groups, i64 inputs, i64 outputs, i64 threads) {
  with_format(weights, format, inputs, [&](auto* packed) {
    for (i64 e = 0; e < groups; e++)
      if (const i64 rows = edges[e + 1] - edges[e])
        multiply({x + edges[e] * inputs, inputs},
                 packed + e * outputs / PANEL * inputs / packed->DEPTH, nullptr,
                 {out + edges[e] * outputs, outputs}, rows, threads);
  });
}

// Looks rows up in the packed matrix, so that a tied output head is stored once.
EXPORT void embed(float* out, const i32* tokens, void* weight, i64 format, i64 rows,
                  i64 width, i64 threads) {
  with_format(weight, format, width, [&](auto* packed) {
#pragma omp parallel for num_threads(threads)
    for (i64 row = 0; row < rows; row++) {
      const i64 panel = tokens[row] / PANEL, column = tokens[row] % PANEL;
      for (i64 k = 0; k < width; k++)
        out[row * width + k] = value_of(packed[(panel * width + k) / packed->DEPTH], column, k);
    }
  });
}
