// Putting a published matrix's codes and scales into strips, and reading rows out of them.
#pragma once

#include "coded.h"

namespace bedplate::BEDPLATE_LEVEL {

using Sixteen = std::uint32_t __attribute__((vector_size(16)));

// Adds a plane's bits to the codes of one row, or with `place` 0, starts them.
template <int Bits>
void add_plane(const SourcePlane& plane, Size row, Size blocks, int place, std::uint8_t* __restrict codes) {
  constexpr int kRuns = 8 / Bits;
  constexpr std::uint8_t kMask = (1 << Bits) - 1;
  // Whole bytes are in order whatever the span.
  const Size size = plane.bytes.size, span = Bits == 8 ? size : plane.span, stride = plane.bytes.block_stride;
  const std::uint8_t* __restrict bytes = plane.bytes.at(row, 0);
  if (span % sizeof(Sixteen) == 0) {
    for (; blocks; --blocks, bytes += stride) {
      for (Size i = 0, in_span = 0; i < size; i += sizeof(Sixteen), codes += sizeof(Sixteen)) {
        const Sixteen piece = read<Sixteen>(bytes + i);
        UNROLLED for (int run = 0; run < kRuns; ++run) {
          const Sixteen bits = piece >> run * Bits & kMask * 0x01010101u;
          write(codes + run * span, place ? read<Sixteen>(codes + run * span) | bits << place : bits);
        }
        if ((in_span += sizeof(Sixteen)) == span) in_span = 0, codes += (kRuns - 1) * span;
      }
    }
    return;
  }
  if (!place) std::memset(codes, 0, blocks * size * kRuns);
  const auto add_bytes = [&](Size width) __attribute__((always_inline)) {
    for (; blocks; --blocks, bytes += stride) {
      for (Size start = 0; start < size; start += width) {
        UNROLLED for (int run = 0; run < kRuns; ++run) {
          for (Size i = 0; i < width; ++i) *codes++ |= (bytes[start + i] >> run * Bits & kMask) << place;
        }
      }
    }
  };
  if (span == 1) add_bytes(1);  // apart, so that it is vectorised
  else add_bytes(span);
}

class StripPacker {
 public:
  StripPacker(const PackCodes& call, Scratch& scratch)
      : call_(call),
        coding_(*call.matrix.coding),
        blocks_(coding_.columns / coding_.block),
        // The extra line keeps rows of a round size from sharing a set of the cache.
        stride_(coding_.columns + kCacheLine),
        codes_(scratch.take<std::uint8_t>(kStrip * stride_)) {}

  // The rows that pad the last strip are zeros.
  void pack(Size index) {
    std::byte* const strip = call_.matrix.strip(index);
    const Range rows{index * kStrip, std::min((index + 1) * kStrip, call_.matrix.outputs)};
    if (rows.size() < kStrip) std::memset(strip, 0, coding_.strip_bytes()), std::memset(codes_, 0, kStrip * stride_);
    for (Size row = rows.begin; row < rows.end; ++row) unpack_row(row, codes_ + row % kStrip * stride_);
    with_codes(coding_.form, [&]<class Codes>(Codes) { write_codes<Codes>(strip); });

    const Size groups = coding_.block / group_of(coding_.form);
    with_element(coding_.element, [&]<class T>(T) {
      write_factor<T>(call_.scales, rows, 1, strip);
      if (coding_.offsets) write_factor<T>(call_.offsets, rows, 1, strip + coding_.offsets);
    });
    if (coding_.subscales) write_factor<std::int8_t>(call_.subscales, rows, groups, strip + coding_.subscales);
    if (coding_.zeros) write_factor<std::int8_t>(call_.zeros, rows, groups, strip + coding_.zeros);
    if (coding_.suboffsets) write_factor<std::int8_t>(call_.suboffsets, rows, groups, strip + coding_.suboffsets);
  }

 private:
  void unpack_row(Size row, std::uint8_t* codes) const {
    int place = 0;
    for (const SourcePlane& plane : call_.planes) {
      if (plane.bits == 1) add_plane<1>(plane, row, blocks_, place, codes);
      else if (plane.bits == 2) add_plane<2>(plane, row, blocks_, place, codes);
      else if (plane.bits == 4) add_plane<4>(plane, row, blocks_, place, codes);
      else add_plane<8>(plane, row, blocks_, place, codes);
      place += plane.bits;
    }
  }

  template <class Codes>
  void write_codes(std::byte* strip) const {
    const Coding coding = coding_;
    const Size stride = stride_;
    const std::uint32_t flip = call_.flip * 0x01010101u;
    const std::uint8_t* codes = codes_;
    for (Size block = 0, blocks = blocks_; block < blocks; ++block) {
      std::byte* lines = strip + block * coding.block_bytes + coding.codes;
      for (Size done = 0; done < coding.block; done += Coding::kStep) {
        for (Size lane = 0; lane < kStrip; lane += 4) {
          write_plane<Codes::kLow, 0>(codes + lane * stride, stride, flip, lines + 4 * lane);
          if constexpr (Codes::kHigh) {
            std::byte* const high_lines = lines + Codes::kLow * Coding::kLineBytes;
            write_plane<Codes::kHigh, Codes::kLow>(codes + lane * stride, stride, 0, high_lines + 4 * lane);
          }
        }
        codes += Coding::kStep, lines += Codes::kBits * Coding::kLineBytes;
      }
    }
  }

