// Putting keys and values into each kind of cache, and getting them out as floats in strips.
#pragma once

#include <type_traits>

#include "../team.h"
#include "integer_cache.h"
#include "streams.h"

namespace bedplate::BEDPLATE_LEVEL {

template <class T>
void write_token(const KvLayer& cache, Size block, Size head, Size slot, const T* key, const T* value) {
  const Size lane = slot % kStrip;
  T* const column = cache.keys<T>(block, head) + (slot - lane) * cache.head_size + lane;
  for (Size i = 0; i < cache.head_size; ++i) column[i * kStrip] = key[i];
  std::copy_n(value, cache.head_size, cache.values<T>(block, head) + slot * cache.padded_size());
}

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

// `spare` has room for a key and a value.
template <class T>
void store_floats(const StoreKv& call, Size block, Size head, Size slot, const float* key, const float* value, T* spare) {
  const KvLayer& cache = call.cache;
  const Size size = cache.head_size;
  BFloat16 *key_scale = nullptr, *value_scale = nullptr;
  if (cache.has_scales()) {
    key_scale = cache.scales<BFloat16>(block, head) + slot;
    value_scale = key_scale + cache.block_size;
  }
  if (cache.kind == KvKind::latent) {
    T* const stored = cache.keys<T>(block, head) + slot * size;
    round_head(value, call.values.width, stored, value_scale);
    round_head(key, call.keys.width, stored + call.values.width, key_scale);
    return;
  }
  round_head(key, size, spare, key_scale);
  round_head(value, size, spare + size, value_scale);
  write_token(cache, block, head, slot, spare, spare + size);
  if (std::is_same_v<T, Float16> && (to_float(*key_scale) != 1 || to_float(*value_scale) != 1)) {
    cache.uses_scales->store(true, std::memory_order_relaxed);
  }
}

inline void reserve(const StoreKv& call, Scratch& scratch) { scratch.take<float>(2 * call.cache.padded_size()); }

inline void run(const StoreKv& call, Thread& thread) {
  const KvLayer cache = call.cache;
  const Size size = cache.head_size;
  float* const spare = Scratch(thread.scratch).take<float>(2 * cache.padded_size());
  const auto store_as = [&]<class T>(T) {
    // A few heads at a time, or the threads would spend longer on claiming than on storing.
    const Size parts = std::min<Size>(cache.heads, thread.count);
    thread.claim_each(Size(call.pieces.size()) * parts, [&](Size item) {
      const Piece piece = call.pieces[item / parts];
      const Range heads = Range{0, cache.heads}.part(item % parts, parts);
      for (Size head = heads.begin; head < heads.end; ++head) {
        for (Size token = 0; token < piece.tokens; ++token) {
          const Size position = piece.first_position + token, row = piece.first_row + token;
          const Size block = piece.blocks[position / cache.block_size], slot = position % cache.block_size;
          const float *key = call.keys[row] + head * size, *value = call.values[row] + head * size;
          if (head + 1 < heads.end) prefetch_floats(key + size, size), prefetch_floats(value + size, size);
          if constexpr (IsCachedInteger<T>) store_integers<T>(cache, block, head, slot, key, value, spare);
          else store_floats(call, block, head, slot, key, value, reinterpret_cast<T*>(spare));
        }
      }
      return heads.size() * piece.tokens;
    });
  };
  if (cache.kind == KvKind::scaled) store_as(Float8{});
  else if (cache.kind == KvKind::int16) store_as(std::int16_t{});
  else if (cache.kind == KvKind::int8) store_as(std::int8_t{});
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
