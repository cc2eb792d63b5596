// Zen 5's own way through an integer matrix, for several rows. Weights of 8 bits leave no room
// for the additions of zen5_tiles.h, and gain nothing here.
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
template <class Codec>
  requires std::is_same_v<Codec, Int16Pairs> || IsLowBits<Codec>
class Zen5Product<Codec> {
  using Word = zen5::Word;
  using Tile = zen5::Tile;
  static constexpr int kWidth = zen5::kWidth;
  static constexpr bool kHasBytes = IsGrouped<Codec>;
  static constexpr Size kRunWords = zen5::kRunWords<Codec>, kRowWords = zen5::kRowWords<Codec>;
  static constexpr Size kRunSteps = kHasBytes ? 1 : kRunWords, kChunkRuns = kHasBytes ? 8 : 1;
  static constexpr Size kChunkSteps = kChunkRuns * kRunSteps, kStepBytes = Codec::kUnits * kStrip * sizeof(Word);
  static constexpr Size kMostStrips = kTileWidth / kStrip, kPanelWords = kChunkRuns * kRunWords * kStrip;
  // With fewer rows of int16, memory sets the pace.
  static constexpr int kFewestRows = kHasBytes ? 3 : 48, kLowestTile = kHasBytes ? 3 : 7;
  // Up to here, looking codes up into a panel does not pay.
  static constexpr Size kMostStreamingRows = 24;

 public:
  static constexpr bool kExists = true;
  static bool suits(Size rows) { return rows >= kFewestRows && is_zen5_or_later(); }

  Zen5Product() = default;
  Zen5Product(Size most_rows, Size steps, Scratch& scratch)
      : steps_(steps),
        runs_(divide_up(steps, kRunSteps)),
        inputs_(scratch.take<Word>(most_rows * runs_ * kRowWords)),
        terms_(scratch.take<Words>(kMostStrips * kChunkRuns)),
        panel_(scratch.take<Word>(kHasBytes ? kMostStrips * kPanelWords : 0)) {}

  // Takes a staged row. They are kept as [chunk][tile][run][row], which is the order that they are read in.
  void place(const Word* staged, Size row, Size rows) {
    const Size passes = count_passes(rows);
    const Range tile = Range{0, rows}.part(((row + 1) * passes - 1) / rows, passes);
    for (Size run = 0; run < runs_; ++run, staged += kRunSteps * Codec::kParts) {
      const Size first = run / kChunkRuns * kChunkRuns, count = std::min(kChunkRuns, runs_ - first);
      const Size place = first * rows + tile.begin * count + (run - first) * tile.size() + row - tile.begin;
      Word* const out = inputs_ + place * kRowWords;
      const Size words = kHasBytes ? kRunWords : std::min(kRunWords, steps_ - run * kRunWords);
      std::memcpy(out, staged, sizeof(Word) * (kHasBytes ? kRowWords : words));
      if (is_paired(rows)) out[kRunWords] = (kHasBytes ? staged[kRunWords] : 0) - zen5::row_term<Codec>(staged, words);
    }
  }

  // `before` is called with each tile's rows, ahead of its first product.
  void multiply(Size rows, const std::byte* const* strips, Size count, float* sums, auto before) {
    const Size together = rows <= kMostStreamingRows ? kWidth : kMostStrips;
    for (Size first = 0; first < count; first += together) {
      for (Size start = 0; start < steps_; start += kChunkSteps) {
        multiply_chunk(rows, strips + first, std::min(together, count - first), start, sums + first * kStrip, [&](Range tile) {
          if (first == 0 && start == 0) before(tile);
        });
      }
    }
  }

 private:
  static bool is_paired(Size rows) { return !kHasBytes || rows > kMostStreamingRows; }
  static Size count_passes(Size rows) { return divide_up(rows, kHasBytes && rows > kMostStreamingRows ? 6 : 8); }

