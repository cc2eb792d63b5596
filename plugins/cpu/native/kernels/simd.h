// The vector types, and what each instruction set does with them. dots.h has their dot products.
#pragma once

#include <bit>
#include <cstring>
#include <initializer_list>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef BEDPLATE_NEON
#include <arm_neon.h>
#endif

#include "../layout.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))

// Without a vector unit each lane is code of its own. Unrolled, that would fit no registers, and barely compile.
#if defined(__SSE2__) || defined(__ARM_NEON) || defined(__ALTIVEC__) || defined(__VX__)
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define UNROLLED _Pragma("GCC unroll 1")
#endif

namespace bedplate::BEDPLATE_LEVEL {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#define INTRINSIC(name) _mm512_##name
using NativeInts = __m512i;
using NativeShorts = __m256i;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#define INTRINSIC(name) _mm256_##name
using NativeInts = __m256i;
using NativeShorts = __m128i;
#elif defined(__x86_64__)
constexpr int kLanes = 4, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif

constexpr int kVectorsPerStrip = kStrip / kLanes;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
using HalfWords = std::uint16_t __attribute__((vector_size(4 * kLanes)));
using SignedHalfWords = std::int16_t __attribute__((vector_size(4 * kLanes)));
using Octets = std::int8_t __attribute__((vector_size(4 * kLanes)));

struct BFloat16 { std::uint16_t bits; };
struct Float16 { std::uint16_t bits; };
struct Float8 { std::uint8_t bits; };  // e4m3

// Subtracting zero compiles to nothing; adding it would not, because of negative zero.
ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }
ALWAYS_INLINE Words splat(std::uint32_t value) { return value - Words{}; }
ALWAYS_INLINE Words splat(Words words) { return words; }

// Reads the word each time. GCC would copy the first vector, and a copy takes a turn from the products.
ALWAYS_INLINE Words load_splat(const std::uint32_t* word) {
#ifdef __AVX512F__
  Words words;
  asm volatile("vpbroadcastd %1, %0" : "=v"(words) : "m"(*word));
  return words;
#else
  return splat(*word);
#endif
}

// GCC would otherwise hold a vector that is read twice, and spill the sums to make room.
ALWAYS_INLINE Words read_again(const void* source) {
  typedef Words Unaligned __attribute__((aligned(4)));
  return *static_cast<const volatile Unaligned*>(source);
}

// Lanes from `count` on read as zero, and their memory is not touched.
template <class Vector>
ALWAYS_INLINE Vector read(const void* source, Size count = kLanes) {
  Vector vector{};
  if (count == kLanes) {
    std::memcpy(&vector, source, sizeof vector);
    return vector;
  }
  Vector partial{};  // a second variable, so that the first need never leave its register
  std::memcpy(&partial, source, count * (sizeof partial / kLanes));
  return partial;
}

template <class Vector>
ALWAYS_INLINE void write(void* target, Vector vector, Size count = kLanes) {
  if (count == kLanes) {
    std::memcpy(target, &vector, sizeof vector);
  } else {
    const Vector partial = vector;
    std::memcpy(target, &partial, count * (sizeof partial / kLanes));
  }
}

// Calls visit(start, count) for each vector's worth of `size` elements.
template <class Visit>
ALWAYS_INLINE void for_vectors(Size size, Visit visit) {
  Size start = 0;
  for (; start + kLanes <= size; start += kLanes) visit(start, Size{kLanes});
  if (start < size) visit(start, size - start);
}

#if defined(INTRINSIC) || defined(__FP_FAST_FMAF) || defined(__aarch64__)
constexpr bool kHasFusedMultiplyAdd = true;
#else
constexpr bool kHasFusedMultiplyAdd = false;
#endif

// The compiler may not fuse on its own, since it could choose differently for each tile shape.
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats addend) {
#if defined(INTRINSIC)
  return INTRINSIC(fmadd_ps)(a, b, addend);
#elif defined(BEDPLATE_NEON)
  return vfmaq_f32(addend, a, b);
#elif defined(__FP_FAST_FMAF) || defined(__aarch64__)
  Floats result;
  UNROLLED for (int i = 0; i < kLanes; ++i) result[i] = __builtin_fmaf(a[i], b[i], addend[i]);
  return result;
#else
  return a * b + addend;
#endif
}

// Sixteen bytes, in the form that `look_up_bytes` takes.
ALWAYS_INLINE Words repeat_table(const std::array<std::uint8_t, 16>& table) {
  const auto words = std::bit_cast<std::array<std::uint32_t, 4>>(table);
  Words repeated;
  UNROLLED for (int i = 0; i < kLanes; ++i) repeated[i] = words[i % 4];
  return repeated;
}

