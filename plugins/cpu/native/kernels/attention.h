// Paged attention.
//
// Keys are taken in chunks at fixed positions, always from the cache. Each chunk has its own
// softmax, and the chunks are merged in order. So a token's result does not depend on how the
// prompt was cut, on the block size, or on which other tokens share its tile.
#pragma once

#include <limits>

#include "../team.h"
#include "product.h"

namespace bedplate::BEDPLATE_LEVEL {

inline void reserve(const StoreKv& call, Scratch& scratch) {
  scratch.take<float>(call.cache.head_size);
}

inline void run(const StoreKv& call, Thread& thread) {
  const KvLayer cache = call.cache;
  const Range items = thread.share(Size(call.pieces.size()) * cache.heads);
  with_element(cache.element, [&]<class T>(T) {
    T* const key = Scratch(thread.scratch).take<T>(cache.head_size);
    for (Size item = items.begin; item < items.end; ++item) {
      const Piece piece = call.pieces[item / cache.heads];
      const Size head = item % cache.heads, feature = head * cache.head_size;
      for (Size token = 0; token < piece.tokens; ++token) {
        const Size position = piece.first_position + token, row = piece.first_row + token;
        const Size block = piece.blocks[position / cache.block_size];
        const Size slot = position % cache.block_size, lane = slot % kStrip;
        convert(call.keys[row] + feature, key, cache.head_size);
        T* const column = cache.keys<T>(block, head) + (slot - lane) * cache.head_size + lane;
        for (Size i = 0; i < cache.head_size; ++i) column[i * kStrip] = key[i];
        T* const value = cache.values<T>(block, head) + slot * cache.padded_size();
        convert(call.values[row] + feature, value, cache.head_size);
      }
    }
  });
}

constexpr Size kChunk = 256;

// The chunks that some token of the piece can see.
inline Range chunks_of(const Piece& piece, Size window) {
  const Size first = std::max<Size>(0, piece.first_position + 1 - window);
  return {first / kChunk, divide_up(piece.first_position + piece.tokens, kChunk)};
}

// Attends for one piece and one KV head. Its rows are each token's query heads.
template <class T>
class HeadAttention {
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  // The denominator of a softmax, as `total` times 2 to the `peak`.
  struct Mass {
    float peak, total;
  };

 public:
  HeadAttention(const Attend& call, Scratch& scratch)
      : call_(call),
        cache_(call.cache),
        group_(call.query.width / (cache_.heads * cache_.head_size)),
        width_(cache_.padded_size()) {
    const Size rows = Piece::kMostTokens * group_;
    queries_ = scratch.take<float>(rows * width_);
    outputs_ = scratch.take<float>(rows * width_);
    masses_ = scratch.take<Mass>(rows);
    visible_ = scratch.take<Range>(rows);
    scores_ = scratch.take<float>(kTileRows * kChunk);
    mixed_ = scratch.take<float>(kTileRows * width_);
    strips_ = scratch.take<const T*>(std::max(kChunk, width_) / kStrip);
  }

  void run(const Piece& piece, Size head) {
    begin(piece, head);
    const Range chunks = chunks_of(piece, call_.window);
    for (Size chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      for (Size row = 0; row < rows(); row += kTileRows) {
        const Range tile{row, std::min(rows(), row + kTileRows)};
        Mass masses[kTileRows];
        attend(tile, chunk * kChunk, masses, mixed_);
        for (Size r = 0; r < tile.size(); ++r) merge(row + r, masses[r], mixed_ + r * width_);
      }
    }
    finish();
  }

  // The same in two stages, so that threads can share a head. Each chunk leaves this many floats.
  Size partial_size(const Piece& piece) const {
    return round_up(piece.tokens * group_ * (width_ + 2), kStrip);
  }

  void run_chunk(const Piece& piece, Size head, Size chunk, float* partial) {
    begin(piece, head);
    for (Size row = 0; row < rows(); row += kTileRows) {
      const Range tile{row, std::min(rows(), row + kTileRows)};
      attend(tile, chunk * kChunk, masses_in(partial) + row, partial + row * width_);
    }
  }

  void merge_chunks(const Piece& piece, Size head, float* partial) {
    begin(piece, head);
    for (Size left = chunks_of(piece, call_.window).size(); left; --left) {
      for (Size row = 0; row < rows(); ++row) merge(row, masses_in(partial)[row], partial + row * width_);
      partial += partial_size(piece);
    }
    finish();
  }

