// Kernels that treat each token's row alone: norms, RoPE with the cache write, and the activation.
#include "cache.h"

namespace {

void normalise(float* out, const float* x, const float* weight, i64 width, float eps) {
  Vec squares = {};
  for (i64 i = 0; i < width; i += LANES) {
    Vec v = load_some(x + i, width - i);
    squares = fma(v, v, squares);
  }
  const float scale = 1 / std::sqrt(sum(squares) / width + eps);
  for (i64 i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

// `angles` holds the cosines, then the sines.
void rotate(float* head, const float* angles, i64 half) {
  for (i64 i = 0; i < half; i++) {
    const float a = head[i], b = head[half + i], cos = angles[i], sin = angles[half + i];
    head[i] = a * cos - b * sin;
    head[half + i] = b * cos + a * sin;
  }
}

}  // namespace

// Adds `update`, unless it is null, to `residual`, and writes the sum's RMS norm to `out`.
EXPORT void add_norm(float* out, float* residual, const float* update, const float* weight,
                     i64 rows, i64 width, double eps, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < rows; row++) {
    float* x = residual + row * width;
    if (update)
      for (i64 i = 0; i < width; i++) x[i] += update[row * width + i];
    normalise(out + row * width, x, weight, width, eps);
  }
}

// Norms (unless the weights are null) and rotates queries and keys in place, then caches keys and
// values.
EXPORT void rope_and_store(float* qkv, float* pages, const i32* blocks, const i32* tables,
                           const i32* positions, const float* angles, const float* query_norm,
                           const float* key_norm, i64 tokens, i64 heads, i64 kv_heads, i64 dim,
                           double eps, i64 threads) {
  const Cache cache = {pages, blocks, kv_heads, dim};
#pragma omp parallel for num_threads(threads)
  for (i64 t = 0; t < tokens; t++) {
    const Rows row = {qkv + t * (heads + 2 * kv_heads) * dim, dim};
    for (i64 h = 0; h < heads + kv_heads; h++) {
      if (query_norm) normalise(row[h], row[h], h < heads ? query_norm : key_norm, dim, eps);
      rotate(row[h], angles + positions[t] * dim, dim / 2);
    }
    for (i64 h = 0; h < kv_heads; h++) {
      float *key = cache.key(tables[t], positions[t], h);
      float *value = cache.value(tables[t], positions[t], h);
      for (i64 d = 0; d < dim; d++) key[d * BLOCK] = row[heads + h][d];
      for (i64 d = 0; d < dim; d += PANEL)
        std::copy_n(row[heads + kv_heads + h] + d, std::min<i64>(PANEL, dim - d), value + d * BLOCK);
    }
  }
}

// silu(gate) * up, where each row of `x` holds its gates and then its ups.
EXPORT void gated_silu(float* out, const float* x, i64 rows, i64 width, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < rows; row++)
    for (i64 i = 0; i < width; i += LANES) {
      const float* from = x + 2 * row * width + i;
      Vec gate = load_some(from, width - i), up = load_some(from + width, width - i);
      Vec e = exp_negative(gate < 0 ? gate : -gate);
      store_some(out + row * width + i, width - i, (gate < 0 ? gate * e : gate) / (1 + e) * up);
    }
}