// Replaces each byte, which is below 16, by that entry of the table.
ALWAYS_INLINE Words look_up_bytes(Words table, Words indices) {
#ifdef INTRINSIC
  return Words(INTRINSIC(shuffle_epi8)(NativeInts(table), NativeInts(indices)));
#elif defined(BEDPLATE_NEON)
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
#else
  const auto entries = std::bit_cast<std::array<std::uint8_t, 16>>(table);
  auto bytes = std::bit_cast<std::array<std::uint8_t, 16>>(indices);
  for (std::uint8_t& byte : bytes) byte = entries[byte];
  return std::bit_cast<Words>(bytes);
#endif
}

// Takes each byte from `yes` where that byte of `flags` has this bit, and otherwise from `no`.
ALWAYS_INLINE Words select_bytes(Words flags, int bit, Words yes, Words no) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Words(_mm256_blendv_epi8(NativeInts(no), NativeInts(yes), NativeInts(flags << (7 - bit))));
#else
  const auto mask = std::int8_t(1 << bit);
  return Words((Octets(flags) & mask) != 0 ? Octets(yes) : Octets(no));
#endif
}

// Inverts each byte where that byte of `flags` has this bit.
ALWAYS_INLINE Words invert_bytes(Words flags, int bit, Words x) {
#if defined(__AVX512F__)
  const auto flagged = _mm512_test_epi8_mask(NativeInts(flags), _mm512_set1_epi8(std::int8_t(1 << bit)));
  return Words(_mm512_mask_sub_epi8(NativeInts(x), flagged, _mm512_set1_epi8(-1), NativeInts(x)));
#elif defined(__AVX2__)
  return x ^ Words(Octets(flags << (7 - bit)) < 0);  // a mask for each bit would take a register
#else
  const auto mask = std::int8_t(1 << bit);
  return x ^ Words((Octets(flags) & mask) == mask);
#endif
}

// Widens two signed bytes for each lane to int16.
ALWAYS_INLINE Words load_byte_pairs(const void* source) {
#ifdef INTRINSIC
  return Words(INTRINSIC(cvtepi8_epi16)(read<NativeShorts>(source)));
#elif defined(BEDPLATE_NEON)
  return Words(vmovl_s8(read<int8x8_t>(source)));
#else
  using Pairs = std::int8_t __attribute__((vector_size(2 * kLanes)));
  return Words(__builtin_convertvector(read<Pairs>(source), SignedHalfWords));
#endif
}

ALWAYS_INLINE Ints load_signed_bytes(const void* source) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source))));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
#elif defined(BEDPLATE_NEON)
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(std::bit_cast<std::uint32_t>(read<Bytes>(source))))));
#else
  return Ints(__builtin_convertvector(read<Bytes>(source), Words) << 24) >> 24;
#endif
}

// Both return `a` if it is NaN.
ALWAYS_INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }
ALWAYS_INLINE Floats min(Floats a, Floats b) { return b < a ? b : a; }
ALWAYS_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }
ALWAYS_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

ALWAYS_INLINE Floats square_root(Floats x) {
#ifdef INTRINSIC
  return INTRINSIC(sqrt_ps)(x);
#elif defined(BEDPLATE_NEON)
  return vsqrtq_f32(x);
#else
  UNROLLED for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

ALWAYS_INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLLED for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

template <int Distance, int... Lane>
ALWAYS_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, Lane...>) {
  return Floats{x[(Lane ^ Distance) % kLanes]...};
}

template <int Distance>
ALWAYS_INLINE Floats swap_lanes(Floats x) {
  return swap_lanes<Distance>(x, std::make_integer_sequence<int, kLanes>{});
}

template <int Distance = kLanes / 2, class Combine>
ALWAYS_INLINE float reduce(Floats x, Combine combine) {
  x = combine(x, swap_lanes<Distance>(x));
  if constexpr (Distance == 1) return x[0];
  else return reduce<Distance / 2>(x, combine);
}

ALWAYS_INLINE float sum_of(Floats x) { return reduce(x, [](Floats a, Floats b) { return a + b; }); }
ALWAYS_INLINE float max_of(Floats x) { return reduce(x, [](Floats a, Floats b) { return max(a, b); }); }

ALWAYS_INLINE Words widen(Shorts x) {
#ifdef INTRINSIC
  return Words(INTRINSIC(cvtepu16_epi32)(NativeShorts(x)));
#elif defined(BEDPLATE_NEON)
  return vmovl_u16(x);
#else
  return __builtin_convertvector(x, Words);
#endif
}