 private:
  Size rows() const { return piece_.tokens * group_; }
  Mass* masses_in(float* partial) const { return reinterpret_cast<Mass*>(partial + rows() * width_); }
  Size end_position() const { return piece_.first_position + piece_.tokens; }

  float* head_of(const Rows& rows, Size row) const {
    const Size query_head = head_ * group_ + row % group_;
    return rows[piece_.first_row + row / group_] + query_head * cache_.head_size;
  }

  void scale_row(const float* x, float factor, float* out) const {
    for_vectors(cache_.head_size, [&](Size i, Size n) { store(out + i, load(x + i, n) * factor, n); });
  }

  void begin(const Piece& piece, Size head) {
    piece_ = piece, head_ = head;
    for (Size row = 0; row < rows(); ++row) {
      scale_row(head_of(call_.query, row), call_.scale * kLog2E, queries_ + row * width_);
      std::fill_n(outputs_ + row * width_, width_, 0.f);
      masses_[row] = {-kInfinity, 0};
      const Size end = piece_.first_position + row / group_ + 1;
      visible_[row] = {std::max<Size>(0, end - call_.window), end};
    }
  }

  void finish() {
    for (Size row = 0; row < rows(); ++row) {
      scale_row(outputs_ + row * width_, 1 / masses_[row].total, head_of(call_.out, row));
    }
  }

  static Range within(Range positions, Size chunk) {
    return {std::max(positions.begin, chunk), std::min(positions.end, chunk + kChunk)};
  }

  void attend(Range rows, Size chunk, Mass* masses, float* mixed) {
    const Range keys = within({visible_[rows.begin].begin, visible_[rows.end - 1].end}, chunk);
    std::fill_n(masses, rows.size(), Mass{-kInfinity, 0});
    if (keys.size() <= 0) return;
    const Range scored{keys.begin / kStrip * kStrip, round_up(keys.end, kStrip)};
    score(rows, scored);
    for (Size r = 0; r < rows.size(); ++r) {
      const Range seen = within(visible_[rows.begin + r], chunk);
      masses[r] = weigh(scores_ + r * kChunk, scored.size(),
                        {seen.begin - scored.begin, seen.end - scored.begin});
    }
    mix(rows.size(), keys, scores_ + (keys.begin - scored.begin), mixed);
  }

  void score(Range rows, Range keys) {
    Size block = keys.begin / cache_.block_size, slot = keys.begin % cache_.block_size;
    for (Size strip = 0; strip < keys.size() / kStrip; ++strip, slot += kStrip) {
      if (slot == cache_.block_size) ++block, slot = 0;
      strips_[strip] = cache_.keys<T>(piece_.blocks[block], head_) + slot * cache_.head_size;
    }
    const Product<Plain<T>> product{
        .inputs = queries_ + rows.begin * width_,
        .input_stride = width_,
        .strips = strips_,
        .step_stride = kStrip,
        .steps = cache_.head_size,
        .prefetch_bytes = cache_.block_size * cache_.head_size * Size{sizeof(T)},  // their values
        .prefetch_stride_bytes = kStrip * sizeof(T),
        .sums = scores_,
        .sums_stride = kChunk,
        .continues = false,
    };
    multiply(product, rows.size(), keys.size() / kStrip);
  }

  // Turns scores into weights: zero outside `seen`, where they may be anything.
  static Mass weigh(float* scores, Size size, Range seen) {
    if (seen.size() <= 0) {
      std::fill_n(scores, size, 0.f);
      return {-kInfinity, 0};
    }
    std::fill(scores, scores + seen.begin, -kInfinity);
    std::fill(scores + seen.end, scores + size, -kInfinity);
    Floats peaks = splat(-kInfinity), totals{};
    for (Size i = 0; i < size; i += kLanes) peaks = max(peaks, load(scores + i));
    const float peak = max_of(peaks);
    for (Size i = 0; i < size; i += kLanes) {
      const Floats weights = exp2(load(scores + i) - peak);
      totals += weights;
      store(scores + i, weights);
    }
    return {peak, sum_of(totals)};
  }

