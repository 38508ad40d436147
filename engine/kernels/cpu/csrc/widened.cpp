// Products with quantised weights that are widened to words.
//
// Each group of inputs has a sum of its own, one chain of multiply-adds, which then joins the total
// times its scale. A zero point never touches the weights: the chain starts from minus its product
// with the sum of the group's inputs.
#include "elements.h"
#include "scratch.h"
#include "strips.h"

namespace {

constexpr i64 BLOCK_ROWS = 96;
constexpr i64 FEW_ROWS = 2 * HEIGHT;  // up to which each tile widens its own weights
constexpr i64 SLICE = 128 * TERMS;    // the inputs that are widened at once for more rows
constexpr i64 UNSCALED_GROUP = 128;   // the inputs in a chain, where there are no scales
constexpr i64 GROUPS_AHEAD = 8;       // how far scales are prefetched

// The scales and zero points of one strip, as [group][STRIP].
struct Groups {
  i64 size;
  i64 format;
  i64 scale_bytes;
  const char* scales = nullptr;
  const int8_t* zeros = nullptr;

  Groups(const Matrix& matrix, const Strip& strip, i64 inputs)
      : size(matrix.scales ? matrix.group_size : UNSCALED_GROUP),
        format(matrix.format),
        scale_bytes(format == FLOAT32 ? 4 : 2) {
    const i64 first = strip.column * (inputs / size);
    if (matrix.scales) scales = static_cast<const char*>(matrix.scales) + first * scale_bytes;
    if (matrix.zeros) zeros = matrix.zeros + first;
  }

  INLINE void load_scales(Vec (&to)[VECTORS], i64 group) const {
    const auto* wide = reinterpret_cast<const float*>(scales) + group * STRIP;
    const auto* narrow = reinterpret_cast<const uint16_t*>(scales) + group * STRIP;
    UNROLL for (int v = 0; v < VECTORS; v++) {
      if (!scales) to[v] = splat(1);
      else if (format == FLOAT32) to[v] = load(wide + v * LANES);
      else if (format == FLOAT16) to[v] = load_half(narrow + v * LANES);
      else to[v] = load_bfloat16(narrow + v * LANES);
    }
  }

  INLINE Vec zero(i64 group, int vector) const {
    return load_int8(zeros + group * STRIP + vector * LANES);
  }

  INLINE void prefetch_ahead(i64 group) const {
    const i64 first = (group + GROUPS_AHEAD) * STRIP;
    if (scales) prefetch(scales + first * scale_bytes, STRIP * sizeof(float));
    if (zeros) prefetch(zeros + first, STRIP);
  }
};

// Activations as words, padded with zero to whole lanes.
struct Inputs {
  Rows words;
  Rows negated_sums;  // of each group, if there are zero points
  float* scales;      // of each row

  Inputs from(i64 row) const { return {words.at(row, 0), negated_sums.at(row, 0), scales + row}; }
};

// Where a tile gets its weights: from a strip of codes, which it widens in registers.
template <class Element>
struct Packed {
  static constexpr int STEPS = Element::STEPS;
  Element element;
  const Bits* codes;

  INLINE Words operator()(i64 lane, int step, int vector) const {
    return element.widen(codes[lane * VECTORS + vector], step);
  }

  INLINE void prefetch_next_slice(i64 lane) const {
    prefetch(codes + (lane + SLICE / Element::PER_LANE) * VECTORS, VECTORS * sizeof(Bits));
  }
};

// Or from a slice that was widened once for many tiles.
template <class Element>
struct Widened {
  static constexpr int STEPS = Element::STEPS;
  Packed<Element> packed;
  Words* words;
  i64 first_lane;

  INLINE Words& operator()(i64 lane, int step, int vector) const {
    return words[((lane - first_lane) * STEPS + step) * VECTORS + vector];
  }

  INLINE void prefetch_next_slice(i64 lane) const { packed.prefetch_next_slice(lane); }

  void fill(i64 end_lane) const {
    const Widened own = *this;  // a copy that the stores cannot change, and so in registers
    for (i64 lane = first_lane; lane < end_lane; lane++)
      UNROLL for (int step = 0; step < STEPS; step++)
        UNROLL for (int v = 0; v < VECTORS; v++) own(lane, step, v) = own.packed(lane, step, v);
  }
};

// Adds the groups of the lanes [first, end) to the totals of R rows.
template <int R, class Weights>
__attribute__((noinline)) void add_tile(Inputs x, const Weights weights, const Groups groups,
                                        i64 first, i64 end, Vec* __restrict totals) {
  const i64 group_lanes = groups.size / (Weights::STEPS * TERMS);
  for (i64 group = first / group_lanes, lane = first; lane < end; group++) {
    groups.prefetch_ahead(group);
    Vec sums[R][VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++)
      UNROLL for (int r = 0; r < R; r++)
        sums[r][v] = groups.zeros ? groups.zero(group, v) * x.negated_sums[r][group] : Vec{};
    const i64 group_end = std::min(end, lane + group_lanes);
    do {
      weights.prefetch_next_slice(lane);
      UNROLL for (int step = 0; step < Weights::STEPS; step++) {
        Words row[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) row[v] = weights(lane, step, v);
        UNROLL for (int r = 0; r < R; r++) {
          const Vec input = splat(x.words[r][lane * Weights::STEPS + step]);
          UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = fma(input, row[v], sums[r][v]);
        }
      }
    } while (++lane < group_end);
    Vec scales[VECTORS];
    groups.load_scales(scales, group);
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < VECTORS; v++)
        totals[r * VECTORS + v] = fma(sums[r][v], scales[v], totals[r * VECTORS + v]);
  }
}

