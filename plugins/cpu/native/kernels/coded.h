// Reading a coded matrix: each form's codes, and the scales and offsets that go with them.
#pragma once

#include <array>

#include "../team.h"
#include "functions.h"

namespace bedplate::BEDPLATE_LEVEL {

constexpr int kStepWords = Coding::kStep / 4;

// A word of one plane, with each of its four codes moved up to `Place`.
template <int Bits, int Place>
ALWAYS_INLINE Words plane_word(const std::byte* lines, int word) {
  if constexpr (Bits == 8) return read<Words>(lines + word * Coding::kLineBytes);
  const Words line = read<Words>(lines + word % Bits * Coding::kLineBytes);
  const int down = word / Bits * Bits - Place;
  return (down < 0 ? line << -down : line >> down) & (((1u << Bits) - 1) << Place) * 0x01010101u;
}

// `word` gives four inputs of each output as unsigned bytes, whose middle is `centre_of` the form.
template <Form F>
struct CodesOf {
  static constexpr Form kForm = F;
  static constexpr int kBits = bits_of(F), kGroups = Coding::kStep / group_of(F);
  static constexpr int kLow = std::bit_floor(unsigned{kBits}), kHigh = kBits - kLow;

  static ALWAYS_INLINE Words word(const std::byte* lines, int index, Words table) {
    Words codes = plane_word<kLow, 0>(lines, index);
    if constexpr (kHigh) codes |= plane_word<kHigh, kLow>(lines + kLow * Coding::kLineBytes, index);
    return F == Form::table4 ? look_up_bytes(table, codes) : codes;
  }
};

template <class Visit>
void with_codes(Form form, Visit visit) {
  switch (form) {
    case Form::bits2: return visit(CodesOf<Form::bits2>{});
    case Form::bits3: return visit(CodesOf<Form::bits3>{});
    case Form::bits4: return visit(CodesOf<Form::bits4>{});
    case Form::table4: return visit(CodesOf<Form::table4>{});
    case Form::bits5: return visit(CodesOf<Form::bits5>{});
    case Form::bits6: return visit(CodesOf<Form::bits6>{});
    case Form::bits8: return visit(CodesOf<Form::bits8>{});
    case Form::float8: return visit(CodesOf<Form::float8>{});
  }
}

// One of each lane's four e4m3 bytes. No float on the way is denormal, since those are slow.
ALWAYS_INLINE Floats float8_at(Words bytes, int index) {
  constexpr std::uint32_t kBias = 112u << 23;  // 8 less than e4m3's, so the result is 256 times too small
  const Words top = bytes << (24 - 8 * index);
  const Floats if_normal = Floats((top >> 4 & 0x07f00000) | kBias);
  const Floats size = min(if_normal, multiply_add(if_normal, splat(2.f), splat(-0x1p-14f)));
  return Floats(Words(size) | (top & 0x80000000));
}
constexpr float kFloat8Gain = 256;

// The outputs of one vector.
struct Column {
  const std::byte* strip;
  Size lane;
};

// Walks down some columns of a coded matrix together.
template <class Codes, std::size_t Width>
class CodeReader {
 public:
  using Vectors = std::array<Floats, Width>;

  // A value is `(byte - centre) * scale + offset`, where the byte is what `word` gives.
  ALWAYS_INLINE CodeReader(const Coding& coding, const std::array<Column, Width>& columns, int centre)
      : coding_(coding), columns_(columns), shift_(centre - coding.zero), table_(repeat_table(coding.table)) {}

  // Calls visit(step, group of the step, scales, offsets) for each group, and `word` reads its step.
  template <bool HasOffsets, class Visit>
  ALWAYS_INLINE void for_groups(Range steps, Visit visit) {
    const Coding coding = coding_;  // a copy, which no store can be thought to change
    const Size block_steps = coding.block / Coding::kStep;
    Size block = steps.begin / block_steps * coding.block_bytes, inner = steps.begin % block_steps;
    for (Size step = steps.begin; step < steps.end; block += coding.block_bytes, inner = 0) {
      Vectors block_scales = floats_at(coding.element, block), block_offsets{};
      if (HasOffsets && coding.offsets) block_offsets = floats_at(coding.element, block + coding.offsets);
      for (; inner < block_steps && step < steps.end; ++inner, ++step) {
        codes_ = block + coding.codes + inner * Codes::kBits * Coding::kLineBytes;
        UNROLLED for (int group = 0; group < Codes::kGroups; ++group) {
          const Size at = block + (inner * Codes::kGroups + group) * kStrip;
          Vectors scales = block_scales, offsets = block_offsets;
          if (Codes::kBits == 2 && coding.is_paired) {
            each([&](int v) {
              const Ints both = load_signed_bytes(columns_[v].strip + at + coding.subscales + lane(v));
              scales[v] *= to_floats(both & 15), offsets[v] *= to_floats(both >> 4 & 15);
            });
          } else if (coding.subscales) {
            each([&](int v) { scales[v] *= integers_at(v, at + coding.subscales); });
          }
          if constexpr (HasOffsets) {
            if (coding.suboffsets) each([&](int v) { offsets[v] *= integers_at(v, at + coding.suboffsets); });
            if (coding.zeros) each([&](int v) { offsets[v] -= scales[v] * integers_at(v, at + coding.zeros); });
            each([&](int v) { offsets[v] = multiply_add(scales[v], splat(shift_), offsets[v]); });
          }
          visit(step, group, scales, offsets);
        }
      }
    }
  }

  ALWAYS_INLINE Words word(int v, int index) const {
    return Codes::word(columns_[v].strip + codes_ + 4 * lane(v), index, table_);
  }

 private:
  template <class Work>
  static ALWAYS_INLINE void each(Work work) {
    UNROLLED for (std::size_t v = 0; v < Width; ++v) work(v);
  }

  // Columns that span whole strips start where one does.
  ALWAYS_INLINE Size lane(int v) const {
    return Width < kVectorsPerStrip ? columns_[v].lane : v % kVectorsPerStrip * kLanes;
  }

  ALWAYS_INLINE Vectors floats_at(Element element, Size at) const {
    Vectors floats;
    const auto read_as = [&]<class T>(T) __attribute__((always_inline)) {
      each([&](int v) { floats[v] = load(reinterpret_cast<const T*>(columns_[v].strip + at) + lane(v)); });
    };
    if (element == Element::float16) read_as(Float16{});
    else if (element == Element::bfloat16) read_as(BFloat16{});
    else read_as(float{});
    return floats;
  }

  ALWAYS_INLINE Floats integers_at(int v, Size at) const {
    return to_floats(load_signed_bytes(columns_[v].strip + at + lane(v)));
  }

  const Coding& coding_;
  const std::array<Column, Width> columns_;
  const float shift_;
  const Words table_;
  Size codes_ = 0;
};

}  // namespace bedplate::BEDPLATE_LEVEL
