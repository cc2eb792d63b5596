// Zen 5's own way through a matrix of 4 to 6 bits, for several rows. The other formats would lose
// precision by leaving room for the additions of zen5_tiles.h.
#pragma once

#include "product.h"

#if defined(__AVX512VNNI__) && !defined(BEDPLATE_AMX)
#define BEDPLATE_ZEN5
#include "zen5_tiles.h"
#endif

namespace bedplate::BEDPLATE_LEVEL {

template <class Codec>
struct Zen5Product {
  static constexpr bool kExists = false;
  static bool suits(Size) { return false; }
};

#ifdef BEDPLATE_ZEN5
// A chunk is the steps that every row meets before the next, while their weights are in a near cache.
template <IsLowBits Codec>
class Zen5Product<Codec> {
  using Word = zen5::Word;
  using Tile = zen5::Tile;
  static constexpr int kWidth = zen5::kWidth;
  static constexpr Size kRowWords = zen5::kRowWords, kChunkSteps = 8, kStepBytes = Codec::kUnits * kStrip * sizeof(Word);
  static constexpr Size kMostStrips = kTileWidth / kStrip, kPanelWords = kChunkSteps * zen5::kWords * kStrip;
  static constexpr int kFewestRows = 3;
  // Up to here, looking codes up into a panel does not pay.
  static constexpr Size kMostStreamingRows = 24;

 public:
  static constexpr bool kExists = true;
  static bool suits(Size rows) { return rows >= kFewestRows && is_zen5_or_later(); }

  Zen5Product() = default;
  Zen5Product(Size most_rows, Size steps, Scratch& scratch)
      : steps_(steps),
        inputs_(scratch.take<Word>(most_rows * steps * kRowWords)),
        terms_(scratch.take<Words>(kMostStrips * kChunkSteps)),
        panel_(scratch.take<Word>(kMostStrips * kPanelWords)) {}

  // Takes a staged row. They are kept as [chunk][tile][step][row], which is the order that they are read in.
  void place(const Word* staged, Size row, Size rows) {
    const Size passes = count_passes(rows);
    const Range tile = Range{0, rows}.part(((row + 1) * passes - 1) / rows, passes);
    for (Size step = 0; step < steps_; ++step, staged += kRowWords) {
      const Size first = step / kChunkSteps * kChunkSteps, count = std::min(kChunkSteps, steps_ - first);
      const Size place = first * rows + tile.begin * count + (step - first) * tile.size() + row - tile.begin;
      Word* const out = inputs_ + place * kRowWords;
      std::memcpy(out, staged, sizeof(Word) * kRowWords);
      if (is_paired(rows)) out[zen5::kWords] -= zen5::row_term(staged);
    }
  }

  // `before` is called with each tile's rows, ahead of its first product.
  void multiply(Size rows, const std::byte* const* strips, Size count, float* sums, auto before) {
    const Size together = is_paired(rows) ? kMostStrips : kWidth;
    for (Size first = 0; first < count; first += together) {
      for (Size start = 0; start < steps_; start += kChunkSteps) {
        multiply_chunk(rows, strips + first, std::min(together, count - first), start, sums + first * kStrip, [&](Range tile) {
          if (first == 0 && start == 0) before(tile);
        });
      }
    }
  }

 private:
  static bool is_paired(Size rows) { return rows > kMostStreamingRows; }
  static Size count_passes(Size rows) { return divide_up(rows, is_paired(rows) ? 6 : 8); }

  void multiply_chunk(Size rows, const std::byte* const* strips, Size count, Size start, float* sums, auto before) {
    const Size steps = std::min(kChunkSteps, steps_ - start);
    const Size passes = count_passes(rows), tiles = divide_up(count, kWidth);
    const bool unpacks = is_paired(rows);
    // Each pass over this chunk fetches its share of a later one. So does unpacking.
    const Size share = divide_up(steps * kStepBytes, passes + unpacks);
    const Size lead = std::min(steps_, kChunkSteps) * kStepBytes * (passes - 1 + unpacks) / (passes + unpacks) + kFewStreamsAheadBytes;
    Tile all[kMostStrips / kWidth];
    for (Size i = 0; i < tiles; ++i) {
      Tile& tile = all[i];
      tile.steps = steps, tile.terms = terms_ + i * kWidth * kChunkSteps, tile.continues = start > 0;
      tile.fetch_bytes = divide_up(share, steps);
      for (int v = 0; v < kWidth; ++v) {
        // An odd strip out is multiplied twice.
        const std::byte* const source = strips[std::min(i * kWidth + v, count - 1)] + start * kStepBytes;
        tile.weights[v] = reinterpret_cast<const Word*>(source), tile.fetched[v] = source + lead;
        if (!unpacks) continue;
        Word* const panel = panel_ + (i * kWidth + v) * kPanelWords;
        zen5::unpack<Codec>(tile, v, panel);
        tile.weights[v] = panel, tile.fetched[v] += share;
      }
    }
    for (Size pass = 0; pass < passes; ++pass) {
      const Range own = Range{0, rows}.part(pass, passes);
      before(own);
      for (Size i = 0; i < tiles; ++i) {
        Tile& tile = all[i];
        tile.inputs = inputs_ + (start * rows + own.begin * steps) * kRowWords;
        tile.sums = sums + own.begin * kTileWidth + i * kWidth * kStrip;
        with_height(own.size(), [&]<int Height>() {
          if constexpr (Height == 5 || Height == 6) {
            if (unpacks) return zen5::multiply_bytes<Int8, Height, true>(tile);
          }
          zen5::multiply_bytes<Codec, Height, false>(tile);
        });
        for (const std::byte*& fetched : tile.fetched) fetched += share;
      }
    }
  }

  template <int Height = 8>
  static ALWAYS_INLINE void with_height(Size rows, auto visit) {
    if (rows == Height) visit.template operator()<Height>();
    else if constexpr (Height > kFewestRows) with_height<Height - 1>(rows, visit);
  }

  Size steps_ = 0;
  Word* inputs_ = nullptr;
  Words* terms_ = nullptr;
  Word* panel_ = nullptr;
};
#endif

}  // namespace bedplate::BEDPLATE_LEVEL
