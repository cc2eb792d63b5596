// Recurrent layers, a token at a time. The state is always read back from the cache, so a result
// does not depend on how the prompt was cut, even where the state has only 16 bits.
#pragma once

#include <algorithm>

#include "../team.h"
#include "functions.h"

namespace bedplate::BEDPLATE_LEVEL {

inline void reserve(const Convolve&, Scratch&) {}

inline void run(const Convolve& call, Thread& thread) {
  const Size size = call.x.width, kept = call.state.conv_width - 1;
  const Range lines = thread.share(divide_up(size, kCacheLine));
  const Size first = std::min(size, lines.begin * kCacheLine), end = std::min(size, lines.end * kCacheLine);
  with_element(call.state.element, [&]<class T>(T) {
    for (const Turn& turn : call.turns) {
      T* const history = call.state.history<T>(turn.slot) + first;
      for (Size age = 0; turn.is_fresh && age < kept; ++age) std::fill_n(history + age * size, end - first, T{});
      for (Size row = turn.first_row; row < turn.first_row + turn.tokens; ++row) {
        for_vectors(end - first, [&](Size i, Size n) {
          Floats sum = load(call.taps[kept + 1] + first + i, n), newer = load(call.x[row] + first + i, n);
          for (Size tap = kept; tap > 0; --tap) {
            sum = multiply_add(newer, load(call.taps[tap] + first + i, n), sum);
            T* const stored = history + (tap - 1) * size + i;
            const Floats older = load(stored, n);
            store(stored, newer, n);
            newer = older;
          }
          sum = multiply_add(newer, load(call.taps[0] + first + i, n), sum);
          store(call.out[row] + first + i, activate(sum, call.activation), n);
        });
      }
    }
  });
}

// What one token does to one head.
struct HeadUpdate {
  const float *query, *key, *value;
  float* out;
  float decay, gain, skip;
  bool is_delta;
};

// The matrix's columns are independent. This takes `Width` vectors of them, the last of `count` lanes.
template <int Width, class T>
ALWAYS_INLINE void update_columns(const HeadUpdate update, const StateLayer& state, T* matrix, Size first,
                                  Size count) {
  const auto lanes = [&](int v) { return v == Width - 1 ? count : Size{kLanes}; };
  const Size rows = state.key_size, stride = state.value_size;
  matrix += first;
  Floats writes[Width] = {}, outs[Width];
  for (Size row = 0; update.is_delta && row < rows; ++row) {
    UNROLLED for (int v = 0; v < Width; ++v) {
      const Floats stored = load(matrix + row * stride + v * kLanes, lanes(v));
      writes[v] = multiply_add(stored, splat(update.key[row]), writes[v]);
    }
  }
  UNROLLED for (int v = 0; v < Width; ++v) {
    const Floats value = load(update.value + first + v * kLanes, lanes(v));
    writes[v] = (value - writes[v] * update.decay) * update.gain;
    outs[v] = value * update.skip;
  }
  for (Size row = 0; row < rows; ++row) {
    const Floats key = splat(update.key[row]), query = splat(update.query[row]);
    UNROLLED for (int v = 0; v < Width; ++v) {
      T* const stored = matrix + row * stride + v * kLanes;
      const Floats next = multiply_add(key, writes[v], load(stored, lanes(v)) * update.decay);
      store(stored, next, lanes(v));
      outs[v] = multiply_add(query, next, outs[v]);
    }
  }
  UNROLLED for (int v = 0; v < Width; ++v) store(update.out + first + v * kLanes, outs[v], lanes(v));
}

inline const float* to_length(const float* x, Size size, float length, float* out) {
  Floats squares{};
  for_vectors(size, [&](Size i, Size n) { squares = multiply_add(load(x + i, n), load(x + i, n), squares); });
  scale_each(x, length / std::sqrt(sum_of(squares) + 1e-6f), out, size);
  return out;
}

// `scratch` holds a query and a key.
inline HeadUpdate plan_update(const Recur& call, Size row, Size head, float* scratch) {
  const StateLayer& state = call.state;
  const Size size = state.key_size, group = head / (state.heads / state.groups);
  const float raw = call.interval[row][head] + call.rates[1][head];
  const float interval = raw > 20 ? raw : std::log1p(std::exp(raw));
  HeadUpdate update{
      .query = call.query[row] + group * size,
      .key = call.key[row] + group * size,
      .value = call.value[row] + head * state.value_size,
      .out = call.out[row] + head * state.value_size,
      // Ours is exactly zero far below, where the library's would fill the state with slow denormals.
      .decay = exp2(splat(-std::exp(call.rates[0][head]) * interval * kLog2E))[0],
      .gain = interval,
      .skip = 0,
      .is_delta = call.strength.data != nullptr,
  };
  if (update.is_delta) {
    update.query = to_length(update.query, size, 1 / std::sqrt(float(size)), scratch);
    update.key = to_length(update.key, size, 1, scratch + size);
    update.gain = activate(splat(call.strength[row][head]), Activation::sigmoid)[0];
  } else {
    update.skip = call.rates[2][head];
  }
  return update;
}

inline void reserve(const Recur& call, Scratch& scratch) { scratch.take<float>(2 * call.state.key_size); }

inline void run(const Recur& call, Thread& thread) {
  constexpr int kWidth = 4;
  const StateLayer state = call.state;
  float* const scratch = Scratch(thread.scratch).take<float>(2 * state.key_size);
  with_element(state.element, [&]<class T>(T) {
    thread.claim_each(Size(call.turns.size()) * state.heads, [&](Size item) {
      const Turn turn = call.turns[item / state.heads];
      const Size head = item % state.heads, size = state.value_size;
      T* const matrix = state.matrix<T>(turn.slot, head);
      if (turn.is_fresh) std::fill_n(matrix, state.key_size * size, T{});
      for (Size row = turn.first_row; row < turn.first_row + turn.tokens; ++row) {
        const HeadUpdate update = plan_update(call, row, head, scratch);
        Size first = 0;
        for (; first + kWidth * kLanes <= size; first += kWidth * kLanes) {
          update_columns<kWidth>(update, state, matrix, first, kLanes);
        }
        for_vectors(size - first, [&](Size i, Size n) { update_columns<1>(update, state, matrix, first + i, n); });
      }
      return turn.tokens;
    });
  });
}

}  // namespace bedplate::BEDPLATE_LEVEL
