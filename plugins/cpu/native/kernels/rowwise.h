// The ops that treat each token by itself and need no working memory.
#pragma once

#include <algorithm>

#include "../team.h"
#include "functions.h"

namespace bedplate::BEDPLATE_LEVEL {

// Threads share a call in pieces of this many features, so that a lone token has work for many.
inline Size piece_size(const Normalize& call) { return call.norm.size; }
inline Size piece_size(const Rotary& call) { return call.head_size; }
Size piece_size(const auto&) { return 4 * kStrip; }

inline void run_row(const Normalize& call, Size row, Range features) {
  for (Size start = features.begin; start < features.end; start += call.norm.size) {
    Norm norm = call.norm;
    norm.weight += start % (norm.size * norm.groups);
    normalize(call.x[row] + start, norm, call.out[row] + start);
  }
}

inline void run_row(const Rotary& call, Size row, Range features) {
  const Size half = call.table.width / 2;
  const float* const cosines = call.table[call.positions[row]];
  for (Size start = features.begin; start < features.end; start += call.head_size) {
    const float* const x = call.x[row] + start;
    float* const out = call.out[row] + start;
    for_vectors(half, [&](Size i, Size count) {
      const Floats cos = load(cosines + i, count), sin = load(cosines + half + i, count);
      const Floats first = load(x + i, count), second = load(x + half + i, count);
      store(out + i, first * cos - second * sin, count);
      store(out + half + i, second * cos + first * sin, count);
    });
    std::copy(x + 2 * half, x + call.head_size, out + 2 * half);
  }
}

inline void run_row(const Activate& call, Size row, Range features) {
  for_vectors(features.size(), [&](Size i, Size count) {
    const Size at = features.begin + i;
    Floats y = activate(load(call.x[row] + at, count) * call.gain, call.activation) * call.scale;
    if (call.factor.data) y *= load(call.factor[row] + at, count);
    store(call.out[row] + at, y, count);
  });
}

inline void run_row(const Add& call, Size row, Range features) {
  const Size at = features.begin;
  add_each(call.x[row] + at, call.y[row] + at, call.out[row] + at, features.size());
}

inline void run_row(const SelectRows& call, Size row, Range features) {
  const Size source = call.rows[row] - call.first_id;
  float* const out = call.out[row] + features.begin;
  if (source >= 0 && source < call.x.count) std::copy_n(call.x[source] + features.begin, features.size(), out);
  else std::fill_n(out, features.size(), 0.f);
}

template <class T>
concept Rowwise = requires(T call) { run_row(call, 0, Range{}); };

void reserve(const Rowwise auto&, Scratch&) {}

void run(const Rowwise auto& call, Thread& thread) {
  const Size size = piece_size(call), pieces = divide_up(call.out.width, size);
  const Range own = thread.share(call.out.count * pieces);
  for (Size row = own.begin / pieces; row * pieces < own.end; ++row) {
    const auto feature = [&](Size piece) { return std::clamp<Size>((piece - row * pieces) * size, 0, call.out.width); };
    run_row(call, row, {feature(own.begin), feature(own.end)});
  }
}

}  // namespace bedplate::BEDPLATE_LEVEL
