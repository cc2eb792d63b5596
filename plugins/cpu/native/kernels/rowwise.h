// The ops that treat each token by itself and need no working memory.
#pragma once

#include <algorithm>

#include "../team.h"
#include "functions.h"

namespace bedplate::BEDPLATE_LEVEL {

inline void run_row(const Normalize& call, Size row) {
  for (Size start = 0; start < call.x.width; start += call.norm.size) {
    Norm norm = call.norm;
    norm.weight += start % (norm.size * norm.groups);
    normalize(call.x[row] + start, norm, call.out[row] + start);
  }
}

inline void run_row(const Rotary& call, Size row) {
  const Size half = call.table.width / 2;
  const float* const cosines = call.table[call.positions[row]];
  for (Size start = 0; start < call.x.width; start += call.head_size) {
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

inline void run_row(const Activate& call, Size row) {
  for_vectors(call.out.width, [&](Size i, Size count) {
    Floats y = activate(load(call.x[row] + i, count) * call.gain, call.activation) * call.scale;
    if (call.factor.data) y *= load(call.factor[row] + i, count);
    store(call.out[row] + i, y, count);
  });
}

inline void run_row(const Add& call, Size row) {
  for_vectors(call.out.width, [&](Size i, Size count) {
    store(call.out[row] + i, load(call.x[row] + i, count) + load(call.y[row] + i, count), count);
  });
}

inline void run_row(const SelectRows& call, Size row) {
  std::copy_n(call.x[call.rows[row]], call.out.width, call.out[row]);
}

template <class T>
concept Rowwise = requires(T call) { run_row(call, 0); };

void reserve(const Rowwise auto&, Scratch&) {}

void run(const Rowwise auto& call, Thread& thread) {
  const Range rows = thread.share(call.out.count);
  for (Size row = rows.begin; row < rows.end; ++row) run_row(call, row);
}

}  // namespace bedplate::BEDPLATE_LEVEL
