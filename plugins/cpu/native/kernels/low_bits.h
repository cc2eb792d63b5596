// The formats of 4 to 6 bits: those of `Int8`, with fewer values for a byte.
//
// Rotated weights are close to normally distributed, so one table of levels serves a whole row, and
// the integer sums need no scale but the inputs'.
#pragma once

#include "quantised.h"

namespace bedplate::BEDPLATE_LEVEL {

// Where zen5_tiles.h may add a weight to an input, both are kept small enough for that. `amx` has the same bits.
#ifdef __AVX512VNNI__
constexpr bool kLeavesHeadroom = true;
#else
constexpr bool kLeavesHeadroom = false;
#endif

// A step's first eight units hold the low four bits of each code: four inputs in their bytes' low
// halves, and the next four in the high ones. Each further bit has two units, in which inputs 4w to
// 4w + 3 are bit w % 8 of unit w / 8.
template <int Bits>
struct LowBits : Int8 {
  static constexpr int kUnits = 2 * Bits;

  static float stage(const float* x, Size size, Input* inputs) {
    return Int8::stage(x, size, inputs, kLeavesHeadroom ? 127 - kTop : 127);
  }

  __attribute__((noinline)) static float encode(const float* x, Size size, Unit* units) {
    const float scale = choose_scale(x, size);
    const Floats gain = splat(2 / scale);
    for (Size start = 0; start < size; start += kQuantBlock, units += kUnits) {
      Block block = load_block(x + start, size - start);
      hadamard(block);
      std::uint8_t codes[kQuantBlock];
      UNROLLED for (int v = 0; v < kBlockVectors; ++v) {
        const Floats halves = min(max(multiply_add(block[v], gain, splat(127.5f)), Floats{}), splat(255.f));
        write(codes + v * kLanes, low_bytes(Words(halves + kRounder)));
      }
      for (std::uint8_t& code : codes) code = kNearest[code];
      const auto words = std::bit_cast<std::array<Unit, kQuantBlock / 4>>(codes);
      std::fill_n(units, kUnits, 0);
      UNROLLED for (int word = 0; word < kQuantBlock / 4; ++word) {
        units[word / 2] |= (words[word] & 0x0f0f0f0f) << word % 2 * 4;
        UNROLLED for (int bit = 4; bit < Bits; ++bit) {
          units[unit_of(word, bit)] |= (words[word] >> bit & 0x01010101) << word % 8;
        }
      }
    }
    return scale / kQuantBlock;
  }

  static void decode(const Unit* units, Size size, float* x) {
    for (Size start = 0; start < size; start += kQuantBlock, units += kUnits) {
      std::array<Unit, kQuantBlock / 4> words;
      UNROLLED for (int word = 0; word < kQuantBlock / 4; ++word) {
        words[word] = units[word / 2] >> word % 2 * 4 & 0x0f0f0f0f;
        UNROLLED for (int bit = 4; bit < Bits; ++bit) {
          words[word] |= (units[unit_of(word, bit)] >> word % 8 & 0x01010101) << bit;
        }
      }
      const auto codes = std::bit_cast<std::array<std::uint8_t, kQuantBlock>>(words);
      Block block;
      for (int i = 0; i < kQuantBlock; ++i) block[i / kLanes][i % kLanes] = level_of(Bits, codes[i]);
      hadamard(block);
      std::memcpy(x + start, &block, std::min(kQuantBlock, size - start) * sizeof(float));
    }
  }

  static ALWAYS_INLINE Words load(const Unit* block, int group, int word) {
    return look_up(group * kWords + word, [block](int index) { return read_again(block + index * kStrip); });
  }

  // Returns the bytes that `Int8` would have stored for a word of a step, given a reader of its units.
  template <class Read>
  static ALWAYS_INLINE Words look_up(int word, Read unit) {
    const Words both = unit(word / 2), low = (word % 2 ? both >> 4 : both) & 0x0f0f0f0f;
    Words bytes = look_up_bytes(repeat_table(kBytes<0>), low);
    if constexpr (Bits == 6) {
      bytes = select_bytes(unit(unit_of(word, 4)), word % 8, look_up_bytes(repeat_table(kBytes<16>), low), bytes);
    }
    if constexpr (Bits > 4) bytes = invert_bytes(unit(unit_of(word, Bits - 1)), word % 8, bytes);
    return bytes;
  }

 private:
  static constexpr float kTop = level_of(Bits, (1 << (Bits - 1)) - 1);

  static constexpr int unit_of(int word, int bit) { return 2 * bit + word / 8; }

