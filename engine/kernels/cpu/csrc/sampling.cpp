// From a row of logits to its normaliser and its token. Nothing here sorts.
#include <vector>

#include "simd.h"

namespace {

constexpr i64 STRETCH = 256;  // float sums stay this short; doubles add the stretches

// The sum of term(i), a vector, over [0, size).
template <class Term>
double add_up(i64 size, Term term) {
  double total = 0;
  for (i64 first = 0; first < size; first += STRETCH) {
    Vec part = {};
    for (i64 i = first; i < std::min(size, first + STRETCH); i += LANES) part += term(i);
    total += sum(part);
  }
  return total;
}

// One row's candidates, padded to whole stretches.
struct Candidates {
  std::vector<float> gaps;     // distance below the best logit
  std::vector<float> weights;  // unnormalised probability; 0 once filtered out

  void fill(const float* logits, i64 size, float top, float temperature) {
    gaps.resize(round_up(size, STRETCH)), weights.resize(gaps.size());
    for (i64 i = 0; i < (i64)gaps.size(); i += LANES) {
      Vec gap = top - load_some(logits + i, size - i, -INFINITY);
      store(&gaps[i], gap);
      store(&weights[i], exp_negative(-gap / temperature));
    }
  }

  Vec weight(i64 i) const { return load(&weights[i]); }

  double mass() const {
    return add_up(weights.size(), [&](i64 i) { return weight(i); });
  }

  // Keeps the fewest best tokens whose worth reaches `target`, and their ties. Non-negative floats
  // order like their bits, so the cut is found one bit at a time.
  template <class Worth>
  void keep_best(double target, Worth worth) {
    auto gap_bits = [&](i64 i) { return load<Ints>(&gaps[i]); };
    i32 cut = 0;
    for (int bit = 30; bit >= 0; bit--) {
      const i32 trial = cut | 1 << bit;
      auto term = [&](i64 i) { return gap_bits(i) < trial ? worth(i) : Vec{}; };
      if (add_up(gaps.size(), term) < target) cut = trial;
    }
    for (i64 i = 0; i < (i64)gaps.size(); i += LANES)
      store(&weights[i], gap_bits(i) <= cut ? weight(i) : Vec{});
  }

  // The token at which the cumulative weight, in id order, passes `uniform` of the whole.
  i64 draw(double uniform) const {
    const double target = uniform * mass();
    double passed = 0;
    i64 first = 0;
    for (; first + STRETCH < (i64)weights.size(); first += STRETCH) {
      double next = passed + add_up(STRETCH, [&](i64 i) { return weight(first + i); });
      if (next > target) break;
      passed = next;
    }
    i64 token = 0;
    for (i64 i = first; i < first + STRETCH && passed <= target; i++)
      if (weights[i] > 0) token = i, passed += weights[i];
    return token;
  }
};

struct Settings {
  double temperature, top_k, top_p, min_p, uniform;
};

struct Penalties {
  double repetition, presence, frequency;

  // `count` is twice the token's uses in the completion, plus 1 if the prompt has it.
  float apply(float logit, i32 count) const {
    const i32 uses = count / 2;
    const float factor = repetition;
    const float offset = uses * frequency + (uses > 0 ? presence : 0);
    return (logit > 0 ? logit / factor : logit * factor) - offset;
  }
};

float normaliser(const float* logits, i64 size, float top) {
  auto term = [&](i64 i) { return exp_negative(load_some(logits + i, size - i, -INFINITY) - top); };
  return top + std::log(add_up(size, term));
}

// The first token whose logit is `top`, or else 0.
i64 first_best(const float* logits, i64 size, float top) {
  i64 first = 0;
  while (first + STRETCH < size && maximum(logits + first, STRETCH) < top) first += STRETCH;
  return (std::find(logits + first, logits + size, top) - logits) % size;
}

i64 choose(const float* logits, i64 size, float top, const Settings& settings) {
  const float temperature = settings.temperature;
  if (temperature == 0) return first_best(logits, size, top);
  thread_local Candidates scratch;
  Candidates& row = scratch;
  row.fill(logits, size, top, temperature);
  if (settings.top_k > 0 && settings.top_k < size)
    row.keep_best(settings.top_k, [](i64) { return splat(1); });
  if (settings.top_p < 1)
    row.keep_best(settings.top_p * row.mass(), [&](i64 i) { return row.weight(i); });
  if (const float least = settings.min_p; least > 0)
    for (float& weight : row.weights) weight = weight < least ? 0 : weight;
  return row.draw(settings.uniform);
}

}  // namespace

EXPORT void logsumexp(float* out, const float* logits, i64 rows, i64 size, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < rows; row++) {
    const float* x = logits + row * size;
    out[row] = normaliser(x, size, maximum(x, size));
  }
}

EXPORT void penalise(float* out, const float* logits, const i32* counts, const i64* slots,
                     const double* penalties, i64 rows, i64 size, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < rows; row++) {
    const Penalties own = load<Penalties>(penalties + 3 * row);
    const i32* count = counts + slots[row] * size;
    float* x = out + row * size;
    std::copy_n(logits + row * size, size, x);
    for (i64 i = 0; i < size; i++)
      if (count[i] > 0) x[i] = own.apply(x[i], count[i]);
  }
}

// A row with NaN in it gives some valid token, and its normaliser reports it. Those may be null.
EXPORT void sample(i32* tokens, float* normalisers, const float* logits, const double* settings,
                   i64 rows, i64 size, i64 threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (i64 row = 0; row < rows; row++) {
    const float* x = logits + row * size;
    const float top = maximum(x, size);
    tokens[row] = choose(x, size, top, load<Settings>(settings + 5 * row));
    if (normalisers) normalisers[row] = normaliser(x, size, top);
  }
}
