// Keys and values as integers, in pairs, so that attention takes two products a lane at once.
#pragma once

#include "quantised.h"

namespace bedplate::BEDPLATE_LEVEL {

template <class T>
concept IsCachedInteger = std::is_same_v<T, std::int16_t> || std::is_same_v<T, std::int8_t>;

// They meet queries and softmax weights that are rounded to int16.
template <IsCachedInteger T>
struct CachedPairs {
  using Unit = std::conditional_t<sizeof(T) == 2, std::uint32_t, std::uint16_t>;
  using Input = std::uint32_t;
  using Sum = Words;
  static constexpr int kDepth = 2, kUnits = 1, kParts = 1;
  // A product leaves its integers as they are, so that another can carry on from them exactly.
  static constexpr bool kKeepsSums = true;
  static constexpr float kLargest = sizeof(T) == 2 ? 16383 : 127;

  static ALWAYS_INLINE Words load(const Unit* units, int) {
    if constexpr (sizeof(T) == 2) return read<Words>(units);
    else return load_byte_pairs(units);
  }
  static ALWAYS_INLINE Sum multiply_add(Words input, Words cached, Sum sum) { return dot_pairs(input, cached, sum); }

  // Rounds whole vectors of inputs, given their magnitudes' peak and sum, and returns their unit.
  // No dot product can then leave an int32.
  static ALWAYS_INLINE float stage(const float* x, Size size, float peak, float sum, Size most_inputs, Input* inputs) {
    const float most_sum = 0x1p31f * 0.999f / kLargest - most_inputs / 2;
    const float unit = std::max(sum * (1 / most_sum), std::max(peak * (1.f / 32767), 1e-37f));  // NaN if `sum` is
    const Floats gain = splat(1 / unit);
    for (Size i = 0; i < size; i += kLanes) {
      const Floats rounded = BEDPLATE_LEVEL::multiply_add(read<Floats>(x + i), gain, splat(kRounder));
      write(inputs + i / 2, low_halves(Words(rounded)));
    }
    return unit;
  }

  // At 8 bits, a head's whole blocks are rotated, so that a large channel does not coarsen the rest.
  // The rotation is its own inverse, and keeps dot products.
  static ALWAYS_INLINE void rotate(float* x, Size size) {
    for (Size start = 0; sizeof(T) == 1 && start + kQuantBlock <= size; start += kQuantBlock) {
      Block block = load_block(x + start, kQuantBlock);
      hadamard(block);
      UNROLLED for (int v = 0; v < kBlockVectors; ++v) store(x + start + v * kLanes, block[v] * 0.125f);
    }
  }

  // Rounds a key or a value, which it may change, and returns its scale. Integers cannot carry a NaN,
  // so that does. At 16 bits it is a power of two, since a bfloat16 has too few digits to hit the peak.
  static BFloat16 encode(float* x, Size size, Size padded_size, T* out) {
    rotate(x, size);
    Floats peaks = splat(1e-20f);
    for (Size i = 0; i < padded_size; i += kLanes) peaks = larger(peaks, abs(read<Floats>(x + i)));
    const float peak = largest_of(peaks);
    const float power = std::bit_cast<float>(std::bit_cast<std::uint32_t>(peak) & 0x7f800000);
    const BFloat16 scale{to_bfloat16(splat(sizeof(T) == 2 ? power * 0x1p-13f : peak / kLargest))[0]};
    const float gain = 1 / to_float(scale);
    for (Size i = 0; i < padded_size; i += kLanes) {
      const Floats scaled = min(max(read<Floats>(x + i) * gain, splat(-kLargest)), splat(kLargest));
      if constexpr (sizeof(T) == 2) write(out + i, low_halves(Words(scaled + kRounder)));
      else write(out + i, low_bytes(Words(scaled + kRounder)));
    }
    return scale;
  }
};

// `spare` has room for a padded head of floats, and then one of integers.
template <IsCachedInteger T>
void store_integers(const KvLayer& cache, Size block, Size head, Size slot, const float* key, const float* value,
                    float* spare) {
  const Size width = cache.padded_size(), lane = slot % kStrip;
  T* const rounded = reinterpret_cast<T*>(spare + width);
  const auto encode = [&](const float* x) {
    for (Size i = 0; i < width; i += kLanes) store(spare + i, load(x + i, std::clamp<Size>(cache.head_size - i, 0, kLanes)));
    return CachedPairs<T>::encode(spare, cache.head_size, width, rounded);
  };
  BFloat16* const scales = cache.scales<BFloat16>(block, head) + slot;
  scales[0] = encode(key);
  T* const column = cache.keys<T>(block, head) + (slot - lane) * width + 2 * lane;
  for (Size i = 0; i < width; i += kStrip) UNROLLED for (int j = 0; j < kStrip; j += 2) {
    std::memcpy(column + (i + j) * kStrip, rounded + i + j, 2 * sizeof(T));
  }
  scales[cache.block_size] = encode(value);
  // One at a time, since another thread may be storing the other token of the pair.
  T* const row = cache.values<T>(block, head) + slot / 2 * 2 * width + slot % 2;
  for (Size i = 0; i < width; i += kStrip) UNROLLED for (int j = 0; j < kStrip; ++j) row[2 * (i + j)] = rounded[i + j];
}

}  // namespace bedplate::BEDPLATE_LEVEL