  void multiply_chunk(Size rows, const std::byte* const* strips, Size count, Size start, float* sums, auto before) {
    const Size steps = std::min(kChunkSteps, steps_ - start), runs = divide_up(steps, kRunSteps);
    const Size passes = count_passes(rows), tiles = divide_up(count, kWidth);
    const bool unpacks = kHasBytes && is_paired(rows);
    // Each pass over this chunk fetches its share of a later one. So does unpacking.
    const Size share = divide_up(steps * kStepBytes, passes + unpacks);
    const Size lead = std::min(steps_, kChunkSteps) * kStepBytes * (passes - 1 + unpacks) / (passes + unpacks) + kFewStreamsAheadBytes;
    Tile all[kMostStrips / kWidth];
    bool has_room[kMostStrips / kWidth];
    for (Size i = 0; i < tiles; ++i) {
      Tile& tile = all[i];
      tile.steps = steps, tile.terms = terms_ + i * kWidth * kChunkRuns, tile.continues = start > 0;
      tile.fetch_bytes = divide_up(share, kHasBytes ? steps : std::max<Size>(1, steps / zen5::kTurnWords));
      for (int v = 0; v < kWidth; ++v) {
        // An odd strip out is multiplied twice.
        const std::byte* const source = strips[std::min(i * kWidth + v, count - 1)] + start * kStepBytes;
        tile.weights[v] = reinterpret_cast<const Word*>(source), tile.fetched[v] = source + lead;
        if constexpr (kHasBytes) {
          if (!unpacks) continue;
          Word* const panel = panel_ + (i * kWidth + v) * kPanelWords;
          zen5::unpack<Codec>(tile, v, panel);
          tile.weights[v] = panel, tile.fetched[v] += share;
        }
      }
    }
    for (Size pass = 0; pass < passes; ++pass) {
      const Range own = Range{0, rows}.part(pass, passes);
      before(own);
      for (Size i = 0; i < tiles; ++i) {
        Tile& tile = all[i];
        tile.inputs = inputs_ + (start / kRunSteps * rows + own.begin * runs) * kRowWords;
        tile.sums = sums + own.begin * kTileWidth + i * kWidth * kStrip;
        with_height(own.size(), [&]<int Height>() {
          if constexpr (kHasBytes) {
            if constexpr (Height == 5 || Height == 6) {
              if (unpacks) return zen5::multiply_bytes<Int8, Height, true>(tile);
            }
            zen5::multiply_bytes<Codec, Height, false>(tile);
          } else {
            if (pass == 0) has_room[i] = zen5::multiply_int16<Height, true>(tile);
            else if (has_room[i]) zen5::multiply_int16<Height, false>(tile);
          }
        });
        if constexpr (!kHasBytes) {
          if (!has_room[i]) multiply_unpaired(tile, own.size());
        }
        for (const std::byte*& fetched : tile.fetched) fetched += share;
      }
    }
  }

  template <int Height = 8>
  static ALWAYS_INLINE void with_height(Size rows, auto visit) {
    if (rows == Height) visit.template operator()<Height>();
    else if constexpr (Height > kLowestTile) with_height<Height - 1>(rows, visit);
  }

  static void multiply_unpaired(const Tile& tile, Size rows) {
    for (Size row = 0; row < rows; row += kTileRows - 2) {
      const Product<Codec> product{
          .inputs = tile.inputs + row * kRowWords,
          .input_stride = kRowWords,
          .strips = tile.weights,
          .step_stride = kStrip,
          .steps = tile.steps,
          .prefetch_bytes = tile.fetched[0] - reinterpret_cast<const std::byte*>(tile.weights[0]),
          .prefetch_stride_bytes = tile.fetch_bytes / zen5::kTurnWords,
          .sums = tile.sums + row * kTileWidth,
          .sums_stride = kTileWidth,
          .continues = tile.continues,
      };
      BEDPLATE_LEVEL::multiply(product, std::min<Size>(kTileRows - 2, rows - row), kWidth);
    }
  }

  Size steps_ = 0, runs_ = 0;
  Word* inputs_ = nullptr;
  Words* terms_ = nullptr;
  Word* panel_ = nullptr;
};
#endif

}  // namespace bedplate::BEDPLATE_LEVEL
