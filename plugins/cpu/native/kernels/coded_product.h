// Multiplying by a coded matrix.
//
// A few rows take the codes straight from memory. More rows first unpack a panel of them into the
// first-level cache, so that one tile serves every form. Both ways do the same sums in the same order.
#pragma once

#include "amx.h"
#include "coded.h"
#include "product.h"

namespace bedplate::BEDPLATE_LEVEL {

// Activations of 8 bits, with a scale for each group. A group is staged as `Grouped` does it, and
// then the sum of its values, for the weights' offset. Wide codes may be any byte.
template <int GroupSize, bool IsWide>
struct ByteProducts : Grouped<ByteProducts<GroupSize, IsWide>, GroupSize, 1, 1> {
  using Base = Grouped<ByteProducts, GroupSize, 1, 1>;
  using Weights = Words;
  using Sum = std::conditional_t<IsWide, Words, QuadSums>;
  static constexpr bool kIsCoded = true, kIsRotated = false;
  static constexpr int kVectors = Base::kWords, kGroupParts = Base::kStride;
  static constexpr int kRows = IsWide && kHasNarrowSums && kRegisters < 32 ? 4 : kTileRows;
  // A sum that starts from the bits of kRounder is a float as it stands, which saves converting it.
  static constexpr bool kSumsAreFloats = kHasFusedMultiplyAdd && !kHasNarrowSums;

  static ALWAYS_INLINE Floats span(const Floats* x) { return Base::peaks_of(x) * (1.f / 127); }

  static void stage(const float* x, const Coding& coding, std::uint32_t* inputs) {
    Base::stage(x, coding.columns, inputs);
    const std::uint16_t centre = IsWide ? 0 : centre_of(coding.form);
    for (Size group = coding.columns / GroupSize; group; --group, inputs += kGroupParts) {
      const QuadSums negated = QuadSums(splat(inputs[kVectors]));
      const float scale = std::bit_cast<float>(inputs[kVectors + 1]);
      inputs[kVectors] = Words(negated * centre)[0] + (kSumsAreFloats ? std::bit_cast<std::uint32_t>(kRounder) : 0);
      inputs[kVectors + 2] = std::bit_cast<std::uint32_t>(-total_of(negated)[0] * scale);
    }
  }

  template <class Reader>
  static ALWAYS_INLINE Words weights(const Reader& reader, int v, int group, int index) {
    return reader.word(v, group * kVectors + index);
  }
  // Its product with kRounder must be exact, which takes two spare bits. Only float32 scales lack them.
  static ALWAYS_INLINE Floats usable(Floats scales) { return kSumsAreFloats ? Floats(Words(scales) & ~3u) : scales; }

  static ALWAYS_INLINE Sum start(const std::uint32_t* inputs) { return Sum(load_splat(inputs + kVectors)); }
  static ALWAYS_INLINE Sum add(Words weights, Words input, Sum sum) {
    if constexpr (IsWide) return dot_wide_quads(weights, input, sum);
    else return dot_quads(weights, input, sum);
  }
  static ALWAYS_INLINE Floats scale(Sum sum, Floats scales) {
    if constexpr (kSumsAreFloats) return multiply_add(Floats(sum), scales, scales * -kRounder);
    else if constexpr (IsWide) return to_floats(Ints(sum)) * scales;
    else return to_floats(total_of(sum)) * scales;
  }
  static ALWAYS_INLINE Floats unit_of(const std::uint32_t* inputs) { return Floats(splat(inputs[kVectors + 1])); }
};

// No integer holds the range of 8-bit floats, so they meet the activations as they are.
struct FloatProducts {
  using Input = std::uint32_t;
  using Weights = Floats;
  using Sum = Floats;
  static constexpr bool kIsCoded = true;
  static constexpr int kDepth = Coding::kStep, kParts = kDepth, kVectors = kDepth, kGroupParts = kDepth;
  static constexpr int kRows = kTileRows;

  static void stage(const float* x, const Coding& coding, Input* inputs) {
    std::memcpy(inputs, x, coding.columns * sizeof(float));
  }

