// Attention.
//
// Keys are taken in chunks at fixed positions, always from the cache. Each chunk has its own
// softmax, and the chunks are merged in order. So a token's result does not depend on how the
// prompt was cut, on the block size, or on which other tokens share its tile.
#pragma once

#include <limits>

#include "../team.h"
#include "kv_cache.h"
#include "product.h"

namespace bedplate::BEDPLATE_LEVEL {

constexpr Size kChunk = 256;

inline Range visible_to(const Attend& call, const Piece& piece, Size token) {
  const Size end = piece.first_position + token + 1;
  const Size ahead = call.cache.kind == KvKind::none ? std::min(call.window - 1, piece.sequence_len - end) : 0;
  return {std::max<Size>(0, end - call.window), piece.last_visible ? piece.last_visible[token] + 1 : end + ahead};
}

// The chunks that some token of the piece can see.
inline Range chunks_of(const Attend& call, const Piece& piece) {
  const Range first = visible_to(call, piece, 0), last = visible_to(call, piece, piece.tokens - 1);
  return {first.begin / kChunk, divide_up(last.end, kChunk)};
}

template <class T>
struct CodecOfCache {
  using Type = Plain<T>;
};
template <IsCachedInteger T>
struct CodecOfCache<T> {
  using Type = CachedPairs<T>;
};

// Attends for one piece and one KV head. Its rows are each token's query heads.
// Unless the cache has strips or integers, `T` is float, and each chunk is first put in strips of those.
template <class T>
class HeadAttention {
  static constexpr bool kHasIntegers = IsCachedInteger<T>;
  using Codec = typename CodecOfCache<T>::Type;
  using Unit = typename Codec::Unit;
  using Input = typename Codec::Input;
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  // The denominator of a softmax, as `total` times 2 to the `peak`.
  struct Mass {
    float peak, total;
  };

 public:
  HeadAttention(const Attend& call, Scratch& scratch)
      : call_(call),
        cache_(call.cache),
        group_((call.query.width + call.rope_query.width) / (cache_.heads * cache_.head_size)),
        width_(cache_.padded_size()),
        value_size_(call.out.width / (cache_.heads * group_)),
        is_staged_(cache_.kind != KvKind::strips && !cache_.has_integers()) {
    if (is_staged_) {
      cache_ = {KvKind::strips, Element::float32, 1, kChunk, 1, cache_.head_size};
      cache_.data = scratch.take<std::byte>(cache_.size_bytes());
    }
    const Size rows = Piece::kMostTokens * group_;
    queries_ = scratch.take<float>(rows * width_);
    outputs_ = scratch.take<float>(rows * width_);
    masses_ = scratch.take<Mass>(rows);
    visible_ = scratch.take<Range>(rows);
    scores_ = scratch.take<float>(kTileRows * kChunk);
    mixed_ = scratch.take<float>(kTileRows * width_);
    strips_ = scratch.take<const Unit*>(std::max(kChunk, width_) / kStrip);
    if (call.cache.has_integers()) {
      query_units_ = scratch.take<float>(rows);
      scales_ = scratch.take<float>(2 * kChunk);
    }
  }

  // Returns the cost.
  Size run(const Piece& piece, Size head) {
    begin(piece, head);
    const Range chunks = chunks_of(call_, piece);
    for (Size chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      stage(chunk);
      for (Size row = 0; row < rows(); row += kTileRows) {
        const Range tile{row, std::min(rows(), row + kTileRows)};
        Mass masses[kTileRows];
        attend(tile, chunk * kChunk, masses, mixed_);
        for (Size r = 0; r < tile.size(); ++r) merge(row + r, masses[r], mixed_ + r * width_);
      }
    }
    finish();
    return rows() * visible_[rows() - 1].size();
  }

  // The same in two stages, so that threads can share a head. Each chunk leaves this many floats.
  Size partial_size(const Piece& piece) const {
    return round_up(piece.tokens * group_ * (width_ + 2), kStrip);
  }

  void run_chunk(const Piece& piece, Size head, Size chunk, float* partial) {
    begin(piece, head);
    stage(chunk);
    for (Size row = 0; row < rows(); row += kTileRows) {
      const Range tile{row, std::min(rows(), row + kTileRows)};
      attend(tile, chunk * kChunk, masses_in(partial) + row, partial + row * width_);
    }
  }

