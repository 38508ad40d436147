// Kernels that treat each token's row alone: norms, RoPE with the cache write, and the activation.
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

INLINE Vec times_sigmoid(Vec x, Vec of) {
  Vec e = exp_negative(of < 0 ? of : -of);
  return (of < 0 ? x * e : x) / (1 + e);
}

// The normal tail is formula 7.1.26 of Abramowitz and Stegun, within 1e-7.
INLINE Vec gelu(Vec x) {
  Vec z = (x < 0 ? -x : x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z), fit = splat(1.061405429f);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    fit = fma(fit, t, splat(term));
  Vec tail = 0.5f * fit * t * exp_negative(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

// `kind` is a place in ACTIVATIONS of interface.py.
INLINE Vec activation(Vec x, i64 kind) {
  if (kind == 0) return times_sigmoid(x, x);
  if (kind == 1) return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
  return gelu(x);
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
EXPORT void rope_and_store(float* qkv, float* pages, const i32* blocks, const i32* tables,
                           const i32* positions, const float* angles, const float* query_norm,
                           const float* key_norm, i64 tokens, i64 heads, i64 kv_heads, i64 dim,
                           double eps, i64 threads) {
  const Cache cache = {pages, blocks, kv_heads, dim};
#pragma omp parallel for num_threads(threads)
  for (i64 t = 0; t < tokens; t++) {
    const Rows row = {qkv + t * (heads + 2 * kv_heads) * dim, dim};
    for (i64 h = 0; h < heads + kv_heads; h++) {
      if (const float* weight = h < heads ? query_norm : key_norm)
        normalise(row[h], row[h], weight, nullptr, dim, eps);
      rotate(row[h], angles + positions[t] * dim, dim / 2);
    }
    for (i64 h = 0; h < kv_heads; h++) {
      float *key = row[heads + h], *value = row[heads + kv_heads + h];
      narrow(key, key, dim), narrow(value, value, dim);
      float* keys = cache.key(tables[t], positions[t], h);
      Term* values = (Term*)cache.value(tables[t], positions[t], h) + positions[t] % TERMS;
      for (i64 d = 0; d < cache.key_depth(); d++) keys[d * BLOCK] = key[d];
      for (i64 d = 0; d < dim; d += PANEL)
        for (i64 i = 0; i < std::min<i64>(PANEL, dim - d); i++)
          values[d * BLOCK + i * TERMS] = ((Term*)value)[d + i];
    }
  }
}

// If `gated`, each row of `x` holds its gates and then what they multiply.
EXPORT void activate(float* out, const float* x, i64 rows, i64 width, i64 kind, i64 gated,
                     i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < rows; row++)
    for (i64 i = 0; i < width; i += LANES) {
      const float* from = x + (1 + gated) * row * width + i;
      Vec y = activation(load_some(from, width - i), kind);
      store_some(out + row * width + i, width - i, gated ? y * load_some(from + width, width - i) : y);
    }
}
