// The Gated DeltaNet between its two matmuls: the convolution, and the delta rule token by token.
//
// A sequence's state is each value head's matrix, and then the convolution's last inputs. The
// columns of a matrix never meet, so it is stored in strips, [strip][key dimension][PANEL], and a
// strip stays in L1 while many tokens pass over it. A decode reads and writes each strip once.
#include "functions.h"
#include "scratch.h"
#include "tile.h"

namespace {

struct Pair {
  Vec left, right;
};

INLINE Pair load_pair(const float* from) { return {load(from), load(from + LANES)}; }

constexpr i64 PASS_TOKENS = 32;  // tokens that go over one strip before the next strip's turn
constexpr i64 TOKENS_AHEAD = 8;  // a task reads too little of a row for the hardware to prefetch

struct DeltaNet {
  const float* convolution;  // [taps][channels]
  const float* decay_rates;
  const float* dt_bias;
  i64 key_heads, value_heads, key_dim, value_dim, taps;

  i64 key_channels() const { return 2 * key_heads * key_dim; }  // with the queries'
  i64 channels() const { return key_channels() + value_heads * value_dim; }
  i64 matrices_size() const { return value_heads * key_dim * value_dim; }
};

struct Chunk {  // as `plan_states` gives them
  i32 first, count, state;
};

// What the delta rule takes for one value head, for the tokens of one pass.
struct Inputs {
  i64 tokens;
  Rows queries, keys, values;
  float decays[PASS_TOKENS];
  float betas[PASS_TOKENS];
};

// Gives `x` the length `length`.
void normalise(float* x, i64 width, float length) {
  Vec squares = {};
  for (i64 i = 0; i < width; i += LANES) {
    Vec v = load_some(x + i, width - i);
    squares = fma(v, v, squares);
  }
  const float scale = length / std::sqrt(sum(squares) + 1e-6f);
  for (i64 i = 0; i < width; i++) x[i] *= scale;
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(double{x})); }

// sums += factor * row
INLINE void accumulate(Pair& sums, float factor, Pair row) {
  sums.left = fma(splat(factor), row.left, sums.left);
  sums.right = fma(splat(factor), row.right, sums.right);
}

// The delta rule on the strip that starts at `column`, of whose outputs `width` are kept.
// One sweep updates the strip, and multiplies it by this token's query and the next token's key.
// That last product is the same chain as the one before the first token, so a cut moves no bit.
void scan(Rows strip, i64 depth, const Inputs& in, i64 column, i64 width, Rows out) {
  Pair recalled = {};
  for (i64 d = 0; d < depth; d++) accumulate(recalled, in.keys[0][d], load_pair(strip[d]));
  for (i64 t = 0; t < in.tokens; t++) {
    const float* query = in.queries[t];
    const float* key = in.keys[t];
    const float* next_key = in.keys[std::min(t + 1, in.tokens - 1)];
    const Vec decay = splat(in.decays[t]);
    const Pair value = load_pair(in.values[t] + column);
    const Pair delta = {in.betas[t] * (value.left - decay * recalled.left),
                             in.betas[t] * (value.right - decay * recalled.right)};
    Pair result = {};
    recalled = Pair{};
    for (i64 d = 0; d < depth; d++) {
      if (t == 0) prefetch(strip[depth + d], sizeof(Pair));
      Pair row = load_pair(strip[d]);
      row.left = fma(row.left, decay, key[d] * delta.left);
      row.right = fma(row.right, decay, key[d] * delta.right);
      accumulate(result, query[d], row);
      accumulate(recalled, next_key[d], row);
      store(strip[d], row.left);
      store(strip[d] + LANES, row.right);
    }
    store_some(out[t] + column, width, result.left);
    store_some(out[t] + column + LANES, width - LANES, result.right);
  }
}

// One chunk, with one key head and the value heads that share it.
struct Task {
  const DeltaNet& net;
  Rows x, out;  // from the chunk's first token on
  i64 tokens;
  float* state;
  i64 key_head;

  i64 group() const { return net.value_heads / net.key_heads; }
  i64 query_channel() const { return key_head * net.key_dim; }
  i64 key_channel() const { return (net.key_heads + key_head) * net.key_dim; }
  i64 value_channel(i64 head) const { return net.key_channels() + head * net.value_dim; }
  float* matrix(i64 head) const { return state + head * net.key_dim * net.value_dim; }
  Rows history() const { return {state + net.matrices_size(), net.channels()}; }

  // The convolution's input. Negative tokens came before the chunk.
  const float* input(i64 token) const {
    return token < 0 ? history()[net.taps - 1 + token] : x[token];
  }

  // Calls `work(channel, width)` for this task's queries, keys and values.
  template <class Work>
  void for_own_channels(Work work) const {
    work(query_channel(), net.key_dim);
    work(key_channel(), net.key_dim);
    work(value_channel(key_head * group()), group() * net.value_dim);
  }