  template <int First>
  static constexpr auto kBytes = [] {
    std::array<std::uint8_t, 16> bytes{};
    for (int i = 0; i < 16; ++i) bytes[i] = 128 + level_of(Bits, First + i);
    return bytes;
  }();

  // The code for each half of a unit, from -64 on.
  static constexpr auto kNearest = [] {
    std::array<std::uint8_t, 256> codes{};
    for (int half = 0; half < 256; ++half) {
      const auto distance = [half](int code) {
        const int quarters = 2 * half - 255 - 4 * level_of(Bits, code);
        return quarters * quarters;
      };
      for (int code = 1; code < 1 << Bits; ++code) {
        if (distance(code) < distance(codes[half])) codes[half] = code;
      }
    }
    return codes;
  }();

  // The scale that suits normal values, unless a few blocks have so much of the row that clipping them
  // would cost more than coarser levels do. Newton's method finds where the two balance.
  static float choose_scale(const float* x, Size size) {
    constexpr float kCoarsening = 0.25f / (1 << 2 * Bits);
    Floats peaks = splat(kLeastScale), squares{};
    for_vectors(size, [&](Size i, Size n) { peaks = larger(peaks, abs(read<Floats>(x + i, n))); });
    const float peak = largest_of(peaks), gain = 1 / peak;
    for_vectors(size, [&](Size i, Size n) {
      const Floats relative = read<Floats>(x + i, n) * gain;
      squares = multiply_add(relative, relative, squares);
    });
    const float deviation = peak * std::sqrt(sum_of(squares) / divide_up(size, kQuantBlock));
    float top = std::max(deviation * (kTop / deviation_of(Bits)), kLeastScale);
    for (int round = 0; round < 4; ++round) {
      Floats sums{}, counts{};
      for (Size start = 0; start < size; start += kQuantBlock) {
        Block block = load_block(x + start, size - start);
        hadamard(block);
        UNROLLED for (const Floats& values : block) {
          sums += abs(values) > top ? abs(values) : Floats{};
          counts += abs(values) > top ? splat(1.f) : Floats{};
        }
      }
      const float balanced = sum_of(sums) / (sum_of(counts) + kCoarsening * round_up(size, kQuantBlock));
      if (!(balanced > 1.05f * top)) break;
      top = balanced;
    }
    return top / kTop;
  }
};

template <class Codec>
concept IsLowBits = std::derived_from<Codec, Int8> && Codec::kUnits < Int8::kUnits;

// Those bytes in a panel, for products of so many rows that looking each up once pays.
struct Unpacked : Int8 {
  static constexpr int kFewestRows = 3, kFetches = 8;
  static constexpr Size kSteps = 4, kStripUnits = kSteps * kUnits * kStrip;

  // Meanwhile it prefetches so many bytes for each step, from `ahead` on.
  template <class Codec>
  __attribute__((noinline)) static void fill(const Unit* strip, Size steps, Size ahead, Size fetched_bytes, Unit* panel) {
    for (auto next = std::uintptr_t(strip) + ahead; steps; --steps, next += fetched_bytes) {
      for (Size i = 0; i < fetched_bytes; i += 4 * kStrip) __builtin_prefetch(reinterpret_cast<void*>(next + i), 0, 2);
      for (int lane = 0; lane < kStrip; lane += kLanes) {
        Unit lines[Codec::kUnits * kLanes];
        UNROLLED for (int i = 0; i < Codec::kUnits; ++i) write(lines + i * kLanes, read<Words>(strip + i * kStrip + lane));
        UNROLLED for (int word = 0; word < kUnits; ++word) {
          write(panel + word * kStrip + lane, Codec::look_up(word, [&](int i) { return read<Words>(lines + i * kLanes); }));
        }
      }
      strip += Codec::kUnits * kStrip, panel += kUnits * kStrip;
    }
  }
};

// Calls visit with a value of the format's codec.
template <class Visit>
void with_codec(Format format, Visit visit) {
  switch (format) {
    case Format::float32: return visit(Plain<float>{});
    case Format::bfloat16: return visit(BFloat16Codec{});
    case Format::float16: return visit(Plain<Float16>{});
    case Format::int16: return visit(Int16Pairs{});
    case Format::int8: return visit(Int8{});
    case Format::int6: return visit(LowBits<6>{});
    case Format::int5: return visit(LowBits<5>{});
    case Format::int4: return visit(LowBits<4>{});
    case Format::grouped4: return visit(Grouped4{});
    case Format::coded: return;  // it has a codec for each form
  }
}

}  // namespace bedplate::BEDPLATE_LEVEL
