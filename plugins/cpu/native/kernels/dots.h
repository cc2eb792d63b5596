// The dot products of each instruction set, for integers and for bfloat16. amx.h has those of tiles.
#pragma once

#include <tuple>

#include "simd.h"

namespace bedplate::BEDPLATE_LEVEL {

// Each lane holds two int16; adds both products to the lane's int32.
ALWAYS_INLINE Words dot_pairs(Words a, Words b, Words sums) {
#if defined(__AVX512VNNI__)
  // As assembly, because GCC copies every accumulator around the intrinsic.
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
#elif defined(INTRINSIC)
  return sums + Words(INTRINSIC(madd_epi16)(NativeInts(a), NativeInts(b)));
#elif defined(BEDPLATE_NEON)
  const auto x = int16x8_t(a), y = int16x8_t(b);
  return sums + Words(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  const auto low = [](Words pairs) { return Words(Ints(pairs << 16) >> 16); };
  const auto high = [](Words pairs) { return Words(Ints(pairs) >> 16); };
  return sums + low(a) * low(b) + high(a) * high(b);
#endif
}

// A lane of narrow sums is two int16, which wrap. Otherwise it is an int32.
#if defined(INTRINSIC) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kHasNarrowSums = true;
using QuadSums = HalfWords;
#else
constexpr bool kHasNarrowSums = false;
using QuadSums = Words;
#endif

// Without i8mm, Arm has no product of unsigned and signed bytes.
#if defined(BEDPLATE_NEON) && !defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kHasSignedQuads = true;
#else
constexpr bool kHasSignedQuads = false;
#endif

// Each lane holds four bytes, unsigned in `a` and signed in `b`; adds their products to the lane.
// With narrow sums, the first two products together must fit an int16, as must the last two.
// With signed quads, the bytes of `a` must be below 128. All the lanes of `b` must be equal.
ALWAYS_INLINE QuadSums dot_quads(Words a, Words b, QuadSums sums) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#elif defined(INTRINSIC)
  sums += HalfWords(INTRINSIC(maddubs_epi16)(NativeInts(a), NativeInts(b)));
  asm("" : "+v"(sums));  // or GCC regroups the additions, and runs out of registers
#elif defined(BEDPLATE_NEON) && defined(__ARM_FEATURE_MATMUL_INT8)
  asm volatile("usdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(a), "w"(b[0]));
#elif defined(BEDPLATE_NEON) && defined(__ARM_FEATURE_DOTPROD)
  asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(a), "w"(b[0]));
#elif defined(BEDPLATE_NEON)
  // No byte of `b` is -128, so two products fit an int16.
  const auto x = int8x16_t(a), y = int8x16_t(b);
  sums = Words(vpadalq_s16(Ints(sums), vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y))));
#else
  const Words low = Words((HalfWords(a) & 0xff) * HalfWords(SignedHalfWords(HalfWords(b) << 8) >> 8));
  const Words high = Words((HalfWords(a) >> 8) * HalfWords(SignedHalfWords(b) >> 8));
  for (const Words pairs : {low, high}) sums += Words(Ints(pairs << 16) >> 16) + Words(Ints(pairs) >> 16);
#endif
  return sums;
}

ALWAYS_INLINE Ints total_of(QuadSums sums) {
  return Ints(kHasNarrowSums ? dot_pairs(Words(sums), splat(0x00010001u), Words{}) : Words(sums));
}

constexpr bool kCentresWideQuads = kHasNarrowSums || kHasSignedQuads;

