// The innermost loop of linear layers and of attention: a few rows times a few strips.
#pragma once

#include <type_traits>

#include "codecs.h"

namespace bedplate::BEDPLATE_LEVEL {

constexpr int kTileRows = 6;

template <class Codec>
struct Product {
  const typename Codec::Input* inputs;
  Size input_stride;
  const typename Codec::Unit* const* strips;  // the first step of each
  Size step_stride, steps;
  // Each step prefetches at this distance from every strip's start, which then grows by the stride.
  Size prefetch_bytes, prefetch_stride_bytes;
  float* sums;  // [rows][strips * kStrip]
  Size sums_stride;
  bool continues;  // add to `sums`, rather than replace them
};

// How many vectors of sums each row can keep in registers.
constexpr int tile_vectors(int rows) { return kRegisters == 32 || rows <= 2 ? 4 : 2; }

template <class Codec, int Height, int Width>
__attribute__((noinline)) void multiply_tile(const Product<Codec>& product, Size first_vector) {
  using Unit = typename Codec::Unit;
  constexpr bool kIsFloat = std::is_same_v<typename Codec::Sum, Floats>;

  const Unit* columns[Width];
  UNROLLED for (int v = 0; v < Width; ++v) {
    const std::size_t vector = first_vector + v;
    columns[v] = product.strips[vector / kVectorsPerStrip] + vector % kVectorsPerStrip * kLanes;
  }
  float* const out = product.sums + first_vector * kLanes;
  const Size out_stride = product.sums_stride, input_stride = product.input_stride;
  const bool continues = product.continues;

  typename Codec::Sum sums[Height][Width];
  UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < Width; ++v) {
    sums[r][v] = typename Codec::Sum{};
    // Carrying on the same chain makes the result independent of where it was cut.
    if constexpr (kIsFloat) if (continues) sums[r][v] = load(out + r * out_stride + v * kLanes);
  }

  const auto* inputs = product.inputs;
  const Size step_stride = product.step_stride, end = product.steps * step_stride;
  const Size prefetch_stride = product.prefetch_stride_bytes;
  Size ahead = product.prefetch_bytes;
  for (Size offset = 0; offset != end; offset += step_stride, ahead += prefetch_stride) {
    UNROLLED for (int v = 0; v < Width; v += kVectorsPerStrip) {
      __builtin_prefetch(reinterpret_cast<void*>(std::uintptr_t(columns[v]) + ahead), 0, 2);
    }
    UNROLLED for (int part = 0; part < Codec::kParts; ++part, ++inputs) {
      decltype(Codec::load(nullptr, 0)) weights[Width];
      UNROLLED for (int v = 0; v < Width; ++v) weights[v] = Codec::load(columns[v] + offset, part);
      UNROLLED for (int r = 0; r < Height; ++r) {
        const auto input = splat(inputs[r * input_stride]);
        UNROLLED for (int v = 0; v < Width; ++v) {
          sums[r][v] = Codec::multiply_add(input, weights[v], sums[r][v]);
        }
      }
    }
  }

  UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < Width; ++v) {
    float* const target = out + r * out_stride + v * kLanes;
    if constexpr (kIsFloat) store(target, sums[r][v]);
    else store(target, to_floats(Ints(sums[r][v])) + (continues ? load(target) : Floats{}));
  }
}

template <class Codec, int Height, int Width = tile_vectors(Height)>
ALWAYS_INLINE void multiply_vectors(const Product<Codec>& product, Size first, Size end) {
  for (; first + Width <= end; first += Width) multiply_tile<Codec, Height, Width>(product, first);
  if constexpr (Width > kVectorsPerStrip) {
    multiply_vectors<Codec, Height, Width - kVectorsPerStrip>(product, first, end);
  }
}

// Takes from 1 to kTileRows rows, and any number of strips.
template <class Codec, int Height = kTileRows>
ALWAYS_INLINE void multiply(const Product<Codec>& product, Size rows, Size strips) {
  if (rows == Height) multiply_vectors<Codec, Height>(product, 0, strips * kVectorsPerStrip);
  else if constexpr (Height > 1) multiply<Codec, Height - 1>(product, rows, strips);
}

}  // namespace bedplate::BEDPLATE_LEVEL
