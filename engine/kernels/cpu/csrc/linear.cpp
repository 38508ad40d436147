// A matmul with its activation, and the kernels that treat each number alone.
#include "activations.h"
#include "matrix.h"
#include "scratch.h"

// The activation of `gates`, times `ups` unless that is null. A row has `width` gates, or one.
EXPORT void activate(float* out, const float* gates, const float* ups, i64 rows, i64 width,
                     i64 gates_width, i64 gates_stride, i64 ups_stride, i64 kind, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < rows; row++) {
    float* own = out + row * width;
    const float* own_gates = gates + row * gates_stride;
    if (gates_width == 1) {
      std::fill_n(own, width, *own_gates);
      own_gates = own;
    }
    activate_row(own, own_gates, ups ? ups + row * ups_stride : nullptr, width, kind);
  }
}

EXPORT void soft_cap(float* x, i64 rows, i64 width, double cap, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < rows; row++) cap_softly(x + row * width, width, cap);
}

// Rows from `offsets[m]` up to `offsets[m + 1]` meet matrix m of a stack; a lone matrix has null.
// With a negative `activation` there is none, and `out` has the matrix's padded width.
EXPORT void linear(float* out, float* x, const i32* offsets, const Matrix* matrix, i64 rows,
                   i64 inputs, i64 activation, i64 is_gated, i64 vnni, i64 threads) {
  thread_local Scratch<float> scratch;
  const Stack stack = {offsets, matrix->count, rows};
  const Rows in = {x, inputs};
  const i64 width = is_gated ? matrix->outputs / 2 : matrix->outputs;
  if (activation >= 0 && matrix->kernel == PLAIN && width % PANEL == 0)
    return multiply_and_activate({out, width}, in, *matrix, stack, activation, threads);
  const Rows sums = {activation < 0 ? out : scratch.hold(rows * matrix->width), matrix->width};
  if (matrix->kernel == PLAIN) multiply_plain(sums, in, *matrix, stack, threads);
  if (matrix->kernel == INTEGERS) multiply_integers(sums, in, *matrix, stack, vnni, threads);
  if (matrix->kernel == WIDENED) multiply_widened(sums, in, *matrix, stack, threads);
  if (activation < 0) return;
  const float* ups = is_gated ? sums.data + width : nullptr;
  activate(out, sums.data, ups, rows, width, width, sums.stride, sums.stride, activation, threads);
}
