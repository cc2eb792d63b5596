// How the formats of 16 and 32 bits are stored and multiplied.
//
// A strip is a column of steps. Each holds kDepth inputs, in kUnits lines of kStrip `Unit`s.
// `encode` makes an output's units and `stage` a token's `Input`s; both return their scale.
// A step takes kParts `Input`s. Here, each multiplies a vector from `load`.
#pragma once

#include <algorithm>

#include "dots.h"
#include "functions.h"

namespace bedplate::BEDPLATE_LEVEL {

// Products are summed over this many inputs at a time. That bounds integer sums, and keeps
// the weights in use within the second-level cache.
constexpr Size kSegment = 1024;

struct FloatArithmetic {
  using Input = float;
  using Sum = Floats;

  static float stage(const float* x, Size size, Input* inputs) {
    std::copy_n(x, size, inputs);
    return 1;
  }
  static ALWAYS_INLINE Sum multiply_add(Floats input, Floats weights, Sum sum) {
    return BEDPLATE_LEVEL::multiply_add(input, weights, sum);
  }
};

template <class T>
struct Plain : FloatArithmetic {
  using Unit = T;
  static constexpr int kDepth = 1, kUnits = 1, kParts = 1;

  static float encode(const float* x, Size size, Unit* units) {
    convert(x, units, size);
    return 1;
  }
  static void decode(const Unit* units, Size size, float* x) { convert(units, x, size); }
  static ALWAYS_INLINE Floats load(const Unit* units, int) { return BEDPLATE_LEVEL::load(units); }
};

// In pairs, so that widening takes one shift or one mask.
struct BFloat16Pairs : FloatArithmetic {
  using Unit = std::uint32_t;
  static constexpr int kDepth = 2, kUnits = 1, kParts = 2;

  static float encode(const float* x, Size size, Unit* units) {
    convert(x, reinterpret_cast<BFloat16*>(units), size);
    return 1;
  }
  static void decode(const Unit* units, Size size, float* x) {
    convert(reinterpret_cast<const BFloat16*>(units), x, size);
  }
  static ALWAYS_INLINE Floats load(const Unit* units, int part) {
    constexpr int kLowPart = std::endian::native == std::endian::little ? 0 : 1;
    const Words pairs = read<Words>(units);
    return Floats(part == kLowPart ? pairs << 16 : pairs & 0xffff0000);
  }
};

#ifdef BFLOAT16_DEPTH
// The same pairs, for instructions that take only bfloat16. A step's inputs are staged rounded, and
// then again as what the rounding lost, so together they keep 16 bits.
struct SplitBFloat16 : BFloat16Pairs {
  using Input = Words;
  static constexpr int kDepth = BFLOAT16_DEPTH, kUnits = kDepth / 2, kParts = kDepth / kLanes;

  static float stage(const float* x, Size size, Input* inputs) {
    for (Size i = 0; i < round_up(size, kDepth); i += kLanes) {
      const Floats values = i < size ? read<Floats>(x + i, std::min<Size>(kLanes, size - i)) : Floats{};
      BFloat16* const rounded = reinterpret_cast<BFloat16*>(inputs + i / kDepth * kParts) + i % kDepth;
      store(rounded, values);
      store(rounded + kDepth, values - BEDPLATE_LEVEL::load(rounded));
    }
    return 1;
  }

#ifndef BEDPLATE_AMX
  using Sum = Squares;

  static ALWAYS_INLINE Squares load(const Unit* units, int) {
    return to_squares(read<Words>(units), read<Words>(units + kStrip));
  }
  static ALWAYS_INLINE Sum multiply_add(Words input, Squares weights, Sum sum) { return dot_squares(weights, input, sum); }
  static ALWAYS_INLINE Floats total(Sum sum) { return add_rows(sum); }
#endif
};
using BFloat16Codec = SplitBFloat16;
#else
using BFloat16Codec = BFloat16Pairs;
#endif

// Weights and activations as int16, with a scale for each row: two products a lane at once.
//
// A dot product is at most the product of its vectors' lengths. So a row is scaled until its
// longest segment has a length just under the root of 2^31, and no sum can overflow.
// That leaves a typical value 11 or 12 bits, where bfloat16 has 8.
struct Int16Pairs {
  using Unit = std::uint32_t;
  using Input = std::uint32_t;
  using Sum = Words;
  static constexpr int kDepth = 2, kUnits = 1, kParts = 1;

  static float encode(const float* x, Size size, Unit* units) {
    constexpr float kLongest = 46300;  // rounding lengthens a segment by at most 16
    Floats peaks = splat(1e-30f);
    for_vectors(size, [&](Size i, Size count) { peaks = max(peaks, abs(read<Floats>(x + i, count))); });
    const float inverse_peak = 1 / max_of(peaks);

    float longest = 0, total = 0;
    for (Size start = 0; start < size; start += kSegment) {
      Floats squares{};
      for_vectors(std::min(kSegment, size - start), [&](Size i, Size count) {
        const Floats y = read<Floats>(x + start + i, count) * inverse_peak;
        squares = BEDPLATE_LEVEL::multiply_add(y, y, squares);
      });
      const float squared_length = sum_of(squares);
      longest = std::max(longest, squared_length);
      total += squared_length;
    }

    const float gain = inverse_peak * std::min(32767.f, kLongest / std::sqrt(longest + 1e-6f));
    auto* values = reinterpret_cast<std::int16_t*>(units);
    for_vectors(size, [&](Size i, Size count) {
      const Floats rounded = read<Floats>(x + i, count) * gain + kRounder;
      write(values + i, low_halves(Words(rounded)), count);
    });
    return std::isnan(total) ? total : 1 / gain;  // integers cannot carry a NaN, so the scale does
  }
  static void decode(const Unit* units, Size size, float* x) {
    std::copy_n(reinterpret_cast<const std::int16_t*>(units), size, x);
  }
  static float stage(const float* x, Size size, Input* inputs) { return encode(x, size, inputs); }
  static ALWAYS_INLINE Words load(const Unit* units, int) { return read<Words>(units); }
  static ALWAYS_INLINE Sum multiply_add(Words input, Words weights, Sum sum) {
    return dot_pairs(input, weights, sum);
  }
  static ALWAYS_INLINE Floats total(Sum sum) { return to_floats(Ints(sum)); }
};

}  // namespace bedplate::BEDPLATE_LEVEL
