// Products of int8 weights and int8 activations. The sums are int32, and so exact: every
// instruction set gives the same.
//
// VNNI wants one side unsigned. So the weights are stored plus 128, and each sum starts from
// -128 times the sum of its activations.
#include "eight_bits.h"
#include "scratch.h"
#include "strips.h"

namespace {

constexpr i64 BLOCK_BYTES = 256 << 10;  // of activations, which stay in L2 while strips pass

using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));

#if defined(__AVX512F__)
// A lane's four products in one instruction.
struct Vnni {
  static constexpr int STEPS = 1;
  static INLINE Bits weights(Bits lanes, int) { return lanes; }
  static INLINE Bits inputs(Bits lanes, int) { return lanes; }

  // In assembly, so that the rest of this build runs without VNNI.
  static INLINE Bits add_products(Bits sums, Bits weights, Bits inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }
};
#endif

// Or in two steps of 16-bit products: the even bytes, and then the odd ones.
struct Widening {
  static constexpr int STEPS = 2;
  static INLINE Bits weights(Bits lanes, int step) { return lanes >> 8 * step & 0x00ff00ff; }

  static INLINE Bits inputs(Bits lanes, int step) {
    return (Bits)((Shorts)(lanes << 8 * (1 - step)) >> 8);
  }

  static INLINE Bits add_products(Bits sums, Bits weights, Bits inputs) {
#if defined(__AVX512F__)
    return sums + (Bits)_mm512_madd_epi16((__m512i)weights, (__m512i)inputs);
#elif defined(__AVX2__)
    return sums + (Bits)_mm256_madd_epi16((__m256i)weights, (__m256i)inputs);
#else
    const Bits both = (Bits)((Shorts)weights * (Shorts)inputs);  // each fits in 16 bits
    return sums + (Bits)(((Ints)(both << 16) >> 16) + ((Ints)both >> 16));
#endif
  }
};

// One row of activations, rounded.
struct Input {
  uint32_t* words;  // [step][padded lanes]
  float scale;
  uint32_t start;  // of each of its sums
};

constexpr i64 padded_lanes(i64 inputs) { return round_up(ceil_div(inputs, 4), LANES); }

template <class Dot>
Input quantise_row(uint32_t* words, const float* x, i64 count, float static_scale) {
  const float scale = row_scale(x, count, LARGEST_INT8, static_scale);
  const i64 lanes = padded_lanes(count);
  Bits totals = {};
  for (i64 i = 0; i < count; i += LANES) {  // the last vector's zeros fill the last lane
    const Ints codes = round_to_int8(load_some(x + i, count - i) / scale);
    store_low_bytes(reinterpret_cast<int8_t*>(words) + i, codes);
    totals += (Bits)codes;
  }
  for (i64 i = 0; Dot::STEPS > 1 && i < lanes; i += LANES) {
    const Bits codes = load<Bits>(words + i);
    for (int step = 0; step < Dot::STEPS; step++) {
      const Bits widened = Dot::inputs(codes, step);
      std::memcpy(words + step * lanes + i, &widened, sizeof widened);
    }
  }
  uint32_t total = 0;
  for (int i = 0; i < LANES; i++) total += totals[i];
  return {words, scale, total * -128u};
}

// Some lines of the next strip, for a tile to prefetch at each lane.
struct Ahead {
  const char* first;
  i64 bytes_per_lane;
};

template <class Dot, int R>
__attribute__((noinline)) void multiply_tile(const Input* x, const Strip strip, Ahead ahead,
                                             Rows out) {
  const i64 step_words = round_up(strip.lanes, LANES);
  Bits sums[R][VECTORS];
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = Bits{} + x[r].start;
    prefetch<true>(out[r], VECTORS * sizeof(Vec));
  }
  i64 lane = 0;
  do {
    // A low tile is likely to be the only one, and waits for memory anyway.
    prefetch(ahead.first + lane * ahead.bytes_per_lane, R < HEIGHT - 1 ? STRIP * 4 : 64);
    UNROLL for (int step = 0; step < Dot::STEPS; step++) {
      Bits weights[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++)
        weights[v] = Dot::weights(strip.codes[lane * VECTORS + v], step);
      UNROLL for (int r = 0; r < R; r++) {
        const Bits inputs = Bits{} + x[r].words[step * step_words + lane];
        UNROLL for (int v = 0; v < VECTORS; v++)
          sums[r][v] = Dot::add_products(sums[r][v], weights[v], inputs);
      }
    }
  } while (++lane < strip.lanes);
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const Vec exact = __builtin_convertvector((Ints)sums[r][v], Vec);
      store(out[r] + v * LANES, strip.rescale(exact, v, x[r].scale));
    }
}

// The tiles share out the prefetching of the next strip, so that memory is busy all the while.
template <class Dot>
void multiply_strip(const Input* x, i64 rows, const Strip& strip, Rows out) {
  const i64 height = even_part(rows, HEIGHT);
  Ahead ahead = {reinterpret_cast<const char*>(strip.codes + strip.lanes * VECTORS),
                 ceil_div(VECTORS * sizeof(Bits), ceil_div(rows, height))};
  for (i64 row = 0; row < rows; row += height) {
    as_constant<HEIGHT>(std::min(height, rows - row),
                [&](auto r) { multiply_tile<Dot, r>(x + row, strip, ahead, out.at(row, 0)); });
    ahead.first += strip.lanes * ahead.bytes_per_lane;
  }
}

template <class Dot>
void multiply(Rows out, Rows x, const Matrix& matrix, Stack stack, i64 threads) {
  thread_local Scratch<uint32_t> word_scratch;
  thread_local Scratch<Input> input_scratch;
  const i64 lanes = ceil_div(x.stride, 4);
  const i64 stride = spread_stride(Dot::STEPS * padded_lanes(x.stride));
  uint32_t* words = word_scratch.hold(stack.rows * stride);
  Input* inputs = input_scratch.hold(stack.rows);
  const i64 most_rows = std::max<i64>(BLOCK_BYTES / (4 * stride), 4 * HEIGHT);
  Blocks blocks(stack, out.stride / STRIP, most_rows, threads);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (i64 row = 0; row < stack.rows; row++)
      inputs[row] = quantise_row<Dot>(words + row * stride, x[row], x.stride, matrix.input_scale);
    blocks.run([&](const Block& block) {
      for (i64 strip = block.panel; strip < block.panel + block.panels; strip++)
        multiply_strip<Dot>(inputs + block.row, block.rows, {matrix, block.matrix, strip, lanes},
                            out.at(block.row, strip * STRIP));
    });
  }
}

}  // namespace

EXPORT i64 has_vnni() {
#if defined(__AVX512F__)
  if (__builtin_cpu_supports("avx512vnni")) return 1;
#endif
  return 0;
}

void multiply_integers(Rows out, Rows x, const Matrix& matrix, Stack stack,
                       [[maybe_unused]] bool vnni, i64 threads) {
#if defined(__AVX512F__)
  if (vnni) return multiply<Vnni>(out, x, matrix, stack, threads);
#endif
  multiply<Widening>(out, x, matrix, stack, threads);
}
