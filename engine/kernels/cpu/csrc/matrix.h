// A packed weight matrix, or a stack of them, and the three ways of multiplying by one.
#pragma once

#include "blocks.h"

// As KERNELS, FORMATS and ELEMENTS in matmuls.py. The other elements have 4 bits.
enum { PLAIN, INTEGERS, WIDENED };
enum { FLOAT32, FLOAT16, BFLOAT16 };
enum { INT8, E4M3 };

// As `Description` in library.py. A pointer to what the matrix does not have is null.
struct Matrix {
  void* data;
  float* bias;
  const float* row_scales;
  const void* scales;
  const int8_t* zeros;
  const float* table;  // the values of a 4-bit element
  i64 kernel;
  i64 count;  // of matrices in the stack
  i64 outputs;
  i64 width;   // the outputs, padded to whole panels or strips
  i64 format;  // of a plain matrix's weights, or else of the scales
  i64 element;
  i64 group_size;
  i64 rounds;          // whether activations are rounded to the element first
  double input_scale;  // with which they are, or 0 for a scale for each row
};

// Each fills rows of `matrix.width` outputs.
void multiply_plain(Rows out, Rows x, const Matrix& matrix, Stack stack, i64 threads);
void multiply_integers(Rows out, Rows x, const Matrix& matrix, Stack stack, bool vnni, i64 threads);
void multiply_widened(Rows out, Rows x, const Matrix& matrix, Stack stack, i64 threads);

// For a plain matrix, where `out` has whole panels: all of its outputs, or if gated half as many.
void multiply_and_activate(Rows out, Rows x, const Matrix& matrix, Stack stack, i64 activation,
                           i64 threads);
