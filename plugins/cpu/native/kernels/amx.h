// Products on AMX's tiles: up to 16 rows times four strips.
//
// Sixteen lines of a strip are a tile of weights as they lie, and the staged rows are one of inputs.
#pragma once

#include "../team.h"
#include "product.h"

#ifdef BEDPLATE_AMX
#include BEDPLATE_AMX
#endif

namespace bedplate::BEDPLATE_LEVEL {

// Rows that fit one tile of vectors gain nothing, since each group's sums must be stored to be scaled.
constexpr Size kAmxRows = 16, kFewestAmxRows = kTileRows + 1;

template <class Codec>
concept TakesAmxBytes = std::is_same_v<Codec, Int8> || std::is_same_v<Codec, Unpacked>;

#ifdef BEDPLATE_AMX
constexpr bool kHasAmx = true;
constexpr int kAmxStrips = kTileWidth / kStrip;

// Its sums are rounded in a way of their own, so even a lone row takes them.
template <class Codec>
concept NeedsAmx = std::is_same_v<Codec, SplitBFloat16>;

using AmxSums = Words[kAmxStrips][kAmxRows];

// Shapes the tiles for as long as it lives. Each strip has one for its sums, and these come in twos.
class AmxShapes {
 public:
  static constexpr int kInputs = kAmxStrips, kWeights = kInputs + 2;

  AmxShapes(Size rows, Size input_words) {
    for (int tile = 0; tile < kWeights + 2; ++tile) {
      const bool has_inputs = kInputs <= tile && tile < kWeights;
      row_bytes_[tile] = 4 * (has_inputs ? input_words : kStrip);
      rows_[tile] = tile < kWeights ? rows : input_words;
    }
    tiles::configure(this);
  }
  ~AmxShapes() { tiles::release(); }

 private:
  [[maybe_unused]] std::uint8_t palette_[16] = {1};
  std::uint16_t row_bytes_[16] = {};
  std::uint8_t rows_[16] = {};
};
static_assert(sizeof(AmxShapes) == 64);

// An instruction names its tiles, so each strip's number is a type.
template <int Strip = 0, class Visit>
ALWAYS_INLINE void for_amx_strips(Size count, Visit visit) {
  visit(std::integral_constant<int, Strip>{});
  if constexpr (Strip + 1 < kAmxStrips) {
    if (Strip + 1 < count) for_amx_strips<Strip + 1>(count, visit);
  }
}

// Staged rows of signed bytes, in groups that each have a scale.
struct AmxGroups {
  const std::uint32_t* inputs;
  Size row_stride, group_stride, group_words, rows, count;

  // Calls scale(group, sums) for each group in turn, while the tiles work on the next.
  template <class Weights, class Scale>
  ALWAYS_INLINE void multiply(Size strips, Weights weights_at, Size line_stride_bytes, Scale scale) const {
    const AmxShapes shapes(rows, group_words);
    AmxSums sums;
    for (Size group = 0; group < count; ++group) {
      tiles::load<AmxShapes::kInputs>(inputs + group * group_stride, 4 * row_stride);
      for_amx_strips(strips, [&]<int V>(std::integral_constant<int, V>) {
        tiles::zero<V>();
        tiles::load<AmxShapes::kWeights + V % 2>(weights_at(group, V), line_stride_bytes);
        tiles::dot_bytes<V, AmxShapes::kInputs, AmxShapes::kWeights + V % 2>();
      });
      if (group) scale(group - 1, sums);
      for_amx_strips(strips, [&]<int V>(std::integral_constant<int, V>) { tiles::store<V>(sums[V], sizeof(Words)); });
    }
    scale(count - 1, sums);
  }
};

// Returns a step of a strip, and fetches what the product asks for meanwhile.
template <class Codec>
ALWAYS_INLINE const void* step_of(const Product<Codec>& product, Size strip, Size step) {
  const Size distance = kFetchesOf<Codec> * product.prefetch_stride_bytes;
  const auto* const fetched = (product.packed ? product.packed : product.strips)[strip];
  for (Size i = 0; i < distance; i += kCacheLine) {
    prefetch_stream<kTileRows, kAmxStrips>(fetched, product.prefetch_bytes + step * distance + i);
  }
  return product.strips[strip] + step * product.step_stride;
}

// The integer sums are exact, so the result has the bits of `multiply`.
template <TakesAmxBytes Codec>
void multiply_by_amx(const Product<Codec>& product, Size rows, Size strips) {
  if (!product.continues) std::fill_n(product.sums, rows * kTileWidth, 0.f);
  const auto weights_at = [&](Size step, Size strip) { return step_of(product, strip, step); };
  const AmxGroups groups{product.inputs, product.input_stride, Int8::kParts, Int8::kWords, rows, product.steps};
  groups.multiply(strips, weights_at, sizeof(Words), [&](Size step, const AmxSums& sums) {
    for (Size r = 0; r < rows; ++r) {
      const std::uint32_t* const ending = product.inputs + r * product.input_stride + step * Int8::kParts + Int8::kWords;
      const Words start = splat(ending[0]), scale = splat(ending[1]);
      for_amx_strips(strips, [&](int v) {
        float* const total = product.sums + r * kTileWidth + v * kStrip;
        store(total, multiply_add(to_floats(Ints(start + sums[v][r])), Floats(scale), load(total)));
      });
    }
  });
}

inline void multiply_by_amx(const Product<SplitBFloat16>& product, Size rows, Size strips) {
  const AmxShapes shapes(rows, kStrip);
  const Size sums_bytes = product.sums_stride * sizeof(float), input_bytes = product.input_stride * sizeof(Words);
  for (Size first = 0; first < strips; first += kAmxStrips) {
    const auto each = [&](auto visit) { for_amx_strips(strips - first, visit); };
    float* const sums = product.sums + first * kStrip;
    each([&]<int V>(std::integral_constant<int, V>) {
      product.continues ? tiles::load<V>(sums + V * kStrip, sums_bytes) : tiles::zero<V>();
    });
    for (Size step = 0; step < product.steps; ++step) {
      tiles::load<AmxShapes::kInputs>(product.inputs + 2 * step, input_bytes);
      tiles::load<AmxShapes::kInputs + 1>(product.inputs + 2 * step + 1, input_bytes);
      each([&]<int V>(std::integral_constant<int, V>) {
        tiles::load<AmxShapes::kWeights + V % 2>(step_of(product, first + V, step), sizeof(Words));
        tiles::dot_bfloat16<V, AmxShapes::kInputs, AmxShapes::kWeights + V % 2>();
        tiles::dot_bfloat16<V, AmxShapes::kInputs + 1, AmxShapes::kWeights + V % 2>();
      });
    }
    each([&]<int V>(std::integral_constant<int, V>) { tiles::store<V>(sums + V * kStrip, sums_bytes); });
  }
}
#else
constexpr bool kHasAmx = false;

template <class Codec>
concept NeedsAmx = false;
#endif

template <class Codec>
constexpr bool takes_amx(Size rows) {
  return NeedsAmx<Codec> || (kHasAmx && TakesAmxBytes<Codec> && rows >= kFewestAmxRows);
}

// For the codecs that never take it.
template <class Codec>
void multiply_by_amx(const Product<Codec>&, Size, Size) {}

}  // namespace bedplate::BEDPLATE_LEVEL