  void merge_chunks(const Piece& piece, Size head, float* partial) {
    begin(piece, head);
    for (Size left = chunks_of(call_, piece).size(); left; --left) {
      for (Size row = 0; row < rows(); ++row) merge(row, masses_in(partial)[row], partial + row * width_);
      partial += partial_size(piece);
    }
    finish();
  }

 private:
  Size rows() const { return piece_.tokens * group_; }
  Mass* masses_in(float* partial) const { return reinterpret_cast<Mass*>(partial + rows() * width_); }
  Size end_position() const { return piece_.first_position + piece_.tokens; }

  float* head_of(const Rows& rows, Size row, Size size) const {
    return rows[piece_.first_row + row / group_] + (head_ * group_ + row % group_) * size;
  }

  // Takes a block's number in the sequence.
  const T* keys_of(Size block) const {
    return is_staged_ ? cache_.keys<T>(0, 0) : cache_.keys<T>(piece_.blocks[block], head_);
  }

  // The block of keys that this thread is likely to want a chunk after this position.
  const T* keys_after(Size position) const {
    const Size end = end_position(), chunk = position / kChunk;
    if (is_staged_ || (chunk + 1) * kChunk < end || head_ + 1 == cache_.heads) {
      return keys_of(std::min(position + kChunk, end - 1) / cache_.block_size);
    }
    const Size first = std::min(visible_[0].begin + position % kChunk, end - 1);
    return cache_.keys<T>(piece_.blocks[first / cache_.block_size], head_ + 1);
  }

  void stage(Size chunk) {
    const Range seen = within({visible_[0].begin, visible_[rows() - 1].end}, chunk * kChunk);
    if (is_staged_) stage_positions(call_, piece_, head_, seen, value_size_, cache_);
    if constexpr (kHasIntegers) gather_scales(seen);
  }

  // Puts the scales of a chunk's keys, and then of its values, in `scales_`. An unseen slot gets 0,
  // since it may hold anything.
  void gather_scales(Range seen) {
    Size block = seen.begin / cache_.block_size, slot = seen.begin % cache_.block_size / kStrip * kStrip;
    for (Size start = seen.begin / kStrip * kStrip; start < seen.end; start += kLanes, slot += kLanes) {
      if (slot == cache_.block_size) ++block, slot = 0;
      const BFloat16* const scales = cache_.scales<BFloat16>(piece_.blocks[block], head_) + slot;
      const Ints is_seen = lane_numbers() >= int(seen.begin - start) && lane_numbers() < int(seen.end - start);
      store(scales_ + start % kChunk, is_seen ? load(scales) : Floats{});
      store(scales_ + kChunk + start % kChunk, is_seen ? load(scales + cache_.block_size) : Floats{});
    }
    // A tile's keys are padded to whole strips.
    for (Size start = round_up(seen.end, kLanes); start % kStrip; start += kLanes) {
      store(scales_ + start % kChunk, Floats{}), store(scales_ + kChunk + start % kChunk, Floats{});
    }
    for (Size start = seen.begin; start < seen.end; start += cache_.block_size) {
      const T* const later = keys_after(start) + 2 * cache_.block_size * width_;
      prefetch_floats(reinterpret_cast<const float*>(later), cache_.block_size);
    }
  }

  // Multiplies scores by their keys' scales or, `offset` further on, weights by their values'.
  void apply_scales(Size rows, Range keys, Size offset, float* scores) const {
    Size block = keys.begin / cache_.block_size, slot = keys.begin % cache_.block_size;
    for (Size start = keys.begin; start < keys.end; ++block, slot = 0) {
      const Size count = std::min(cache_.block_size - slot, keys.end - start);
      const BFloat16* const scales = cache_.scales<BFloat16>(piece_.blocks[block], head_) + offset + slot;
      for (Size r = 0; r < rows; ++r) {
        float* const x = scores + r * kChunk + start - keys.begin;
        for_vectors(count, [&](Size i, Size n) { store(x + i, load(x + i, n) * load(scales + i, n), n); });
      }
      start += count;
    }
  }