  // The reverse of `plane_word`, for one step of four outputs.
  template <int Bits, int Place>
  static ALWAYS_INLINE void write_plane(const std::uint8_t* codes, Size stride, std::uint32_t flip, std::byte* lines) {
    constexpr std::uint32_t kMask = ((1u << Bits) - 1) * 0x01010101u;
    constexpr int kHalves = Bits == 8 ? 2 : 1;
    Sixteen units[Bits] = {};
    UNROLLED for (int half = 0; half < kHalves; ++half) {
      Sixteen words[4];
      UNROLLED for (int row = 0; row < 4; ++row) {
        const std::uint8_t* const own = codes + row * stride;
        words[row] = read<Sixteen>(own + half * sizeof(Sixteen)) >> Place & kMask;
        // Words w and w + 4 share a line, four bits apart.
        if constexpr (kHalves == 1) words[row] |= (read<Sixteen>(own + sizeof(Sixteen)) >> Place & kMask) << 4;
      }
      transpose(words);
      UNROLLED for (int i = 0; i < 4; ++i) units[(4 * half + i) % Bits] |= words[i] << i / Bits * Bits;
    }
    UNROLLED for (int line = 0; line < Bits; ++line) write(lines + line * Coding::kLineBytes, units[line] ^ flip);
  }

  static ALWAYS_INLINE void transpose(Sixteen (&x)[4]) {
    UNROLLED for (int round = 0; round < 2; ++round) {
      const Sixteen a = x[0], b = x[1], c = x[2], d = x[3];
      x[0] = Sixteen{a[0], c[0], a[1], c[1]}, x[1] = Sixteen{a[2], c[2], a[3], c[3]};
      x[2] = Sixteen{b[0], d[0], b[1], d[1]}, x[3] = Sixteen{b[2], d[2], b[3], d[3]};
    }
  }

  // A source with fewer than `count` entries in a block repeats each.
  template <class T>
  void write_factor(SourceBlocks source, Range rows, Size count, std::byte* target) const {
    const int repeats = std::countr_zero(std::uint64_t(count * sizeof(T) / source.size));
    const Size block_bytes = coding_.block_bytes;
    for (Size block = 0, blocks = blocks_; block < blocks; ++block, target += block_bytes) {
      for (Size i = 0; i < count; ++i) {
        const std::uint8_t* entry = source.at(rows.begin, block) + (i >> repeats) * sizeof(T);
        std::byte* const line = target + i * kStrip * sizeof(T);
        UNROLLED for (Size lane = 0; lane < kStrip; ++lane) {
          if (lane < rows.size()) std::memcpy(line + lane * sizeof(T), entry + lane * source.row_stride, sizeof(T));
        }
      }
    }
  }

  const PackCodes& call_;
  const Coding& coding_;
  const Size blocks_, stride_;
  std::uint8_t* const codes_;
};

inline void reserve(const PackCodes& call, Scratch& scratch) { StripPacker(call, scratch); }

inline void run(const PackCodes& call, Thread& thread) {
  Scratch scratch(thread.scratch);
  StripPacker packer(call, scratch);
  const Range strips = thread.share(call.matrix.strips());
  for (Size strip = strips.begin; strip < strips.end; ++strip) packer.pack(strip);
}

// One output of a coded matrix, on its way out.
class CodedRow {
 public:
  CodedRow(const Matrix& matrix, Scratch& scratch)
      : matrix_(matrix), stored_(scratch.take<float>(matrix.coding->columns)) {}

  void unpack(Size row, float* out) {
    const Coding& coding = *matrix_.coding;
    with_codes(coding.form, [&]<class Codes>(Codes) { decode<Codes>(row); });
    for (Size i = 0; i < matrix_.inputs; ++i) out[i] = stored_[coding.positions ? coding.positions[i] : i];
  }

 private:
  template <class Codes>
  void decode(Size row) {
    constexpr int kWords = kStepWords / Codes::kGroups;
    const Coding& coding = *matrix_.coding;
    const Size lane = row % kLanes;
    CodeReader<Codes, 1> reader(coding, {Column{matrix_.strip(row / kStrip), row % kStrip - lane}}, coding.zero);
    float* out = stored_;
    reader.template for_groups<true>({0, coding.steps()}, [&](Size, int group, auto scales, auto offsets) {
      for (int word = group * kWords; word < (group + 1) * kWords; ++word) {
        const Words bytes = reader.word(0, word);
        for (int i = 0; i < 4; ++i) {
          const float level = Codes::kForm == Form::float8 ? float8_at(bytes, i)[lane] * kFloat8Gain
                                                           : int(bytes[lane] >> 8 * i & 0xff) - coding.zero;
          *out++ = level * scales[0][lane] + offsets[0][lane];
        }
      }
    });
  }

  const Matrix matrix_;
  float* const stored_;
};

}  // namespace bedplate::BEDPLATE_LEVEL