  // Reads no value beyond `keys`: a slot that was never written may hold NaN.
  void mix(Size rows, Range keys, const float* weights, float* mixed) {
    for (Size start = keys.begin; start < keys.end;) {
      const Size slot = start % cache_.block_size;
      const Size count = std::min(cache_.block_size - slot, keys.end - start);
      const Size block = piece_.blocks[start / cache_.block_size];
      const T* const values = cache_.values<T>(block, head_) + slot * width_;
      for (Size strip = 0; strip < width_ / kStrip; ++strip) strips_[strip] = values + strip * kStrip;
      const Size later = std::min(start + kChunk, end_position() - 1) / cache_.block_size;
      const T* const later_keys = cache_.keys<T>(piece_.blocks[later], head_) + slot * width_;
      const Product<Plain<T>> product{
          .inputs = weights + (start - keys.begin),
          .input_stride = kChunk,
          .strips = strips_,
          .step_stride = width_,
          .steps = count,
          .prefetch_bytes = (later_keys - values) * Size{sizeof(T)},
          .prefetch_stride_bytes = width_ * Size{sizeof(T)},
          .sums = mixed,
          .sums_stride = width_,
          .continues = start > keys.begin,
      };
      multiply(product, rows, width_ / kStrip);
      start += count;
    }
  }

  void merge(Size row, Mass added, const float* mixed) {
    if (added.total == 0) return;
    Mass& mass = masses_[row];
    const float peak = std::max(mass.peak, added.peak);
    const Floats kept = exp2(splat(mass.peak - peak)), taken = exp2(splat(added.peak - peak));
    mass = {peak, mass.total * kept[0] + added.total * taken[0]};
    float* const output = outputs_ + row * width_;
    for (Size i = 0; i < width_; i += kLanes) {
      store(output + i, multiply_add(load(mixed + i), taken, load(output + i) * kept));
    }
  }

  const Attend& call_;
  const KvLayer cache_;
  const Size group_, width_;
  Piece piece_{};
  Size head_ = 0;
  float *queries_, *outputs_, *scores_, *mixed_;
  Mass* masses_;
  Range* visible_;
  const T** strips_;
};

inline void reserve(const Attend& call, Scratch& scratch) { HeadAttention<float>(call, scratch); }

// With few tokens there are too few heads to keep the threads equally busy, so they share chunks.
// Returns whether that was worth doing.
template <class T>
bool share_chunks(const Attend& call, HeadAttention<T>& attention, Thread& thread) {
  constexpr Size kMostTokens = 16;
  if (thread.count == 1 || call.query.count > kMostTokens) return false;
  const Size heads = call.cache.heads, all_heads = Size(call.pieces.size()) * heads;
  Size items = 0, floats = 0;
  for (const Piece& piece : call.pieces) {
    const Size count = heads * chunks_of(piece, call.window).size();
    items += count, floats += count * attention.partial_size(piece);
  }
  if (items == all_heads || floats * Size{sizeof(float)} > Team::kSharedBytes) return false;

  const auto for_each_head = [&](auto visit) {
    float* partial = reinterpret_cast<float*>(thread.shared());
    for (Size index = 0; index < all_heads; ++index) {
      const Piece& piece = call.pieces[index / heads];
      visit(index, piece, partial);
      partial += chunks_of(piece, call.window).size() * attention.partial_size(piece);
    }
  };
  Size item = 0;
  for_each_head([&, own = thread.share(items)](Size index, const Piece& piece, float* partial) {
    const Range chunks = chunks_of(piece, call.window);
    for (Size chunk = chunks.begin; chunk < chunks.end; ++chunk, partial += attention.partial_size(piece)) {
      if (own.contains(item++)) attention.run_chunk(piece, index % heads, chunk, partial);
    }
  });
  thread.wait_for_all();
  for_each_head([&, own = thread.share(all_heads)](Size index, const Piece& piece, float* partial) {
    if (own.contains(index)) attention.merge_chunks(piece, index % heads, partial);
  });
  return true;
}

inline void run(const Attend& call, Thread& thread) {
  with_element(call.cache.element, [&]<class T>(T) {
    Scratch scratch(thread.scratch);
    HeadAttention<T> attention(call, scratch);
    if (share_chunks(call, attention, thread)) return;
    const Size heads = call.cache.heads;
    thread.claim_each(Size(call.pieces.size()) * heads, [&](Size item) {
      attention.run(call.pieces[item / heads], item % heads);
    });
  });
}

}  // namespace bedplate::BEDPLATE_LEVEL
