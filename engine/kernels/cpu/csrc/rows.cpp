// Kernels that treat each token's row alone: norms, RoPE and the cache write.
#include "cache.h"

namespace {

// The RMS norm, or with a bias the layer norm.
void normalise(float* out, const float* x, const float* weight, const float* bias, i64 width,
               float eps) {
  Vec total = {}, squares = {};
  for (i64 i = 0; bias && i < width; i += LANES) total += load_some(x + i, width - i);
  const float mean = sum(total) / width;
  for (i64 i = 0; i < width; i += LANES) {
    Vec v = load_some(x + i, width - i, mean) - mean;
    squares = fma(v, v, squares);
  }
  const float scale = 1 / std::sqrt(sum(squares) / width + eps);
  for (i64 i = 0; i < width; i++) out[i] = (x[i] - mean) * scale * weight[i];
  for (i64 i = 0; bias && i < width; i++) out[i] += bias[i];
}

// `cos_sin` holds the cosines, then the sines. `out` may be `head`.
void rotate_head(float* out, const float* head, const float* cos_sin, i64 half) {
  for (i64 i = 0; i < half; i += LANES) {
    const Vec a = load_some(head + i, half - i);
    const Vec b = load_some(head + half + i, half - i);
    const Vec cos = load_some(cos_sin + i, half - i);
    const Vec sin = load_some(cos_sin + half + i, half - i);
    store_some(out + i, half - i, a * cos - b * sin);
    store_some(out + half + i, half - i, b * cos + a * sin);
  }
}

}  // namespace

// Adds `update`, unless it is null, to `residual`, and writes the sum's norm to `out`.
EXPORT void add_norm(float* out, float* residual, const float* update, const float* weight,
                     const float* bias, i64 rows, i64 width, double eps, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < rows; row++) {
    float* x = residual + row * width;
    if (update)
      for (i64 i = 0; i < width; i++) x[i] += update[row * width + i];
    normalise(out + row * width, x, weight, bias, width, eps);
  }
}

// Norms (unless the weights are null) and rotates queries and keys in place, then caches keys and
// values.
EXPORT void rope_and_store(float* qkv, void* pages, const i32* blocks, const i32* tables,
                           const i32* positions, const float* cos_sin_cache, const i32* rope_rows,
                           const float* query_norm, const float* key_norm, i64 tokens, i64 heads,
                           i64 kv_heads, i64 dim, i64 fp8, double eps, i64 threads) {
  const Cache cache = {pages, blocks, kv_heads, dim, 0, fp8};
#pragma omp parallel for num_threads(threads)
  for (i64 t = 0; t < tokens; t++) {
    const Rows row = {qkv + t * (heads + 2 * kv_heads) * dim, dim};
    if (t + 1 < tokens && (tables[t + 1] != tables[t] || positions[t + 1] % BLOCK == 0))
      for (i64 h = 0; h < kv_heads; h++) cache.prepare_store(tables[t + 1], positions[t + 1], h);
    for (i64 h = 0; h < heads + kv_heads; h++) {
      if (const float* weight = h < heads ? query_norm : key_norm)
        normalise(row[h], row[h], weight, nullptr, dim, eps);
      rotate_head(row[h], row[h], cos_sin_cache + rope_rows[t] * dim, dim / 2);
    }
    for (i64 h = 0; h < kv_heads; h++)
      cache.store(tables[t], positions[t], h, row[heads + h], row[heads + kv_heads + h]);
  }
}

EXPORT void rotate(float* out, const float* x, const i32* positions, const float* cos_sin_cache,
                   i64 tokens, i64 width, i64 x_stride, i64 dim, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 t = 0; t < tokens; t++) {
    const float* cos_sin = cos_sin_cache + positions[t] * dim;
    for (i64 column = 0; column < width; column += dim)
      rotate_head(out + t * width + column, x + t * x_stride + column, cos_sin, dim / 2);
  }
}

// A latent cache does not read `values`.
EXPORT void store_kv(const float* keys, const float* values, void* pages, const i32* blocks,
                     const i32* tables, const i32* positions, i64 tokens, i64 key_stride,
                     i64 value_stride, i64 kv_heads, i64 dim, i64 latent, i64 fp8, i64 threads) {
  const Cache cache = {pages, blocks, kv_heads, dim, latent, fp8};
#pragma omp parallel for num_threads(threads)
  for (i64 t = 0; t < tokens; t++)
    for (i64 h = 0; h < kv_heads; h++) {
      const float* key = keys + t * key_stride + h * dim;
      const float* value = values + t * value_stride + h * dim;
      cache.store(tables[t], positions[t], h, key, value);
    }
}