  void clear() const {
    std::fill(matrix(key_head * group()), matrix((key_head + 1) * group()), 0.f);
    for_own_channels([&](i64 channel, i64 width) {
      for (i64 i = 0; i < net.taps - 1; i++) std::fill_n(history()[i] + channel, width, 0.f);
    });
  }

  void remember_inputs() const {
    for_own_channels([&](i64 channel, i64 width) {
      for (i64 i = 0; i < net.taps - 1; i++)
        std::copy_n(input(tokens - (net.taps - 1) + i) + channel, width, history()[i] + channel);
    });
  }

  // `to` has room for whole vectors.
  void convolve(float* to, i64 token, i64 channel, i64 width) const {
    prefetch(x[token + TOKENS_AHEAD] + channel, width * sizeof(float));
    for (i64 i = 0; i < width; i += LANES) {
      Vec total = {};
      for (i64 tap = 0; tap < net.taps; tap++) {
        const float* weights = net.convolution + tap * net.channels() + channel + i;
        const float* inputs = input(token - (net.taps - 1) + tap) + channel + i;
        total = fma(load_some(weights, width - i), load_some(inputs, width - i), total);
      }
      store(to + i, silu(total));
    }
  }

  void read_key_head(Inputs& in, i64 first) const {
    for (i64 t = 0; t < in.tokens; t++) {
      convolve(in.queries[t], first + t, query_channel(), net.key_dim);
      convolve(in.keys[t], first + t, key_channel(), net.key_dim);
      normalise(in.queries[t], net.key_dim, 1 / std::sqrt(float(net.key_dim)));
      normalise(in.keys[t], net.key_dim, 1);
    }
  }

  void read_value_head(Inputs& in, i64 first, i64 head) const {
    for (i64 t = 0; t < in.tokens; t++) {
      convolve(in.values[t], first + t, value_channel(head), net.value_dim);
      const float b = x[first + t][net.channels() + head];
      const float a = x[first + t][net.channels() + net.value_heads + head];
      const float log_decay = -net.decay_rates[head] * softplus(a + net.dt_bias[head]);
      in.betas[t] = sigmoid(splat(b))[0];
      in.decays[t] = std::exp(double{log_decay});
    }
  }

  void scan_strips(const Inputs& in, i64 first, i64 head) const {
    const i64 depth = net.key_dim;
    const Rows results = out.at(first, head * net.value_dim);
    for (i64 column = 0; column < net.value_dim; column += PANEL) {
      const i64 width = std::min<i64>(PANEL, net.value_dim - column);
      const Rows strip = {matrix(head) + column * depth, width};
      if (width == PANEL) {
        scan(strip, depth, in, column, width, results);
        continue;
      }
      thread_local Scratch<float> scratch;  // a state has no room for padding
      const Rows padded = {scratch.hold(depth * PANEL), PANEL};
      for (i64 d = 0; d < depth; d++) std::copy_n(strip[d], width, padded[d]);
      scan(padded, depth, in, column, width, results);
      for (i64 d = 0; d < depth; d++) std::copy_n(padded[d], width, strip[d]);
    }
  }

  void run() const {
    thread_local Scratch<float> scratch;
    const i64 width = round_up(std::max(net.key_dim, net.value_dim), PANEL);
    Inputs in;
    in.queries = {scratch.hold(3 * PASS_TOKENS * width), width};
    in.keys = in.queries.at(PASS_TOKENS, 0);
    in.values = in.keys.at(PASS_TOKENS, 0);
    for (i64 first = 0; first < tokens; first += PASS_TOKENS) {
      in.tokens = std::min(PASS_TOKENS, tokens - first);
      read_key_head(in, first);
      for (i64 head = key_head * group(); head < (key_head + 1) * group(); head++) {
        read_value_head(in, first, head);
        scan_strips(in, first, head);
      }
    }
    remember_inputs();
  }
};

}  // namespace

// A row of `x` has the channels, then b and then a for each value head.
EXPORT void gated_delta(float* out, float* x, float* states, const i32* plan, const i32* positions,
                        const float* convolution, const float* decay_rates, const float* dt_bias,
                        i64 chunks, i64 x_stride, i64 state_stride, i64 key_heads, i64 value_heads,
                        i64 key_dim, i64 value_dim, i64 taps, i64 threads) {
  const DeltaNet net = {convolution, decay_rates, dt_bias,   key_heads,
                        value_heads, key_dim,     value_dim, taps};
#pragma omp parallel for schedule(dynamic) collapse(2) num_threads(threads)
  for (i64 c = 0; c < chunks; c++)
    for (i64 key_head = 0; key_head < key_heads; key_head++) {
      const Chunk chunk = load<Chunk>(plan + 3 * c);
      if (chunk.count == 0) continue;
      const Task task = {net,
                         Rows{x, x_stride}.at(chunk.first, 0),
                         Rows{out, value_heads * value_dim}.at(chunk.first, 0),
                         chunk.count,
                         states + chunk.state * state_stride,
                         key_head};
      if (positions[chunk.first] == 0) task.clear();
      task.run();
    }
}
