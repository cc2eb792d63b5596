// The innermost loop of linear layers and of attention: a few rows times a few strips.
#pragma once

#include <type_traits>

#include "low_bits.h"
#include "streams.h"

namespace bedplate::BEDPLATE_LEVEL {

constexpr int kTileRows = 6;
// The `sums_stride` of every product of a grouped codec, whose tiles have no register to spare for it.
constexpr Size kTileWidth = 4 * kStrip;

template <class Codec>
struct Product {
  const typename Codec::Input* inputs;
  Size input_stride;
  const typename Codec::Unit* const* strips;  // the first step of each
  Size step_stride, steps;
  // Each line of a step prefetches at this distance from every strip's start, which then grows by
  // the stride. A full tile of 16 or 32 bits does so only on reaching a new line: with a stride of 0, never.
  Size prefetch_bytes, prefetch_stride_bytes;
  float* sums;  // [rows][strips * kStrip]
  Size sums_stride;
  bool continues;  // add to `sums`, rather than replace them
  const typename Codec::Unit* const* packed = nullptr;  // what an `Unpacked` product prefetches from instead
};

// How many times a step prefetches, in each strip.
template <class Codec>
constexpr int kFetchesOf = Codec::kUnits;
template <>
inline constexpr int kFetchesOf<Unpacked> = Unpacked::kFetches;

// How many vectors of sums each row can keep in registers.
constexpr int tile_vectors(int rows) {
  if (kLanes >= 8 && rows == 1) return kLanes;  // more strips, since a lone row waits only for memory
  return kRegisters == 32 || rows <= 3 ? 4 : 2;
}

// The first step of each of a tile's vectors. A tile starts where a strip does, or lies within one.
template <int Width, class Codec>
ALWAYS_INLINE auto columns_of(const Product<Codec>& product, std::size_t first_vector) {
  std::array<const typename Codec::Unit*, Width> columns;
  const Size skipped = Width < kVectorsPerStrip ? first_vector % kVectorsPerStrip : 0;
  UNROLLED for (int v = 0; v < Width; ++v) {
    const Size strip = first_vector / kVectorsPerStrip + v / kVectorsPerStrip;
    columns[v] = product.strips[strip] + (skipped + v % kVectorsPerStrip) * kLanes;
  }
  return columns;
}

template <int Height, class Unit, std::size_t Width>
ALWAYS_INLINE void prefetch_strips(const std::array<Unit*, Width>& columns, Size ahead) {
  UNROLLED for (std::size_t v = 0; v < Width; v += kVectorsPerStrip) prefetch_stream<Height, Width>(columns[v], ahead);
}

template <class Codec, int Height, int Width>
  requires(!IsGrouped<Codec>)
__attribute__((noinline)) void multiply_tile(const Product<Codec>& product, Size first_vector) {
  constexpr bool kKeepsSums = std::is_same_v<typename Codec::Sum, Floats> || requires { Codec::kKeepsSums; };

  const auto columns = columns_of<Width>(product, first_vector);
  float* const out = product.sums + first_vector * kLanes;
  const Size out_stride = product.sums_stride, input_stride = product.input_stride;
  const bool continues = product.continues;

  typename Codec::Sum sums[Height][Width];
  UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < Width; ++v) {
    sums[r][v] = typename Codec::Sum{};
    // Carrying on the same chain makes the result independent of where it was cut.
    if constexpr (kKeepsSums) if (continues) sums[r][v] = read<typename Codec::Sum>(out + r * out_stride + v * kLanes);
  }

  const auto* inputs = product.inputs;
  const Size step_stride = product.step_stride, end = product.steps * step_stride;
  const Size prefetch_stride = product.prefetch_stride_bytes;
  Size ahead = product.prefetch_bytes;
  for (Size offset = 0; offset != end; offset += step_stride) {
    UNROLLED for (int unit = 0; unit < Codec::kUnits; ++unit, ahead += prefetch_stride) {
      if (Height < kTileRows || (ahead & (kCacheLine - 1)) < prefetch_stride) prefetch_strips<Height>(columns, ahead);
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
    if constexpr (kKeepsSums) write(target, sums[r][v]);
    else store(target, Codec::total(sums[r][v]) + (continues ? load(target) : Floats{}));
  }
}

// Hides the sum from GCC, which would otherwise keep every address of an unrolled loop on the stack.
template <class T>
ALWAYS_INLINE void advance(T& position, Size distance) {
  position += distance;
  asm("" : "+r"(position));
}

// The registers hold a group's integer sums, so the floats that they are added to stay in memory.
// A sparse tile prefetches once in a step, not for each line.
template <IsGrouped Codec, int Height, int Width, bool Sparse = false>
__attribute__((noinline)) void multiply_tile(const Product<Codec>& product, Size first_vector) {
  constexpr bool kIsUnpacked = std::is_same_v<Codec, Unpacked>;
  constexpr int kFetches = kFetchesOf<Codec>;
  if constexpr (!Sparse && Height >= kTileRows - 1) {
    if (product.prefetch_stride_bytes * kFetches <= Size{kStrip * sizeof(typename Codec::Unit)}) {
      return multiply_tile<Codec, Height, Width, true>(product, first_vector);
    }
  }
  auto columns = columns_of<Width>(product, first_vector);
  constexpr bool kHasRoom = 2 * Height * Width + Width + 3 <= kRegisters;
  Floats in_registers[Height][Width];
  float* out = product.sums + first_vector * kLanes;
  const auto in_memory = [&](int r, int v) -> Floats& {
    return *reinterpret_cast<Floats*>(out + r * kTileWidth + v * kLanes);
  };
  const auto total = [&](int r, int v) -> Floats& { return kHasRoom ? in_registers[r][v] : in_memory(r, v); };
  const bool continues = product.continues;
  UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < Width; ++v) {
    total(r, v) = continues ? in_memory(r, v) : Floats{};
  }

