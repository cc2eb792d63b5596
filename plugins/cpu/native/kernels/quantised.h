// The formats of 8 bits and fewer. All multiply unsigned weights by activations of 8 signed bits.
//
// A step is a block of kQuantBlock inputs, in one or more groups. A group's products are summed as
// integers, then scaled and added to a float. It is staged as its bytes, four to a word; the
// sum to start from, which cancels the weights' offset; and its scale.
#pragma once

#include <array>
#include <concepts>

#include "codecs.h"

namespace bedplate::BEDPLATE_LEVEL {

constexpr int kBlockVectors = kQuantBlock / kLanes, kNarrowGroup = 16;
using Block = std::array<Floats, kBlockVectors>;

// Pads with zeros, if fewer than a block's inputs remain.
ALWAYS_INLINE Block load_block(const float* x, Size remaining) {
  Block block;
  if (remaining >= kQuantBlock) {
    UNROLLED for (int v = 0; v < kBlockVectors; ++v) block[v] = load(x + v * kLanes);
    return block;
  }
  Block padded{};
  std::memcpy(&padded, x, remaining * sizeof(float));
  return padded;
}

// Spreads each value over its whole block, so that an outlier does not coarsen its neighbours'
// rounding. Dot products grow by kQuantBlock, as does a block that is rotated twice.
template <int Distance = 1>
ALWAYS_INLINE void hadamard(Block& x) {
  if constexpr (Distance < kLanes) {
    const Floats signs = (lane_numbers() & Distance) != 0 ? splat(-1.f) : splat(1.f);
    UNROLLED for (Floats& v : x) v = multiply_add(v, signs, swap_lanes<Distance>(v));
  } else {
    constexpr int kApart = Distance / kLanes;
    UNROLLED for (int v = 0; v < kBlockVectors; ++v) {
      if (v & kApart) continue;
      const Floats a = x[v], b = x[v + kApart];
      x[v] = a + b, x[v + kApart] = a - b;
    }
  }
  if constexpr (2 * Distance < kQuantBlock) hadamard<2 * Distance>(x);
}

// Of two magnitudes. NaN is the largest, whatever its sign.
ALWAYS_INLINE Floats larger(Floats a, Floats b) { return Floats(Words(a) > Words(b) ? Words(a) : Words(b)); }

ALWAYS_INLINE float largest_of(Floats x) { return reduce(x, [](Floats a, Floats b) { return larger(a, b); }); }

// Narrow sums are two int16 for each output: one takes the first two of every four inputs, and
// the other the rest. Returns the length of each one's share of `count` vectors, in alternate pairs.
ALWAYS_INLINE Floats lengths_of_shares(const Floats* x, int count) {
  Floats squares{};
  UNROLLED for (int v = 0; v < count; ++v) squares = multiply_add(x[v], x[v], squares);
  squares += swap_lanes<1>(squares);
  if constexpr (kLanes > 4) squares += swap_lanes<4>(squares);
  if constexpr (kLanes > 8) squares += swap_lanes<8>(squares);
  return square_root(squares);
}

// What the formats share. `Self::span` says how large a group's unit must be. A staged group
// ends in `Spare` words, which are left for `Self`.
template <class Self, int GroupSize, int Offset, int Spare = 0>
struct Grouped {
  using Unit = std::uint32_t;
  using Input = std::uint32_t;
  static constexpr int kDepth = kQuantBlock, kGroups = kQuantBlock / GroupSize;
  static constexpr int kWords = GroupSize / 4, kGroupVectors = GroupSize / kLanes;
  static constexpr int kStride = kWords + 2 + Spare, kParts = kGroups * kStride;

  // In several short loops, since a processor cannot overlap the turns of one long one.
  static float stage(const float* x, Size size, Input* inputs, float largest = 127) {
    constexpr Size kBlocks = 8;
    for (Size start = 0; start < size; start += kBlocks * kQuantBlock) {
      const Size blocks = std::min(kBlocks, divide_up(size - start, kQuantBlock)), groups = blocks * kGroups;
      Floats values[kBlocks * kBlockVectors];
      for (Size i = 0; i < blocks; ++i) {
        const Size first = start + i * kQuantBlock;
        Block block = load_block(x + first, size - first);
        if constexpr (Self::kIsRotated) hadamard(block);
        UNROLLED for (int v = 0; v < kBlockVectors; ++v) values[i * kBlockVectors + v] = block[v];
      }
      Floats spans[kBlocks * kGroups];
      for (Size i = 0; i < groups; ++i) spans[i] = Self::span(values + i * kGroupVectors) * (127 / largest);
      // Integers cannot carry a NaN, so the scale does.
      float scales[kBlocks * kGroups];
      for (Size i = 0; i < groups; ++i) scales[i] = largest_of(larger(spans[i], splat(kLeastScale)));
      for (Size i = 0; i < groups; ++i) round_group(values + i * kGroupVectors, scales[i], inputs + i * kStride);
      for (Size i = 0; i < groups; ++i, inputs += kStride) inputs[kWords] = first_sum(inputs);
    }
    return 1;
  }

  static ALWAYS_INLINE QuadSums add(Words weights, Words input, QuadSums sums) {
    if constexpr (kHasSignedQuads && Offset == 128) return QuadSums(dot_wide_quads(weights, input, Words(sums)));
    else return dot_quads(weights, input, sums);
  }

 protected:
  // Values so small that their squares vanish then round to zero.
  static constexpr float kLeastScale = 1e-18f;