// As `dot_quads`, for any bytes in `a`, and always into an int32. Where those are centred, each
// counts as 128 less, and no byte of `b` may be -128.
ALWAYS_INLINE Words dot_wide_quads(Words a, Words b, Words sums) {
#if defined(INTRINSIC) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
  const auto centred = NativeInts(a ^ 0x80808080);
#ifdef __AVX512F__
  const auto with_signs = _mm512_mask_sub_epi8(NativeInts(b), _mm512_movepi8_mask(centred), NativeInts{}, NativeInts(b));
#else
  const auto with_signs = _mm256_sign_epi8(NativeInts(b), centred);
#endif
  sums = dot_pairs(Words(INTRINSIC(maddubs_epi16)(INTRINSIC(abs_epi8)(centred), with_signs)), splat(0x00010001u), sums);
  asm("" : "+v"(sums));  // as in `dot_quads`
  return sums;
#else
  return dot_quads(kHasSignedQuads ? a ^ 0x80808080 : a, b, sums);
#endif
}

#if defined(BEDPLATE_NEON) && defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kHasMatrixQuads = true;

// As `dot_quads` for so many words of a tile, but two rows and two words to an instruction.
template <int Count, int Height, int Width, class Weights>
ALWAYS_INLINE void dot_matrix_quads(const std::uint32_t* const (&inputs)[Height], Weights weights_at,
                                    Words (&sums)[Height][Width]) {
  // Two rows' vectors become two squares, each of two outputs by those rows.
  const auto for_pairs = [&](auto visit) __attribute__((always_inline)) {
    UNROLLED for (int r = 0; r + 1 < Height; r += 2) UNROLLED for (int v = 0; v < Width; ++v) {
      visit(sums[r][v], sums[r + 1][v]);
    }
  };
  for_pairs([](Words& a, Words& b) { std::tie(a, b) = std::pair{vzip1q_u32(a, b), vzip2q_u32(a, b)}; });
  UNROLLED for (int word = 0; word < Count; word += 2) {
    Words rows[Height / 2];
    UNROLLED for (int r = 0; r + 1 < Height; r += 2) {
      rows[r / 2] = vcombine_u32(vld1_u32(inputs[r] + word), vld1_u32(inputs[r + 1] + word));
    }
    UNROLLED for (int v = 0; v < Width; ++v) {
      const Words first = weights_at(v, word), second = weights_at(v, word + 1);
      const Words halves[] = {vzip1q_u32(first, second), vzip2q_u32(first, second)};
      UNROLLED for (int r = 0; r < Height / 2 * 2; ++r) {
        asm volatile("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums[r][v]) : "w"(halves[r % 2]), "w"(rows[r / 2]));
      }
      if constexpr (Height % 2) {
        Words& odd = sums[Height - 1][v];
        odd = dot_quads(first, splat(inputs[Height - 1][word]), odd);
        odd = dot_quads(second, splat(inputs[Height - 1][word + 1]), odd);
      }
    }
  }
  for_pairs([](Words& a, Words& b) { std::tie(a, b) = std::pair{vuzp1q_u32(a, b), vuzp2q_u32(a, b)}; });
}
#else
constexpr bool kHasMatrixQuads = false;

template <int Count, class... Arguments>
void dot_matrix_quads(Arguments&&...);
#endif

// How many inputs one product of bfloat16 matrices takes, if the level has such products.
#if defined(BEDPLATE_AMX)
#define BFLOAT16_DEPTH 32
#elif defined(BEDPLATE_NEON) && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define BFLOAT16_DEPTH 4

// Four outputs, two to a vector. Each has four weights, or else a sum for each of two rows.
struct Squares {
  Words low, high;
};

// Takes two pairs of weights for each output.
ALWAYS_INLINE Squares to_squares(Words first, Words second) {
  return {vzip1q_u32(first, second), vzip2q_u32(first, second)};
}

ALWAYS_INLINE Squares dot_squares(Squares weights, Words rows, Squares sums) {
  const auto dot = [rows](Words of_weights, Words sum) {
    asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(of_weights), "w"(rows));
    return sum;
  };
  return {dot(weights.low, sums.low), dot(weights.high, sums.high)};
}

ALWAYS_INLINE Floats add_rows(Squares sums) { return vpaddq_f32(Floats(sums.low), Floats(sums.high)); }
#endif

}  // namespace bedplate::BEDPLATE_LEVEL