  const typename Codec::Input* inputs[Height];
  UNROLLED for (int r = 0; r < Height; ++r) inputs[r] = product.inputs + r * product.input_stride;
  const auto column = [&](int v) { return columns[v - v % kVectorsPerStrip] + v % kVectorsPerStrip * kLanes; };
  const Size prefetch_stride = product.prefetch_stride_bytes * (Sparse ? kFetches : 1);
  const auto* const packed = kIsUnpacked ? product.packed + first_vector / kVectorsPerStrip : nullptr;
  Size ahead = product.prefetch_bytes;
  for (Size step = product.steps; step; --step) {
    UNROLLED for (int group = 0; group < Codec::kGroups; ++group) {
      if constexpr (!kHasRoom) advance(out, 0);  // or GCC keeps a second copy of them on the stack
      QuadSums sums[Height][Width];
      UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < Width; ++v) {
        sums[r][v] = QuadSums(splat(inputs[r][Codec::kWords]));
      }
      const auto weights_at = [&](int v, int word) __attribute__((always_inline)) {
        const int place = group * Codec::kWords + word;
        if (v == 0 && place * kFetches % (kQuantBlock / 4) < kFetches && (place == 0 || !Sparse)) {
          if constexpr (kIsUnpacked) {
            UNROLLED for (int i = 0; i < Width; i += kVectorsPerStrip) {
              prefetch_stream<Height, Width>(packed[i / kVectorsPerStrip], ahead);
            }
          } else {
            prefetch_strips<Height>(columns, ahead);
          }
          advance(ahead, prefetch_stride);
        }
        return Codec::load(column(v), group, word);
      };
      if constexpr (kHasMatrixQuads && Height > 1) {
        dot_matrix_quads<Codec::kWords>(inputs, weights_at, sums);
      } else {
        UNROLLED for (int word = 0; word < Codec::kWords; ++word) {
          Words weights[Width];
          UNROLLED for (int v = 0; v < Width; ++v) weights[v] = weights_at(v, word);
          UNROLLED for (int r = 0; r < Height; ++r) {
            const Words input = splat(inputs[r][word]);
            UNROLLED for (int v = 0; v < Width; ++v) sums[r][v] = Codec::add(weights[v], input, sums[r][v]);
          }
        }
      }
      decltype(Codec::scales(nullptr, 0)) scales[Width];
      UNROLLED for (int v = 0; v < Width; ++v) scales[v] = Codec::scales(column(v), group);
      UNROLLED for (int r = 0; r < Height; ++r) {
        const Floats of_inputs = Floats(splat(inputs[r][Codec::kWords + 1]));
        UNROLLED for (int v = 0; v < Width; ++v) {
          total(r, v) = multiply_add(to_floats(total_of(sums[r][v])), scales[v] * of_inputs, total(r, v));
        }
        advance(inputs[r], Codec::kWords + 2);
      }
    }
    UNROLLED for (int v = 0; v < Width; v += kVectorsPerStrip) advance(columns[v], Codec::kUnits * kStrip);
    if constexpr (!kIsUnpacked) ahead -= Codec::kUnits * kStrip * sizeof(typename Codec::Unit);
  }

  UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < Width; ++v) {
    if constexpr (kHasRoom) in_memory(r, v) = total(r, v);
  }
}

// A sum that takes two registers leaves room for half as many.
template <class Codec>
concept HasDoubleSums = sizeof(typename Codec::Sum) == 2 * sizeof(Floats);

template <class Codec>
constexpr int widest_tile(int rows) {
  // Taking codes apart needs registers of its own.
  if constexpr (IsLowBits<Codec> && kLanes == 8) return 4;
  else if constexpr (IsGrouped<Codec>) return std::min(tile_vectors(rows), Codec::kUnits < Int8::kUnits ? 8 : 16);
  else return tile_vectors(rows) / (HasDoubleSums<Codec> && rows > 2 ? 2 : 1);
}

template <class Codec, int Height, int Width = widest_tile<Codec>(Height)>
ALWAYS_INLINE void multiply_vectors(const Product<Codec>& product, Size first, Size end) {
  for (; first + Width <= end; first += Width) multiply_tile<Codec, Height, Width>(product, first);
  if constexpr (Width > kVectorsPerStrip) {
    multiply_vectors<Codec, Height, Width - kVectorsPerStrip>(product, first, end);
  }
}

// Takes up to kTileRows rows, and any number of strips. `LowBits` and `Unpacked` divide those heights.
template <class Codec, int Height = IsLowBits<Codec> ? Unpacked::kFewestRows - 1 : kTileRows>
ALWAYS_INLINE void multiply(const Product<Codec>& product, Size rows, Size strips) {
  if (rows == Height) {
    // Half as wide a tile has room for its floats too, which Zen 5 is slow to store.
    if constexpr (std::is_same_v<Codec, Int8> && kLanes == 16 && Height >= kTileRows - 1) {
      if (is_zen5_or_later()) return multiply_vectors<Codec, Height, 2>(product, 0, strips);
    }
    multiply_vectors<Codec, Height>(product, 0, strips * kVectorsPerStrip);
  } else if constexpr (Height > (std::is_same_v<Codec, Unpacked> ? Unpacked::kFewestRows : 1)) {
    multiply<Codec, Height - 1>(product, rows, strips);
  }
}

}  // namespace bedplate::BEDPLATE_LEVEL