  template <class Reader>
  static ALWAYS_INLINE Floats weights(const Reader& reader, int v, int, int index) {
    return float8_at(reader.word(v, index >> 2), index & 3);
  }
  static ALWAYS_INLINE Floats usable(Floats scales) { return scales * kFloat8Gain; }

  static ALWAYS_INLINE Sum start(const Input*) { return Floats{}; }
  static ALWAYS_INLINE Sum add(Floats weights, Words input, Sum sum) { return multiply_add(weights, Floats(input), sum); }
  static ALWAYS_INLINE Floats scale(Sum sum, Floats scales) { return sum * scales; }
  static ALWAYS_INLINE Floats unit_of(const Input*) { return splat(1.f); }
};

// With VNNI or i8mm, codes of every width take the same instruction.
template <Form F>
using ProductsOf = std::conditional_t<F == Form::float8, FloatProducts,
                                      ByteProducts<group_of(F), kCentresWideQuads && centre_of(F) == 128>>;

template <class Codec>
concept IsCoded = Codec::kIsCoded;

// Some staged rows, and the strips that they are multiplied by.
struct CodedProduct {
  const Coding& coding;
  const std::uint32_t* inputs;
  Size rows, input_stride;
  const std::byte* const* strips;
  Size num_strips;
  float* sums;  // rows of kTileWidth, or one row of any width
  Floats* panel;

  // Past the last strip they repeat it, and those sums go unread.
  template <std::size_t Width>
  ALWAYS_INLINE std::array<Column, Width> columns(Size first_vector) const {
    std::array<Column, Width> found;
    UNROLLED for (std::size_t v = 0; v < Width; ++v) {
      const Size vector = first_vector + v;
      found[v] = {strips[std::min(vector / kVectorsPerStrip, num_strips - 1)], vector % kVectorsPerStrip * kLanes};
    }
    return found;
  }
};

constexpr Size kPanelVectors = (20 << 10) / sizeof(Floats);
constexpr int kPanelWidth = tile_vectors(kTileRows), kMostDirectRows = 2;

template <int Height = kTileRows, std::size_t Width>
ALWAYS_INLINE void prefetch_columns(const std::array<Column, Width>& columns, Size ahead) {
  UNROLLED for (std::size_t v = 0; v < Width; v += kVectorsPerStrip) {
    prefetch_stream<Height, Width>(columns[v].strip, ahead);
  }
}

// Unrolls eight at a time. More would only lengthen the build.
template <int Count, class Visit>
ALWAYS_INLINE void for_indices(Visit visit) {
  constexpr int kUnrolled = std::min(Count, 8);
  _Pragma("GCC unroll 1") for (int first = 0; first < Count; first += kUnrolled) {
    UNROLLED for (int i = 0; i < kUnrolled; ++i) visit(first | i);
  }
}

// Scales one group's sums, and adds them to `total(row, vector)`.
template <class Products, bool HasOffsets, int Height, int Width, class Total>
ALWAYS_INLINE void add_group(const std::uint32_t* const (&inputs)[Height], typename Products::Sum (&sums)[Height][Width],
                             const Floats* scales, const Floats* offsets, Total total) {
  // Each factor is read once, before any store that could be thought to change it.
  Floats scaled[Height][Width], of_weights[Width];
  UNROLLED for (int v = 0; v < Width; ++v) {
    UNROLLED for (int r = 0; r < Height; ++r) scaled[r][v] = Products::scale(sums[r][v], scales[v]);
  }
  UNROLLED for (int v = 0; v < Width; ++v) of_weights[v] = HasOffsets ? offsets[v] : Floats{};
  UNROLLED for (int r = 0; r < Height; ++r) {
    const Floats unit = Products::unit_of(inputs[r]);
    const Floats sum_of_inputs = HasOffsets ? Floats(splat(inputs[r][Products::kVectors + 2])) : Floats{};
    UNROLLED for (int v = 0; v < Width; ++v) {
      const Floats sum = multiply_add(scaled[r][v], unit, total(r, v));
      total(r, v) = HasOffsets ? multiply_add(of_weights[v], sum_of_inputs, sum) : sum;
    }
  }
}

// Adds one group's products to `total(row, vector)`.
template <class Products, bool HasOffsets, int Height, int Width, class Weights, class Total>
ALWAYS_INLINE void multiply_group(const std::uint32_t* const (&inputs)[Height], Weights weights_at,
                                  const Floats* scales, const Floats* offsets, Total total) {
  typename Products::Sum sums[Height][Width];
  UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < Width; ++v) {
    sums[r][v] = Products::start(inputs[r]);
  }
  if constexpr (kHasMatrixQuads && Height > 1 && std::is_same_v<typename Products::Weights, Words>) {
    dot_matrix_quads<Products::kVectors>(inputs, weights_at, sums);
  } else {
    for_indices<Products::kVectors>([&](int index) {
      typename Products::Weights weights[Width];
      UNROLLED for (int v = 0; v < Width; ++v) weights[v] = weights_at(v, index);
      UNROLLED for (int r = 0; r < Height; ++r) {
        const Words input = splat(inputs[r][index]);
        UNROLLED for (int v = 0; v < Width; ++v) sums[r][v] = Products::add(weights[v], input, sums[r][v]);
      }
    });
  }
  add_group<Products, HasOffsets>(inputs, sums, scales, offsets, total);
}