  void begin(const Piece& piece, Size head) {
    piece_ = piece, head_ = head;
    for (Size row = 0; row < rows(); ++row) {
      float* const query = queries_ + row * width_;
      const float scale = call_.scale * kLog2E;
      const float* const given = head_of(call_.query, row, value_size_);
      // Tokens lie too far apart for the processor to foresee the next head's, or this one's output.
      prefetch_floats(given + group_ * value_size_, value_size_);
      prefetch_floats(head_of(call_.out, row, value_size_), value_size_);
      scale_each(given, scale, query, value_size_);
      if (const Size size = cache_.head_size - value_size_) {
        scale_each(head_of(call_.rope_query, row, size), scale, query + value_size_, size);
      }
      if constexpr (kHasIntegers) query_units_[row] = round_query(query);
      std::fill_n(outputs_ + row * width_, width_, 0.f);
      masses_[row] = call_.sinks ? Mass{call_.sinks[head * group_ + row % group_] * kLog2E, 1} : Mass{-kInfinity, 0};
      visible_[row] = visible_to(call_, piece_, row / group_);
    }
  }

  // Leaves its integers in its place, and returns their unit.
  float round_query(float* query) const {
    std::fill(query + value_size_, query + width_, 0.f);
    Codec::rotate(query, value_size_);
    Floats peaks{}, sums{};
    for (Size i = 0; i < width_; i += kLanes) peaks = max(peaks, abs(load(query + i))), sums += abs(load(query + i));
    return Codec::stage(query, width_, max_of(peaks), sum_of(sums), width_, reinterpret_cast<Input*>(query));
  }

  void finish() {
    for (Size row = 0; row < rows(); ++row) {
      if constexpr (kHasIntegers) Codec::rotate(outputs_ + row * width_, value_size_);
      float* const out = head_of(call_.out, row, value_size_);
      scale_each(outputs_ + row * width_, 1 / masses_[row].total, out, value_size_);
    }
  }

  // Only the first tile to see a chunk prefetches. To ask again for what is in the cache slows the products by a third.
  bool is_first(Range rows, Range keys) const {
    return rows.begin == 0 || visible_[rows.begin - 1].end <= keys.begin / kChunk * kChunk;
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
    if constexpr (kHasIntegers) attend_to_integers(rows, chunk, scored, masses, mixed);
    else attend_to_floats(rows, chunk, keys, scored, masses, mixed);
  }

  void attend_to_floats(Range rows, Size chunk, Range keys, Range scored, Mass* masses, float* mixed) {
    const bool needs_scaling = !is_staged_ && cache_.uses_scales->load(std::memory_order_relaxed);
    float* const of_keys = scores_ + (keys.begin - scored.begin);
    if (needs_scaling) apply_scales(rows.size(), keys, 0, of_keys);
    for (Size r = 0; r < rows.size(); ++r) {
      const Range seen = within(visible_[rows.begin + r], chunk);
      if (call_.soft_cap) cap(scores_ + r * kChunk, scored.size());
      if (call_.bias.data) add_bias(rows.begin + r, seen, scores_ + r * kChunk + (seen.begin - scored.begin));
      masses[r] = weigh(scores_ + r * kChunk, scored.size(),
                        {seen.begin - scored.begin, seen.end - scored.begin});
    }
    if (needs_scaling) apply_scales(rows.size(), keys, cache_.block_size, of_keys);
    mix(rows, keys, of_keys, mixed);
  }