template <class Weights>
void add_groups(Inputs x, i64 rows, const Weights& weights, const Groups& groups, i64 first,
                i64 end, Vec* totals) {
  const i64 height = even_part(rows, HEIGHT);
  for (i64 row = 0; row < rows; row += height)
    as_constant<HEIGHT>(std::min(height, rows - row), [&](auto r) {
      add_tile<r>(x.from(row), weights, groups, first, end, totals + row * VECTORS);
    });
}

template <class Element>
void multiply_strip(Inputs x, i64 rows, Element element, const Strip& strip, const Groups& groups,
                    Rows out) {
  const Packed<Element> packed = {element, strip.codes};
  Vec totals[BLOCK_ROWS * VECTORS];
  Words words[SLICE / TERMS * VECTORS];
  std::fill_n(totals, rows * VECTORS, Vec{});
  for (i64 first = 0; first < strip.lanes; first += SLICE / Element::PER_LANE) {
    const i64 end = std::min(strip.lanes, first + SLICE / Element::PER_LANE);
    if (rows <= FEW_ROWS) {
      add_groups(x, rows, packed, groups, first, end, totals);
    } else {
      const Widened<Element> widened = {packed, words, first};
      widened.fill(end);
      add_groups(x, rows, widened, groups, first, end, totals);
    }
  }
  for (i64 row = 0; row < rows; row++)
    UNROLL for (int v = 0; v < VECTORS; v++)
      store(out[row] + v * LANES, strip.rescale(totals[row * VECTORS + v], v, x.scales[row]));
}

// To whole lanes and whole vectors, in any build.
constexpr i64 padded(i64 inputs) { return round_up(inputs, 16); }

void read_row(Inputs to, const float* x, i64 count, const Matrix& matrix) {
  const float scale = matrix.rounds ? row_scale(x, count, LARGEST_E4M3, matrix.input_scale) : 1;
  *to.scales = scale;
  float* row = to.words[0];
  for (i64 i = 0; i < padded(count); i += LANES) {
    const Vec v = load_some(x + i, count - i);
    store(row + i, matrix.rounds ? round_to_e4m3(v / scale) : v);
  }
  narrow(row, row, padded(count));
  if (!matrix.zeros) return;
  const i64 size = matrix.group_size;
  for (i64 group = 0; group < count / size; group++)
    to.negated_sums[0][group] = -sum_terms(row + group * size / TERMS, size);
}

template <class Element>
void multiply(Rows out, Rows x, const Matrix& matrix, Element element, Stack stack, i64 threads) {
  thread_local Scratch<float> scratch;
  const i64 lanes = ceil_div(x.stride, Element::PER_LANE);
  const i64 sums = matrix.zeros ? x.stride / matrix.group_size : 0;
  const i64 stride = spread_stride(padded(x.stride));
  Inputs inputs;
  inputs.words = {scratch.hold(stack.rows * (stride + sums + 1)), stride};
  inputs.negated_sums = {inputs.words[stack.rows], sums};
  inputs.scales = inputs.negated_sums[stack.rows];
  Blocks blocks(stack, matrix.width / STRIP, BLOCK_ROWS, threads);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (i64 row = 0; row < stack.rows; row++) read_row(inputs.from(row), x[row], x.stride, matrix);
    blocks.run([&](const Block& block) {
      for (i64 number = block.panel; number < block.panel + block.panels; number++) {
        const Strip strip(matrix, block.matrix, number, lanes);
        multiply_strip(inputs.from(block.row), block.rows, element, strip,
                       Groups(matrix, strip, x.stride), out.at(block.row, number * STRIP));
      }
    });
  }
}

}  // namespace

EXPORT i64 strip() { return STRIP; }

// From [outputs][inputs], a byte each, into zeroed strips.
EXPORT void pack_strips(void* strips, const uint8_t* codes, i64 outputs, i64 inputs, i64 bits,
                        i64 threads) {
  auto pack = [&](auto layout) {
    const i64 lanes = ceil_div(inputs, layout.PER_LANE);
#pragma omp parallel for num_threads(threads)
    for (i64 n = 0; n < outputs; n++) {
      uint32_t* column = static_cast<uint32_t*>(strips) + n / STRIP * lanes * STRIP + n % STRIP;
      for (i64 lane = 0; lane < lanes; lane++) {
        const i64 first = lane * layout.PER_LANE;
        uint32_t packed = 0;
        for (int k = 0; k < layout.PER_LANE && first + k < inputs; k++)
          packed |= uint32_t{codes[n * inputs + first + k]} << layout.shift(k);
        column[lane * STRIP] = packed;
      }
    }
  };
  bits == 4 ? pack(Codes<4>{}) : pack(Codes<8>{});
}

void multiply_widened(Rows out, Rows x, const Matrix& matrix, Stack stack, i64 threads) {
  if (matrix.element == INT8) return multiply(out, x, matrix, Int8{}, stack, threads);
  if (matrix.element == E4M3) return multiply(out, x, matrix, Float8{}, stack, threads);
  multiply(out, x, matrix, Nibbles(matrix.table), stack, threads);
}