template <class Codes, bool HasOffsets, int Height, int Width>
__attribute__((noinline, flatten)) void multiply_directly(const CodedProduct& product) {
  using Products = ProductsOf<Codes::kForm>;
  constexpr Size kAheadBytes = Width == kFewStreams ? kFewStreamsAheadBytes : 1024;
  const Coding& coding = product.coding;
  const Size step_bytes = coding.step_bytes();
  for (Size first = 0; first < product.num_strips * kVectorsPerStrip; first += Width) {
    const auto columns = product.columns<Width>(first);
    CodeReader<Codes, Width> reader(coding, columns, centre_of(Codes::kForm));
    Floats totals[Height][Width] = {};
    const std::uint32_t* inputs[Height];
    UNROLLED for (int r = 0; r < Height; ++r) inputs[r] = product.inputs + r * product.input_stride;
    reader.template for_groups<HasOffsets>({0, coding.steps()}, [&](Size step, int group, auto scales, auto offsets) {
      UNROLLED for (int line = group; line <= Codes::kBits; line += Codes::kGroups) {
        prefetch_columns<Height>(columns, step * step_bytes + kAheadBytes + line * Coding::kLineBytes);
      }
      UNROLLED for (Floats& scale : scales) scale = Products::usable(scale);
      multiply_group<Products, HasOffsets, Height, Width>(
          inputs, [&](int v, int index) { return Products::weights(reader, v, group, index); }, scales.data(),
          offsets.data(), [&](int r, int v) -> Floats& { return totals[r][v]; });
      UNROLLED for (auto& row : inputs) row += Products::kGroupParts;
    });
    UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < Width; ++v) {
      store(product.sums + r * kTileWidth + (first + v) * kLanes, totals[r][v]);
    }
  }
}

// For each group, a panel has lines of kPanelWidth vectors: the scales, the offsets, then the weights.
template <class Products>
constexpr Size kPanelGroupVectors = (2 + Products::kVectors) * kPanelWidth;

using PanelColumns = std::array<Column, kPanelWidth>;

// Of the next panel, for each step of this one. With few rows, memory would otherwise stand idle.
template <class Codes>
constexpr int kLinesFetchedInUnpacking = Codes::kBits / 3;

template <class Codes, bool HasOffsets>
__attribute__((noinline, flatten)) void unpack_panel(const Coding& coding, const PanelColumns& columns, Range steps,
                                                     Size ahead_bytes, Floats* panel) {
  using Products = ProductsOf<Codes::kForm>;
  CodeReader<Codes, kPanelWidth> reader(coding, columns, centre_of(Codes::kForm));
  reader.template for_groups<HasOffsets>(steps, [&](Size, int group, auto scales, auto offsets) {
    UNROLLED for (int line = group; line < kLinesFetchedInUnpacking<Codes>; line += Codes::kGroups) {
      prefetch_columns(columns, ahead_bytes);
      ahead_bytes += kCacheLine;
    }
    UNROLLED for (int v = 0; v < kPanelWidth; ++v) {
      panel[v] = Products::usable(scales[v]);
      if constexpr (HasOffsets) panel[kPanelWidth + v] = offsets[v];
      for_indices<Products::kVectors>([&](int index) {
        panel[(2 + index) * kPanelWidth + v] = Floats(Products::weights(reader, v, group, index));
      });
    }
    panel += kPanelGroupVectors<Products>;
  });
}