  // Each stage takes all the rows before the next, so that their sums across lanes overlap.
  void attend_to_integers(Range rows, Size chunk, Range scored, Mass* masses, float* mixed) {
    const float *const of_keys = scales_ + scored.begin - chunk, *const of_values = of_keys + kChunk;
    const Size size = scored.size();
    float peaks[kTileRows], sums[kTileRows], units[kTileRows];
    for (Size r = 0; r < rows.size(); ++r) {
      const Range seen = within(visible_[rows.begin + r], chunk);
      const Range places{seen.begin - scored.begin, seen.end - scored.begin};
      masses[r].peak = scale_scores(scores_ + r * kChunk, size, query_units_[rows.begin + r], of_keys, places);
    }
    for (Size r = 0; r < rows.size(); ++r) {
      float* const x = scores_ + r * kChunk;
      const float peak = masses[r].peak == -kInfinity ? 0 : masses[r].peak;
      Floats totals{}, highest{}, added{};
      for (Size i = 0; i < size; i += kLanes) {
        const Floats weights = coarse_exp2(load(x + i) - peak), scaled = weights * load(of_values + i);
        totals += weights, added += scaled, highest = max(highest, scaled);
        store(x + i, scaled);
      }
      masses[r].total = sum_of(totals), peaks[r] = max_of(highest), sums[r] = sum_of(added);
    }
    for (Size r = 0; r < rows.size(); ++r) {
      float* const x = scores_ + r * kChunk;
      units[r] = Codec::stage(x, size, peaks[r], sums[r], kChunk, reinterpret_cast<Input*>(x));
    }
    mix(rows, scored, reinterpret_cast<const Input*>(scores_), mixed);
    for (Size r = 0; r < rows.size(); ++r) {
      float* const x = mixed + r * width_;
      for (Size i = 0; i < width_; i += kLanes) store(x + i, to_floats(read<Ints>(x + i)) * units[r]);
    }
  }

  // Turns a row's integer sums into scores, which are minus infinity outside `seen`. Returns the highest.
  ALWAYS_INLINE float scale_scores(float* x, Size size, float unit, const float* scales, Range seen) const {
    const auto scaled = [&](Size i) { return to_floats(read<Ints>(x + i)) * (load(scales + i) * unit); };
    Floats peaks = splat(-kInfinity);
    if (seen.size() == size && !call_.soft_cap) {
      for (Size i = 0; i < size; i += kLanes) {
        const Floats scores = scaled(i);
        peaks = max(scores, peaks);
        store(x + i, scores);
      }
      return max_of(peaks);
    }
    for (Size i = 0; i < size; i += kLanes) store(x + i, scaled(i));
    if (call_.soft_cap) cap(x, size);
    for (Size i = 0; i < size; i += kLanes) {
      const Ints is_seen = lane_numbers() >= int(seen.begin - i) && lane_numbers() < int(seen.end - i);
      const Floats scores = is_seen ? load(x + i) : splat(-kInfinity);
      peaks = max(scores, peaks);
      store(x + i, scores);
    }
    return max_of(peaks);
  }

  void score(Range rows, Range keys) {
    Size block = keys.begin / cache_.block_size, slot = keys.begin % cache_.block_size;
    for (Size strip = 0; strip < keys.size() / kStrip; ++strip, slot += kStrip) {
      if (slot == cache_.block_size) ++block, slot = 0;
      strips_[strip] = reinterpret_cast<const Unit*>(keys_of(block) + slot * cache_.key_size());
    }
    const Product<Codec> product{
        .inputs = reinterpret_cast<const Input*>(queries_ + rows.begin * width_),
        .input_stride = width_,
        .strips = strips_,
        .step_stride = kStrip,
        .steps = divide_up(cache_.head_size, Codec::kDepth),
        .prefetch_bytes = cache_.block_size * cache_.key_size() * Size{sizeof(T)},  // their values
        .prefetch_stride_bytes = is_first(rows, keys) ? kStrip * Size{sizeof(Unit)} : 0,
        .sums = scores_,
        .sums_stride = kChunk,
        .continues = false,
    };
    multiply(product, rows.size(), keys.size() / kStrip);
  }

  // An encoder has a row for each token.
  void add_bias(Size row, Range keys, float* scores) const {
    const float* const bias = call_.bias[head_] + call_.bias.width / 2 + keys.begin - (piece_.first_position + row);
    for_vectors(std::max<Size>(0, keys.size()), [&](Size i, Size n) {
      store(scores + i, multiply_add(load(bias + i, n), splat(kLog2E), load(scores + i, n)), n);
    });
  }

