// The tiles of zen5_product.h: up to eight rows times two strips, with the bits of product.h's.
//
// Zen 5 has four ports that add vectors, of which only two multiply. Winograd's inner product (1968) trades a
// multiplication for two additions:
//
//   a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1
//
// The last two terms belong to one row or one output, so many sums share them. Words come in threes, of which
// the first two are paired so. That keeps all the ports busy.
#pragma once

#include "../team.h"
#include "product.h"

namespace bedplate::BEDPLATE_LEVEL::zen5 {

using Word = std::uint32_t;

constexpr int kWidth = 2;
constexpr Word kOffsets = 0x80808080;

// A row's step ends in the sum to start from, and its scale.
constexpr Size kWords = Int8::kWords, kRowWords = Int8::kParts;

struct Tile {
  const Word* inputs;  // [step][row][kRowWords]
  const Word* weights[kWidth];
  Size steps;
  Words* terms;  // of the outputs, [step][kWidth]
  float* sums;   // [row][kTileWidth]
  bool continues;
  const std::byte* fetched[kWidth];  // where it prefetches from
  Size fetch_bytes;                  // for each step
};

// As assembly, because GCC would take all the additions first, and run out of registers.
ALWAYS_INLINE Words dot_paired(Words a0, Words a1, Words b0, Words b1, Words sums) {
  Words first, second;
  asm("vpaddb %3, %6, %1; vpaddb %4, %5, %2; vpdpbusd %2, %1, %0"
      : "+v"(sums), "=&v"(first), "=&v"(second)
      : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
  return sums;
}

// What pairing adds to the sums of a row's step.
inline Word row_term(const Word* inputs) {
  constexpr __mmask16 kBeginsPair = 0x1249;
  const auto first = Words(_mm512_maskz_loadu_epi32(kBeginsPair, inputs));
  const auto second = Words(_mm512_maskz_loadu_epi32(kBeginsPair, inputs + 1));
  // Made unsigned, the second byte is 128 too large. And the first meets a weight with no offset to cancel.
  const Words sums = dot_quads(second ^ kOffsets, first, Words{}) - 2 * dot_quads(splat(kOffsets), first, Words{});
  return std::bit_cast<Word>(reduce(Floats(sums), [](Floats a, Floats b) { return Floats(Words(a) + Words(b)); }));
}

// Prefetches so many bytes of each stream, and moves past them.
template <int Count>
ALWAYS_INLINE void fetch(const std::byte* (&streams)[Count], Size bytes) {
  Size i = 0;
  do UNROLLED for (const std::byte* stream : streams) __builtin_prefetch(stream + i, 0, 2);
  while ((i += kCacheLine) < bytes);
  UNROLLED for (const std::byte*& stream : streams) stream += bytes;
}

// Looks up one strip's codes for paired tiles. They get the bytes of `Int8`, but the first of a pair is signed.
template <IsLowBits Codec>
__attribute__((noinline)) void unpack(const Tile& tile, int strip, Word* panel) {
  const Word* codes = tile.weights[strip];
  const std::byte* fetched[] = {tile.fetched[strip]};
  const Size fetch_bytes = tile.fetch_bytes;
  Words* terms = tile.terms + strip;
  for (Size left = tile.steps; left; --left, codes += Codec::kUnits * kStrip, terms += kWidth) {
    fetch(fetched, fetch_bytes);
    Words lines[Codec::kUnits], previous{}, sums{};
    UNROLLED for (int i = 0; i < Codec::kUnits; ++i) lines[i] = read<Words>(codes + i * kStrip);
    UNROLLED for (int word = 0; word < Int8::kWords; ++word, panel += kStrip) {
      Words bytes = Codec::look_up(word, [&](int i) { return lines[i]; });
      if (word % 3 == 0 && word + 3 <= Int8::kWords) bytes ^= kOffsets;
      if (word % 3 == 1) sums = dot_quads(bytes, previous, sums);
      write(panel, previous = bytes);
    }
    *terms = -sums;
  }
}

template <class Codec>
ALWAYS_INLINE void load_word(const Word* const (&strips)[kWidth], int word, Words (&weights)[kWidth]) {
  UNROLLED for (int v = 0; v < kWidth; ++v) {
    if constexpr (IsLowBits<Codec>) weights[v] = Codec::load(strips[v], 0, word);
    else weights[v] = read_again(strips[v] + word * kStrip);
  }
}

template <int Height>
ALWAYS_INLINE void add_word(const Word* inputs, const Words (&b)[kWidth], Words (&sums)[Height][kWidth]) {
  UNROLLED for (int r = 0; r < Height; ++r) {
    const Words a = load_splat(inputs + r * kRowWords);
    UNROLLED for (int v = 0; v < kWidth; ++v) sums[r][v] = dot_quads(b[v], a, sums[r][v]);
  }
}

template <int Height>
ALWAYS_INLINE void add_pair(const Word* inputs, const Words (&b0)[kWidth], const Words (&b1)[kWidth],
                            Words (&sums)[Height][kWidth]) {
  UNROLLED for (int r = 0; r < Height; ++r) {
    const Words a0 = load_splat(inputs + r * kRowWords), a1 = load_splat(inputs + r * kRowWords + 1);
    UNROLLED for (int v = 0; v < kWidth; ++v) sums[r][v] = dot_paired(a0, a1, b0[v], b1[v], sums[r][v]);
  }
}

// A paired tile takes the panel that `unpack` left. The others look the codes up as they go.
template <IsGrouped Codec, int Height, bool Paired>
__attribute__((noinline)) void multiply_bytes(const Tile& tile) {
  constexpr bool kHasRoom = Height <= 6;  // for the floats, in registers
  constexpr int kPairedWords = Paired ? kWords / 3 * 3 : 0;
  const Word *inputs = tile.inputs, *strips[] = {tile.weights[0], tile.weights[1]};
  const std::byte* fetched[] = {tile.fetched[0], tile.fetched[1]};
  const Size fetch_bytes = tile.fetch_bytes;
  const Words* terms = tile.terms;
  float* out = tile.sums;
  Floats totals[Height][kWidth];
  UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < kWidth; ++v) {
    float* const total = out + r * kTileWidth + v * kLanes;
    if constexpr (kHasRoom) totals[r][v] = tile.continues ? load(total) : Floats{};
    else if (!tile.continues) store(total, Floats{});
  }
  for (Size left = tile.steps; left; --left, terms += kWidth) {
    fetch(fetched, fetch_bytes);
    Words sums[Height][kWidth], b0[kWidth], b1[kWidth];
    UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < kWidth; ++v) {
      const Word* const start = inputs + r * kRowWords + kWords;
      sums[r][v] = Paired ? splat(*start) + terms[v] : splat(*start);
    }
    UNROLLED for (int word = 0; word < kWords; ++word) {
      if (word < kPairedWords && word % 3 == 1) continue;
      load_word<Codec>(strips, word, b0);
      if (word < kPairedWords && word % 3 == 0) {
        load_word<Codec>(strips, word + 1, b1);
        add_pair(inputs + word, b0, b1, sums);
      } else {
        add_word(inputs + word, b0, sums);
      }
    }
    if constexpr (!kHasRoom) advance(out, 0);  // or GCC keeps a second copy of the floats on the stack
    UNROLLED for (int r = 0; r < Height; ++r) {
      const Floats scale = Floats(load_splat(inputs + r * kRowWords + kWords + 1));
      UNROLLED for (int v = 0; v < kWidth; ++v) {
        float* const total = out + r * kTileWidth + v * kLanes;
        if constexpr (kHasRoom) totals[r][v] = multiply_add(to_floats(Ints(sums[r][v])), scale, totals[r][v]);
        else store(total, multiply_add(to_floats(Ints(sums[r][v])), scale, load(total)));
      }
    }
    advance(inputs, Height * kRowWords);
    UNROLLED for (const Word*& strip : strips) advance(strip, Codec::kUnits * kStrip);
  }
  UNROLLED for (int r = 0; r < Height; ++r) UNROLLED for (int v = 0; v < kWidth; ++v) {
    if constexpr (kHasRoom) store(out + r * kTileWidth + v * kLanes, totals[r][v]);
  }
}

}  // namespace bedplate::BEDPLATE_LEVEL::zen5