// A few rows times a panel, which meanwhile fetches its share of the next panel's codes.
struct PanelTile {
  const Floats* panel;
  Size groups;
  const std::uint32_t* inputs;
  Size input_stride;
  float* sums;
  const PanelColumns& columns;
  Size ahead_bytes, ahead_stride_bytes;  // the second is for each group
};

template <class Products, bool HasOffsets, int Height>
__attribute__((noinline, flatten)) void multiply_panel_tile(const PanelTile& tile) {
  const Floats* panel = tile.panel;
  float* sums = tile.sums;
  const std::uint32_t* inputs[Height];
  UNROLLED for (int r = 0; r < Height; ++r) inputs[r] = tile.inputs + r * tile.input_stride;
  const Size stride = tile.ahead_stride_bytes;
  Size due = tile.ahead_bytes, fetched = round_up(due, kCacheLine);
  for (Size group = tile.groups; group; --group, panel += kPanelGroupVectors<Products>) {
    for (due += stride; fetched < due; fetched += kCacheLine) prefetch_columns(tile.columns, fetched);
    advance(sums, 0);  // or GCC keeps a second copy of them on the stack
    multiply_group<Products, HasOffsets, Height, kPanelWidth>(
        inputs, [&](int v, int index) { return typename Products::Weights(panel[(2 + index) * kPanelWidth + v]); },
        panel, panel + kPanelWidth,
        [&](int r, int v) -> Floats& { return *reinterpret_cast<Floats*>(sums + r * kTileWidth + v * kLanes); });
    UNROLLED for (auto& row : inputs) advance(row, Products::kGroupParts);
  }
}

template <class Products, bool HasOffsets, int Height = Products::kRows>
ALWAYS_INLINE void multiply_panel(const PanelTile& tile, Size rows) {
  if (rows == Height) multiply_panel_tile<Products, HasOffsets, Height>(tile);
  else if constexpr (Height > 2) multiply_panel<Products, HasOffsets, Height - 1>(tile, rows);
}

#ifdef BEDPLATE_AMX
// The integer sums are exact, so the result has the bits of `multiply_panel`.
template <class Products, bool HasOffsets>
void multiply_panel_by_amx(const PanelTile& tile, Size rows) {
  const auto weights_at = [&](Size group, Size v) {
    const Size ahead = tile.ahead_bytes + group * tile.ahead_stride_bytes;
    for (Size i = 0; i < tile.ahead_stride_bytes; i += kCacheLine) {
      prefetch_stream<kTileRows, kPanelWidth>(tile.columns[v].strip, ahead + i);
    }
    return tile.panel + group * kPanelGroupVectors<Products> + 2 * kPanelWidth + v;
  };
  const AmxGroups groups{tile.inputs, tile.input_stride, Products::kGroupParts, Products::kVectors, rows, tile.groups};
  groups.multiply(kPanelWidth, weights_at, kPanelWidth * sizeof(Words), [&](Size group, const AmxSums& products) {
    const Floats* const factors = tile.panel + group * kPanelGroupVectors<Products>;
    for (Size r = 0; r < rows; ++r) {
      const std::uint32_t* const inputs[] = {tile.inputs + r * tile.input_stride + group * Products::kGroupParts};
      Words sums[1][kPanelWidth];
      UNROLLED for (int v = 0; v < kPanelWidth; ++v) sums[0][v] = Products::start(inputs[0]) + products[v][r];
      add_group<Products, HasOffsets>(inputs, sums, factors, factors + kPanelWidth, [&](int, int v) -> Floats& {
        return *reinterpret_cast<Floats*>(tile.sums + r * kTileWidth + v * kLanes);
      });
    }
  });
}
#endif