  void cap(float* scores, Size size) const {
    const float bound = call_.soft_cap * kLog2E, gain = 1 / bound;
    for (Size i = 0; i < size; i += kLanes) store(scores + i, tanh(load(scores + i) * gain) * bound);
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

  // Reads no value beyond `keys`: a slot of floats that was never written may hold NaN.
  void mix(Range rows, Range keys, const Input* weights, float* mixed) {
    for (Size start = keys.begin; start < keys.end;) {
      const Size slot = start % cache_.block_size;
      const Size count = std::min(cache_.block_size - slot, keys.end - start);
      const T* const values =
          keys_of(start / cache_.block_size) + cache_.block_size * cache_.key_size() + slot * width_;
      const Size strips = divide_up(value_size_, kStrip);
      for (Size strip = 0; strip < strips; ++strip) strips_[strip] = reinterpret_cast<const Unit*>(values) + strip * kStrip;
      const T* const later_keys = keys_after(start) + slot * width_;
      const Product<Codec> product{
          .inputs = weights + (start - keys.begin) / Codec::kDepth,
          .input_stride = kChunk,
          .strips = strips_,
          .step_stride = width_,
          .steps = count / Codec::kDepth,
          .prefetch_bytes = (later_keys - values) * Size{sizeof(T)},
          .prefetch_stride_bytes = is_first(rows, keys) ? width_ * Size{sizeof(Unit)} : 0,
          .sums = mixed,
          .sums_stride = width_,
          .continues = start > keys.begin,
      };
      multiply(product, rows.size(), strips);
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
    for (Size i = 0; i < value_size_; i += kLanes) {
      store(output + i, multiply_add(load(mixed + i), taken, load(output + i) * kept));
    }
  }

  const Attend& call_;
  KvLayer cache_;
  const Size group_, width_, value_size_;
  const bool is_staged_;
  Piece piece_{};
  Size head_ = 0;
  float *queries_, *outputs_, *scores_, *mixed_;
  float *query_units_ = nullptr, *scales_ = nullptr;
  Mass* masses_;
  Range* visible_;
  const Unit** strips_;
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
    const Size count = heads * chunks_of(call, piece).size();
    items += count, floats += count * attention.partial_size(piece);
  }
  if (items == all_heads || floats * Size{sizeof(float)} > Team::kSharedBytes) return false;

  const auto for_each_head = [&](auto visit) {
    float* partial = reinterpret_cast<float*>(thread.shared());
    for (Size index = 0; index < all_heads; ++index) {
      const Piece& piece = call.pieces[index / heads];
      visit(index, piece, partial);
      partial += chunks_of(call, piece).size() * attention.partial_size(piece);
    }
  };
  Size item = 0;
  for_each_head([&, own = thread.share(items)](Size index, const Piece& piece, float* partial) {
    const Range chunks = chunks_of(call, piece);
    for (Size chunk = chunks.begin; chunk < chunks.end; ++chunk, partial += attention.partial_size(piece)) {
      if (own.contains(item++)) attention.run_chunk(piece, index % heads, chunk, partial);
    }
  });
  thread.wait_for_all();
  for_each_head([&, own = Range{0, all_heads}.part(thread.index, thread.count)](Size index, const Piece& piece, float* partial) {
    if (own.contains(index)) attention.merge_chunks(piece, index % heads, partial);
  });
  return true;
}

inline void run(const Attend& call, Thread& thread) {
  const auto run_with = [&]<class T>(T) {
    Scratch scratch(thread.scratch);
    HeadAttention<T> attention(call, scratch);
    if (share_chunks(call, attention, thread)) return;
    // Where there is work enough, an item is several heads, so that each can prefetch for the next.
    const Size heads = call.cache.heads, pieces = call.pieces.size();
    Size parts = 1;
    while (parts < heads && (heads % parts || parts * pieces < 16 * thread.count)) ++parts;
    thread.claim_each(pieces * parts, [&](Size item) {
      const Range own = Range{0, heads}.part(item % parts, parts);
      Size cost = 0;
      for (Size head = own.begin; head < own.end; ++head) cost += attention.run(call.pieces[item / parts], head);
      return cost;
    });
  };
  switch (call.cache.kind) {
    case KvKind::int16: return run_with(std::int16_t{});
    case KvKind::int8: return run_with(std::int8_t{});
    case KvKind::strips: return with_element(call.cache.element, run_with);
    default: return run_with(float{});
  }
}

}  // namespace bedplate::BEDPLATE_LEVEL