  static ALWAYS_INLINE void round_group(const Floats* x, float scale, Input* inputs) {
    const Floats gain = splat(1 / scale);
    UNROLLED for (int v = 0; v < kGroupVectors; ++v) {
      write(inputs + v * kLanes / 4, low_bytes(Words(multiply_add(x[v], gain, splat(kRounder)))));
    }
    inputs[kWords + 1] = std::bit_cast<Input>(scale);
  }

  static ALWAYS_INLINE Input first_sum(const Input* words) {
    QuadSums excess{};
    UNROLLED for (int word = 0; word < kWords; ++word) {
      excess = add(splat(Offset * 0x01010101u), splat(words[word]), excess);
    }
    return Words(-excess)[0];
  }

  static ALWAYS_INLINE Floats peaks_of(const Floats* x) {
    Floats peaks{};
    UNROLLED for (int v = 0; v < kGroupVectors; ++v) peaks = larger(peaks, abs(x[v]));
    return peaks;
  }
};

// Rotated weights with a scale for each output.
//
// Without VNNI, sums stay in int16 for a whole group, which saves most of the widening. A dot
// product is at most the product of its vectors' lengths, so both are scaled to keep that in range.
struct Int8 : Grouped<Int8, kHasNarrowSums ? kNarrowGroup : 64, 128> {
  static constexpr bool kIsRotated = true;
  static constexpr int kUnits = kQuantBlock / 4;
  // Rounding lengthens a share of 8 values by less than 1.5.
  static constexpr float kLongestWeights = 180, kLongestInputs = 32767 / (kLongestWeights + 1.5f) - 1.5f;

  static ALWAYS_INLINE Floats span(const Floats* x) {
    Floats peaks = peaks_of(x);
    if constexpr (!kHasNarrowSums) return peaks * (1.f / 127);
    // The instruction saturates the sum of two products, whose weights may be 255.
    UNROLLED for (int v = 0; v < kGroupVectors; ++v) peaks = larger(peaks, abs(x[v] + swap_lanes<1>(x[v])));
    return larger(peaks * (1.f / 127), lengths_of_shares(x, kGroupVectors) * (1 / kLongestInputs));
  }

  static float encode(const float* x, Size size, Unit* units) {
    Floats spans = splat(kLeastScale);
    for (Size start = 0; start < size; start += kQuantBlock) {
      Block block = load_block(x + start, size - start);
      hadamard(block);
      // Every level keeps to the bound of narrow sums, so that any can use weights that it packed.
      UNROLLED for (int v = 0; v < kBlockVectors; v += kNarrowGroup / kLanes) {
        spans = larger(spans, lengths_of_shares(&block[v], kNarrowGroup / kLanes) * (1 / kLongestWeights));
      }
      UNROLLED for (const Floats& values : block) spans = larger(spans, abs(values) * (1.f / 127));
    }
    const float scale = largest_of(spans), gain = 1 / scale;
    for (Size start = 0; start < size; start += kQuantBlock) {
      Block block = load_block(x + start, size - start);
      hadamard(block);
      UNROLLED for (const Floats& values : block) {
        write(units, low_bytes(Words(multiply_add(values, splat(gain), splat(kRounder + 128)))));
        units += kLanes / 4;
      }
    }
    return scale / kQuantBlock;
  }

  static void decode(const Unit* units, Size size, float* x) {
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(units);
    for (Size start = 0; start < size; start += kQuantBlock) {
      Block block;
      for (int i = 0; i < kQuantBlock; ++i) block[i / kLanes][i % kLanes] = *bytes++ - 128;
      hadamard(block);
      std::memcpy(x + start, &block, std::min(kQuantBlock, size - start) * sizeof(float));
    }
  }

  static ALWAYS_INLINE Words load(const Unit* block, int group, int word) {
    return read<Words>(block + (group * kWords + word) * kStrip);
  }
  static ALWAYS_INLINE float scales(const Unit*, int) { return 1; }
};

// Weights from -8 to 7, with a scale for every 32. No sum of a group can leave an int16.
//
// A unit holds four inputs in its bytes' low halves, and the next four in their high ones.
// A block's last unit holds its two scales, as bfloat16.
struct Grouped4 : Grouped<Grouped4, 32, 8> {
  static constexpr bool kIsRotated = false;
  static constexpr int kUnits = kQuantBlock / 8 + 1;

  static ALWAYS_INLINE Floats span(const Floats* x) { return peaks_of(x) * (1.f / 127); }

  static void decode(const Unit* units, Size size, float* x) {
    for (Size i = 0; i < size; ++i) {
      const Unit* const block = units + i / kQuantBlock * kUnits;
      const Size at = i % kQuantBlock;
      const int byte = reinterpret_cast<const std::uint8_t*>(block + at / 8)[at % 4];
      const float scale = std::bit_cast<float>(block[kUnits - 1] >> at / 32 * 16 << 16);
      x[i] = ((byte >> (at & 4) & 15) - 8) * scale;
    }
  }

  static ALWAYS_INLINE Words load(const Unit* block, int group, int word) {
    const Words both = read<Words>(block + (group * kWords + word) / 2 * kStrip);
    return (word % 2 ? both >> 4 : both) & 0x0f0f0f0f;
  }
  static ALWAYS_INLINE Floats scales(const Unit* block, int group) {
    const Words both = read<Words>(block + (kUnits - 1) * kStrip);
    return Floats(group ? both & 0xffff0000 : both << 16);
  }
};

template <class Codec>
concept IsGrouped = requires { Codec::kGroups; };

}  // namespace bedplate::BEDPLATE_LEVEL