template <class Codes, bool HasOffsets>
void multiply_by_panels(const CodedProduct& product) {
  using Products = ProductsOf<Codes::kForm>;
  constexpr Size kPanelSteps = kPanelVectors / (kPanelGroupVectors<Products> * Codes::kGroups);
  const Coding& coding = product.coding;
  // In shorter groups, the scaling would leave AMX nothing to gain.
  constexpr bool kSuitsAmx = kHasAmx && Products::kVectors == kStepWords;
  const bool uses_amx = kSuitsAmx && product.rows >= kFewestAmxRows;
  const Size passes = divide_up(product.rows, uses_amx ? kAmxRows : Products::kRows);
  std::fill_n(product.sums, product.rows * kTileWidth, 0.f);
  for (Size first = 0; first < product.num_strips * kVectorsPerStrip; first += kPanelWidth) {
    const PanelColumns columns = product.columns<kPanelWidth>(first);
    for (Size start = 0; start < coding.steps(); start += kPanelSteps) {
      const Range steps{start, std::min(start + kPanelSteps, coding.steps())};
      const Size next_bytes = steps.end * coding.step_bytes();
      unpack_panel<Codes, HasOffsets>(coding, columns, steps, next_bytes, product.panel);
      const Size groups = steps.size() * Codes::kGroups;
      const Size fetched_bytes = steps.size() * kLinesFetchedInUnpacking<Codes> * kCacheLine;
      const Size stride = divide_up(kPanelSteps * coding.step_bytes() - fetched_bytes, passes * groups);
      for (Size pass = 0; pass < passes; ++pass) {
        const Range rows = Range{0, product.rows}.part(pass, passes);
        const PanelTile tile{
            .panel = product.panel,
            .groups = groups,
            .inputs = product.inputs + rows.begin * product.input_stride + start * Codes::kGroups * Products::kGroupParts,
            .input_stride = product.input_stride,
            .sums = product.sums + rows.begin * kTileWidth + first * kLanes,
            .columns = columns,
            .ahead_bytes = next_bytes + fetched_bytes + pass * groups * stride,
            .ahead_stride_bytes = stride,
        };
#ifdef BEDPLATE_AMX
        if constexpr (kSuitsAmx) {
          if (uses_amx) {
            multiply_panel_by_amx<Products, HasOffsets>(tile, rows.size());
            continue;
          }
        }
#endif
        multiply_panel<Products, HasOffsets>(tile, rows.size());
      }
    }
  }
}

template <class Codes, bool HasOffsets>
void multiply_coded(const CodedProduct& product) {
  static_assert(kMostDirectRows == 2);
  if constexpr (kLanes == 16) {
    if (product.rows == 1 && product.num_strips <= kFewStreams) {
      return multiply_directly<Codes, HasOffsets, 1, kFewStreams>(product);
    }
  }
  constexpr int kLoneWidth = Codes::kForm == Form::float8 ? 4 : std::max(4, kLanes / 2);
  if (product.rows == 1) multiply_directly<Codes, HasOffsets, 1, kLoneWidth>(product);
  else if (product.rows == 2) multiply_directly<Codes, HasOffsets, 2, 4>(product);
  else multiply_by_panels<Codes, HasOffsets>(product);
}

inline void multiply_coded(const CodedProduct& product) {
  with_codes(product.coding.form, [&]<class Codes>(Codes) {
    if constexpr (Codes::kForm != Form::float8) {
      if (product.coding.has_offsets()) return multiply_coded<Codes, true>(product);
    }
    multiply_coded<Codes, false>(product);
  });
}

// Calls visit with a value of what stages the matrix's activations, and multiplies them.
template <class Visit>
void with_codec_of(const Matrix& matrix, Visit visit) {
  if (!matrix.coding) return with_codec(matrix.format, visit);
  with_codes(matrix.coding->form, [&]<class Codes>(Codes) { visit(ProductsOf<Codes::kForm>{}); });
}

}  // namespace bedplate::BEDPLATE_LEVEL
