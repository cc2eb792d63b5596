// Putting keys and values into each kind of cache, and getting them out as floats in strips.
#pragma once

#include <type_traits>

#include "../team.h"
#include "quantised.h"

namespace bedplate::BEDPLATE_LEVEL {

template <class T>
void write_token(const KvLayer& cache, Size block, Size head, Size slot, const T* key, const T* value) {
  const Size lane = slot % kStrip;
  T* const column = cache.keys<T>(block, head) + (slot - lane) * cache.head_size + lane;
  for (Size i = 0; i < cache.head_size; ++i) column[i * kStrip] = key[i];
  std::copy_n(value, cache.head_size, cache.values<T>(block, head) + slot * cache.padded_size());
}

inline float to_float(BFloat16 x) { return std::bit_cast<float>(std::uint32_t{x.bits} << 16); }

// 8 bits cannot carry a NaN, so the scale does.
inline float scale_for(Float8, float peak) {
  return peak / 448;  // what the scale's own rounding adds to a peak is rounded away again
}

// It is 1 wherever float16 serves as it is. Otherwise a power of two takes the peak to 2^14 or more.
inline float scale_for(Float16, float peak) {
  if (peak >= 0x1p-10f && peak <= 65504) return 1;
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(peak) & 0x7f800000) * 0x1p-14f;
}

// Rounds one key or value to the cache's type. If that type has scales, it also sets `scale`.
template <class T>
void round_head(const float* x, Size size, T* out, BFloat16* scale) {
  if constexpr (std::is_same_v<T, Float8> || std::is_same_v<T, Float16>) {
    Floats peaks = splat(1e-20f);
    for_vectors(size, [&](Size i, Size n) { peaks = larger(peaks, abs(load(x + i, n))); });
    scale->bits = to_bfloat16(splat(scale_for(T{}, largest_of(peaks))))[0];
    const float gain = 1 / to_float(*scale);
    for_vectors(size, [&](Size i, Size n) { store(out + i, load(x + i, n) * gain, n); });
  } else {
    convert(x, out, size);
  }
}

inline void reserve(const StoreKv& call, Scratch& scratch) { scratch.take<float>(2 * call.cache.head_size); }

inline void run(const StoreKv& call, Thread& thread) {
  const KvLayer cache = call.cache;
  const Size size = cache.head_size;
  const auto store_as = [&]<class T>(T) {
    T* const both = Scratch(thread.scratch).take<T>(2 * size);
    const Range items = thread.share(Size(call.pieces.size()) * cache.heads);
    for (Size item = items.begin; item < items.end; ++item) {
      const Piece piece = call.pieces[item / cache.heads];
      const Size head = item % cache.heads;
      for (Size token = 0; token < piece.tokens; ++token) {
        const Size position = piece.first_position + token, row = piece.first_row + token;
        const Size block = piece.blocks[position / cache.block_size], slot = position % cache.block_size;
        const float *key = call.keys[row] + head * size, *value = call.values[row] + head * size;
        BFloat16 *key_scale = nullptr, *value_scale = nullptr;
        if (cache.has_scales()) {
          key_scale = cache.scales<BFloat16>(block, head) + slot;
          value_scale = key_scale + cache.block_size;
        }
        if (cache.kind == KvKind::latent) {
          T* const stored = cache.keys<T>(block, head) + slot * size;
          round_head(value, call.values.width, stored, value_scale);
          round_head(key, call.keys.width, stored + call.values.width, key_scale);
        } else {
          round_head(key, size, both, key_scale);
          round_head(value, size, both + size, value_scale);
          write_token(cache, block, head, slot, both, both + size);
          if (std::is_same_v<T, Float16> && (to_float(*key_scale) != 1 || to_float(*value_scale) != 1)) {
            cache.uses_scales->store(true, std::memory_order_relaxed);
          }
        }
      }
    }
  };
  if (cache.kind == KvKind::scaled) store_as(Float8{});
  else with_element(cache.element, store_as);
}

// Fills one strip of `staged`, from the position `first` on.
inline void stage_scaled(const KvLayer& cache, const Piece& piece, Size head, Size first, const KvLayer& staged) {
  const Size block = piece.blocks[first / cache.block_size], slot = first % cache.block_size;
  const Size size = cache.head_size, width = cache.padded_size(), place = first % staged.block_size;
  const BFloat16* const scales = cache.scales<BFloat16>(block, head) + slot;
  const Float8* const keys = cache.keys<Float8>(block, head) + slot * size;
  float* const out = staged.keys<float>(0, 0) + place * size;
  for (Size lane = 0; lane < kStrip; lane += kLanes) {
    const Floats scale = load(scales + lane);
    for (Size i = lane; i < size * kStrip; i += kStrip) store(out + i, load(keys + i) * scale);
  }
  float value_scales[kStrip];
  convert(scales + cache.block_size, value_scales, kStrip);
  for (Size i = 0; i < kStrip; ++i) {
    scale_each(cache.values<Float8>(block, head) + (slot + i) * width, value_scales[i],
               staged.values<float>(0, 0) + (place + i) * width, width);
  }
}

// `staged` is one block of one head, and the positions lie within one multiple of its size.
inline void stage_positions(const Attend& call, const Piece& piece, Size head, Range positions,
                            Size value_size, const KvLayer& staged) {
  const KvLayer& cache = call.cache;
  const Size size = cache.head_size, width = cache.padded_size();
  if (cache.kind == KvKind::scaled) {
    for (Size first = positions.begin / kStrip * kStrip; first < positions.end; first += kStrip) {
      stage_scaled(cache, piece, head, first, staged);
    }
    return;
  }
  for (Size position = positions.begin; position < positions.end; ++position) {
    const Size place = position % staged.block_size, lane = place % kStrip;
    float* const value = staged.values<float>(0, 0) + place * width;
    const float* key = value;
    if (cache.kind == KvKind::latent) {
      const Size block = piece.blocks[position / cache.block_size], slot = position % cache.block_size;
      const auto scale = [&](Size part) {
        const Size at = part * cache.block_size + slot;
        return cache.has_scales() ? to_float(cache.scales<BFloat16>(block, head)[at]) : 1;
      };
      with_element(cache.element, [&]<class T>(T) {
        const T* const token = cache.keys<T>(block, head) + slot * size;
        scale_each(token, scale(1), value, value_size);
        scale_each(token + value_size, scale(0), value + value_size, size - value_size);
      });
    } else {
      const Size row = piece.first_row - piece.first_position + position;
      key = call.keys[row] + head * size;
      convert(call.values[row] + head * size, value, size);
    }
    float* const column = staged.keys<float>(0, 0) + (place - lane) * size + lane;
    for (Size i = 0; i < size; ++i) column[i * kStrip] = key[i];
  }
}

}  // namespace bedplate::BEDPLATE_LEVEL