ALWAYS_INLINE Shorts low_halves(Words x) { return __builtin_convertvector(x, Shorts); }

// GCC would take the lanes out one by one.
ALWAYS_INLINE Bytes low_bytes(Words x) {
#if defined(__AVX512F__)
  return Bytes(_mm512_cvtepi32_epi8(NativeInts(x)));
#elif defined(__AVX2__)
  const __m256i in_halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  const __m256i joined = _mm256_permutevar8x32_epi32(in_halves, _mm256_set1_epi64x(4ll << 32));
  return Bytes(joined[0]);
#elif defined(BEDPLATE_NEON)
  return std::bit_cast<Bytes>(Words(vqtbl1q_u8(uint8x16_t(x), uint8x16_t(splat(0x0c080400u))))[0]);
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

ALWAYS_INLINE Floats from_float16(Shorts halves) {
#ifdef INTRINSIC
  return INTRINSIC(cvtph_ps)(NativeShorts(halves));
#elif defined(BEDPLATE_NEON)
  return vcvt_f32_f16(float16x4_t(halves));
#else
  const Words bits = widen(halves), size = bits & 0x7fff;
  const Words tiny = Words(to_floats(Ints(size)) * 0x1p-24f);
  const Words rebias = size >= 0x7c00 ? splat(224u << 23) : splat(112u << 23);
  return Floats((size < 0x400 ? tiny : (size << 13) + rebias) | (bits & 0x8000) << 16);
#endif
}

// Saturates, where torch would give infinity.
ALWAYS_INLINE Shorts to_float16(Floats x) {
  x = min(max(x, splat(-65504.f)), splat(65504.f));
#ifdef INTRINSIC
  return Shorts(INTRINSIC(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(BEDPLATE_NEON)
  return Shorts(vcvt_f16_f32(x));
#else
  const Words size = Words(abs(x));
  const Words tiny = Words(abs(x) + 0.5f) - Words(splat(0.5f));
  const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words half = x != x ? splat(0x7e00u) : abs(x) < 0x1p-14f ? tiny : normal;
  return low_halves(half | (Words(x) >> 16 & 0x8000));
#endif
}

ALWAYS_INLINE Shorts to_bfloat16(Floats x) {
  const Words rounded = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
  return low_halves(x != x ? splat(0x7fc0u) : rounded);
}

inline float to_float(BFloat16 x) { return std::bit_cast<float>(std::uint32_t{x.bits} << 16); }

ALWAYS_INLINE Floats load(const float* source, Size count = kLanes) {
  return read<Floats>(source, count);
}
ALWAYS_INLINE Floats load(const BFloat16* source, Size count = kLanes) {
  return Floats(widen(read<Shorts>(source, count)) << 16);
}
ALWAYS_INLINE Floats load(const Float16* source, Size count = kLanes) {
  return from_float16(read<Shorts>(source, count));
}

// With its sign moved, a Float8 is the top of a Float16 that is 256 times smaller.
ALWAYS_INLINE Floats load(const Float8* source, Size count = kLanes) {
  const Shorts bits = __builtin_convertvector(read<Bytes>(source, count), Shorts);
  return from_float16((bits + (bits & 0x80)) << 7) * 256.f;
}

// Takes what rounds to 448 or less. Adding and subtracting a large power of two rounds to the digits that are kept.
ALWAYS_INLINE void store(Float8* target, Floats x, Size count = kLanes) {
  const Floats rounder = Floats(Words(max(abs(x), splat(0x1p-6f))) & 0x7f800000) * 0x1p20f;
  const Words size = widen(to_float16((abs(x) + rounder - rounder) * 0x1p-8f)) >> 7;
  write(target, low_bytes((size & 0x7f) | (Words(x) >> 24 & 0x80)), count);
}

ALWAYS_INLINE void store(float* target, Floats x, Size count = kLanes) { write(target, x, count); }
ALWAYS_INLINE void store(BFloat16* target, Floats x, Size count = kLanes) {
  write(target, to_bfloat16(x), count);
}
ALWAYS_INLINE void store(Float16* target, Floats x, Size count = kLanes) {
  write(target, to_float16(x), count);
}

template <class From, class To>
void convert(const From* source, To* target, Size size) {
  for_vectors(size, [&](Size i, Size count) { store(target + i, load(source + i, count), count); });
}

// Calls visit with a value of the element's type.
template <class Visit>
void with_element(Element element, Visit visit) {
  switch (element) {
    case Element::float32: return visit(float{});
    case Element::bfloat16: return visit(BFloat16{});
    case Element::float16: return visit(Float16{});
  }
}

}  // namespace bedplate::BEDPLATE_LEVEL
