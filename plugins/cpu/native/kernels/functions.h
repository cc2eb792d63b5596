// Exponentials, activations and norms.
#pragma once

#include <cmath>
#include <numbers>

#include "../calls.h"
#include "simd.h"

namespace bedplate::BEDPLATE_LEVEL {

constexpr float kLog2E = std::numbers::log2e_v<float>;

// Adding this leaves a float's nearest integer in its low bits.
constexpr float kRounder = 0x1.8p23f;

template <class... Rest>
ALWAYS_INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return splat(constant);
  else return multiply_add(polynomial(x, rest...), x, splat(constant));
}

// 2 to the x, for x up to 127. Exactly 1 at 0, and exactly 0 far below: denormals are slow.
ALWAYS_INLINE Floats exp2(Floats x) {
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  const Floats power = polynomial(fraction, 1.f, 0.69314720f, 0.24022648f, 0.05550332f,
                                  0.00961844f, 0.00133989f, 0.00015353f);
  return x < -100.f ? Floats{} : power * Floats((Words(rounded) + 127) << 23);
}

// The same to 4e-6, for x up to 0, and for results that are then rounded to 16 bits.
ALWAYS_INLINE Floats coarse_exp2(Floats x) {
  const Floats rounded = x + kRounder;
  const Floats power = polynomial(x - (rounded - kRounder), 1.f, 0.69312419f, 0.24024099f, 0.05590642f, 0.00958285f);
  return x < -40.f ? Floats{} : power * Floats((Words(rounded) + 127) << 23);
}

ALWAYS_INLINE Floats times_sigmoid(Floats x, Floats argument) {
  const Floats exponent = argument * -kLog2E;
  return exponent > 100.f ? Floats{} : x / (1.f + exp2(exponent));
}

// Formula 7.1.26 of Abramowitz and Stegun gives erfc to 1.5e-7.
ALWAYS_INLINE Floats gelu(Floats x) {
  const Floats z = abs(x) * (std::numbers::sqrt2_v<float> / 2);
  const Floats t = 1.f / polynomial(z, 1.f, 0.3275911f);
  const Floats series =
      t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Floats tail = 0.5f * series * exp2(z * z * -kLog2E);
  return x * (x < 0.f ? tail : 1.f - tail);
}

// Near zero the exponential's form would lose digits, and a series takes over.
ALWAYS_INLINE Floats tanh(Floats x) {
  const Floats small = x * polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  const Floats power = exp2(abs(x) * (-2 * kLog2E)), large = (1.f - power) / (1.f + power);
  return abs(x) < 0.25f ? small : x < 0.f ? -large : large;
}

ALWAYS_INLINE Floats activate(Floats x, Activation activation) {
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216f;
  switch (activation) {
    case Activation::silu: return times_sigmoid(x, x);
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh:
      return times_sigmoid(x, kTwiceRootOfTwoOverPi * x * polynomial(x * x, 1.f, 0.044715f));
    case Activation::relu: return max(x, Floats{});
    case Activation::sigmoid: return times_sigmoid(splat(1.f), x);
    case Activation::tanh: return tanh(x);
    case Activation::none: break;
  }
  return x;
}

inline void add_each(const float* x, const float* y, float* out, Size size) {
  for_vectors(size, [&](Size i, Size count) { store(out + i, load(x + i, count) + load(y + i, count), count); });
}

inline void multiply_each(const float* x, const float* y, float* out, Size size) {
  for_vectors(size, [&](Size i, Size count) { store(out + i, load(x + i, count) * load(y + i, count), count); });
}

template <class T>
void scale_each(const T* x, float factor, float* out, Size size) {
  for_vectors(size, [&](Size i, Size count) { store(out + i, load(x + i, count) * factor, count); });
}

// Normalises `norm.size` features.
inline void normalize(const float* x, const Norm& norm, float* out) {
  float mean = 0;
  if (norm.bias) {
    Floats sums{};
    for_vectors(norm.size, [&](Size i, Size count) { sums += load(x + i, count); });
    mean = sum_of(sums) / norm.size;
  }
  Floats squares{};
  for_vectors(norm.size, [&](Size i, Size count) {
    Floats centred = load(x + i, count) - mean;
    if (count < kLanes) centred = lane_numbers() < int(count) ? centred : Floats{};
    squares = multiply_add(centred, centred, squares);
  });
  const float scale = 1 / std::sqrt(sum_of(squares) / norm.size + norm.eps);
  for_vectors(norm.size, [&](Size i, Size count) {
    Floats y = (load(x + i, count) - mean) * scale * load(norm.weight + i, count);
    if (norm.bias) y += load(norm.bias + i, count);
    store(out + i, y, count);
  });
}

}  // namespace bedplate::BEDPLATE_LEVEL
