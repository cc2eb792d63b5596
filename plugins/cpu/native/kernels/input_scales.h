// Choosing the scale of each input of an integer matrix: the size of its column of weights.
//
// A model computes the same if a channel is made a thousand times larger and the column that reads
// it a thousand times smaller, or if the same is done to a row and to whatever reads that. These
// scales undo the first, and are not misled by the second.
#pragma once

#include "../team.h"
#include "quantised.h"

namespace bedplate::BEDPLATE_LEVEL {

// The mean binary logarithm of the values that are not zero, which a few huge ones hardly move.
// It is read off their bits, and so is up to 0.12 too low. If all are zero, it is NaN.
template <class T>
float log_size(const T* weights, Size size) {
  Ints sums{}, counts{};
  for_vectors(size, [&](Size i, Size n) {
    const Ints bits = Ints(abs(load(weights + i, n)));
    sums += bits >> 18, counts -= bits != 0;
  });
  return sum_of(to_floats(sums)) / sum_of(to_floats(counts)) / 32 - 127;
}

// Until it is packed, a matrix keeps each row's `log_size` in the place of that row's scale.
inline float& log_size_of(const Matrix& matrix, Size row) { return matrix.scales(row / kStrip)[row % kStrip]; }

inline float mean_log_size(const Matrix& matrix) {
  double total = 0;
  Size count = 0;
  for (Size row = 0; row < matrix.outputs; ++row) {
    if (const float size = log_size_of(matrix, row); !std::isnan(size)) total += size, ++count;
  }
  return count ? total / count : 0;
}

// Sets each input's scale to the length of its column. A row that is far larger than most counts as
// if it were not, since it would otherwise decide every scale alone.
template <class T>
void measure_columns(const Matrix& matrix, const T* source, Range columns) {
  constexpr float kLeastSquare = 1e-30f;
  const float largest_log_size = mean_log_size(matrix) + 1;
  float* const scales = matrix.input_scales() + columns.begin;
  std::fill_n(scales, columns.size(), kLeastSquare);
  for (Size row = 0; row < matrix.outputs; ++row) {
    const float excess = log_size_of(matrix, row) - largest_log_size;
    const float damping = excess > 0 ? std::exp2(-excess) : 1;
    const T* const weights = source + row * matrix.inputs + columns.begin;
    for_vectors(columns.size(), [&](Size i, Size n) {
      const Floats weight = load(weights + i, n) * damping;
      store(scales + i, multiply_add(weight, weight, load(scales + i, n)), n);
    });
  }
  for (Size i = 0; i < columns.size(); ++i) scales[i] = std::sqrt(scales[i]);
}

// In trained models, a column of a few times the typical size meets large activations, which its
// scale would make larger still. So one is left alone up to 8 times, and scaled in full from 64.
// Below 8 bits the weights' own rounding matters far more.
inline void spare_large_columns(float* scales, Size count) {
  const float typical = std::exp2(log_size(scales, count));
  for (Size i = 0; i < count; ++i) {
    const float size = scales[i] / typical;
    scales[i] = std::min(size, std::max(1.f, size * size / 64));
  }
}

// Every thread of the team must call it. The result does not depend on how many there are.
template <class T>
void measure_input_scales(const Matrix& matrix, const T* source, Thread& thread) {
  const Range rows = thread.share(matrix.outputs);
  for (Size row = rows.begin; row < rows.end; ++row) {
    log_size_of(matrix, row) = log_size(source + row * matrix.inputs, matrix.inputs);
  }
  thread.wait_for_all();

  measure_columns(matrix, source, thread.share_lines(matrix.inputs));
  thread.wait_for_all();

  if (float* const scales = matrix.input_scales(); thread.index == 0) {
    if (matrix.format <= Format::int8) spare_large_columns(scales, matrix.inputs);
    // The largest becomes 1, so that no activation grows out of range.
    scale_each(scales, 1 / *std::max_element(scales, scales + matrix.inputs), scales, matrix.inputs);
  }
  thread.wait_for_all();
}

}  // namespace bedplate::BEDPLATE_LEVEL
