// Putting keys and values into each kind of cache, and getting them out as floats in strips.
#pragma once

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

// Returns the scale. 8 bits cannot carry a NaN, so that does.
inline BFloat16 round_to_float8(const float* x, Size size, Float8* out) {
  constexpr float kLargest = 448;  // what the scale's own rounding adds to a peak is rounded away again
  Floats peaks = splat(1e-20f);
  for_vectors(size, [&](Size i, Size n) { peaks = larger(peaks, abs(load(x + i, n))); });
  BFloat16 scale;
  store(&scale, splat(largest_of(peaks) / kLargest), 1);
  const float gain = 1 / load(&scale, 1)[0];
  for_vectors(size, [&](Size i, Size n) { store(out + i, load(x + i, n) * gain, n); });
  return scale;
}

inline void reserve(const StoreKv& call, Scratch& scratch) { scratch.take<float>(2 * call.cache.head_size); }

inline void run(const StoreKv& call, Thread& thread) {
  const KvLayer cache = call.cache;
  const Size size = cache.head_size;
  const auto for_each_token = [&](auto visit) {
    const Range items = thread.share(Size(call.pieces.size()) * cache.heads);
    for (Size item = items.begin; item < items.end; ++item) {
      const Piece piece = call.pieces[item / cache.heads];
      const Size head = item % cache.heads;
      for (Size token = 0; token < piece.tokens; ++token) {
        const Size position = piece.first_position + token, row = piece.first_row + token;
        visit(call.keys[row] + head * size, call.values[row] + head * size,
              piece.blocks[position / cache.block_size], head, position % cache.block_size);
      }
    }
  };
  if (cache.kind == KvKind::scaled) {
    Float8* const both = Scratch(thread.scratch).take<Float8>(2 * size);
    return for_each_token([&](const float* key, const float* value, Size block, Size head, Size slot) {
      BFloat16* const scales = cache.scales<BFloat16>(block, head) + slot;
      scales[0] = round_to_float8(key, size, both);
      scales[cache.block_size] = round_to_float8(value, size, both + size);
      write_token(cache, block, head, slot, both, both + size);
    });
  }
  with_element(cache.element, [&]<class T>(T) {
    T* const both = Scratch(thread.scratch).take<T>(2 * size);
    for_each_token([&](const float* key, const float* value, Size block, Size head, Size slot) {
      if (cache.kind == KvKind::latent) {
        T* const token = cache.keys<T>(block, head) + slot * size;
        convert(value, token, call.values.width);
        convert(key, token + call.values.width, call.keys.width);
      } else {
        convert(key, both, size);
        convert(value, both + size, size);
        write_token(cache, block, head, slot, both, both + size);
      }
    });
  });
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
                            const KvLayer& staged) {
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
      with_element(cache.element, [&]<class T>(T) {
        const T* const block = cache.keys<T>(piece.blocks[position / cache.block_size], head);
        convert(block + position % cache.block_size * size, value, size);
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
