// How activations, weights and the caches lie in memory. It is the same at every level.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace bedplate {

using Size = std::int64_t;

constexpr Size divide_up(Size count, Size unit) { return (count + unit - 1) / unit; }
constexpr Size round_up(Size count, Size unit) { return divide_up(count, unit) * unit; }

// Outputs of a matrix, and keys of the cache, are stored this many side by side.
constexpr Size kStrip = 16;

enum class Element { float32, bfloat16, float16 };

constexpr Size element_bytes(Element element) { return element == Element::float32 ? 4 : 2; }

// Activations: a row of floats for each token.
struct Rows {
  float* data = nullptr;
  Size count = 0, width = 0, stride = 0;

  float* operator[](Size row) const { return data + row * stride; }
};

// `coded` keeps the values that a model was published with. The other integers are our own rounding.
// `grouped4` is only ever loaded, from a saved checkpoint.
enum class Format { float32, bfloat16, float16, int16, int8, int6, int5, int4, grouped4, coded };

// The integer for a code of 4 to 6 bits. With its top bit set, it is -1 minus that of the other bits.
// On normal values of `deviation_of`, their error is within 5% of the least that any levels leave.
// They are small, so that a byte has room for one and an input together.
constexpr int level_of(int bits, int code) {
  constexpr std::array<std::int8_t, 8 + 16 + 32> kLevels{
      1, 4, 7, 10, 13, 17, 22, 29,                                                    // 4 bits
      0, 1, 2, 3,  4,  5,  6,  7,  8, 9, 10, 11, 13, 15, 18, 22,                      // 5 bits
      0, 1, 2, 3,  4,  5,  6,  7,  8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20,  // 6 bits
      21, 22, 24, 26, 28, 30, 32, 35, 38, 42, 49};
  const int half = 1 << (bits - 1), level = kLevels[half - 8 + code % half];
  return code < half ? level : -1 - level;
}
constexpr float deviation_of(int bits) { return std::array{10.75f, 6.75f, 13.25f}[bits - 4]; }

// What the codes of a coded matrix are. `table4` looks its bytes up, and `float8` is e4m3.
enum class Form { bits2, bits3, bits4, table4, bits5, bits6, bits8, float8 };

constexpr int bits_of(Form form) { return std::array{2, 3, 4, 4, 5, 6, 8, 8}[int(form)]; }
// How many inputs share a scale. The forms with 16 are those that are published so.
constexpr int group_of(Form form) { return std::array{16, 16, 32, 32, 32, 16, 32, 32}[int(form)]; }
// The middle of the bytes that the codes become. Floats have a sign instead.
constexpr int centre_of(Form form) { return std::array{2, 4, 8, 128, 16, 32, 128, 0}[int(form)]; }

// A coded strip is a run of blocks, and a weight is
//
//   (byte - zero - zeros) * scale * subscale + offset * suboffset.
//
// A block has kStrip floats for the scales and for the offsets, then kStrip int8 in each group for
// the subscales, the zeros and the suboffsets. All but the scales are optional. Then come its steps.
//
// A step has a line for each bit, with four bytes for each output. The bits are in planes: the
// largest power of two of them, and then the rest. In a plane of `bits` lines, inputs 4w to 4w + 3
// are in line w % bits, moved up by w / bits * bits.
struct Coding {
  static constexpr Size kStep = 32, kLineBytes = 4 * kStrip;

  Form form;
  Size block, columns;  // in inputs
  Element element;      // of the scales and offsets
  int zero;
  std::array<std::uint8_t, 16> table;
  // Each subscale's byte has the suboffset in its high half. At 2 bits, two bytes would be a third.
  bool is_paired;
  // Where each starts in a block, or 0 if it has none.
  Size offsets = 0, subscales = 0, zeros = 0, suboffsets = 0, codes = 0;
  Size block_bytes = 0;
  // Each input's column, unless they are in order. The other columns meet zeros.
  const std::int32_t* positions = nullptr;

  Size steps() const { return columns / kStep; }
  Size step_bytes() const { return block_bytes * kStep / block; }
  Size strip_bytes() const { return round_up(columns / block * block_bytes, kLineBytes); }
  bool has_offsets() const { return offsets || zeros || zero != centre_of(form); }
};

// The formats of 8 bits and fewer take this many inputs at a time.
constexpr Size kQuantBlock = 64;
// AMX takes this many of bfloat16.
constexpr Size kBFloat16Block = 32;

// Strips of kStrip outputs, with the inputs running down each, and then its outputs' scales.
// Each output is therefore summed in one order, whatever the number of rows or threads.
struct Matrix {
  Format format = Format::float32;
  Size outputs = 0, inputs = 0;
  std::byte* data = nullptr;
  const Coding* coding = nullptr;  // lays out the strips, if the format is `coded`

  Size columns() const { return coding ? coding->columns : inputs; }
  Size strips() const { return divide_up(outputs, kStrip); }
  Size strip_bytes() const { return coding ? coding->strip_bytes() : weight_bytes() + kStrip * Size{sizeof(float)}; }
  // Of one strip.
  Size weight_bytes() const {
    switch (format) {
      case Format::float32: return kStrip * 4 * inputs;
      case Format::bfloat16: return kStrip * 2 * round_up(inputs, kBFloat16Block);
      case Format::int8: return kStrip * round_up(inputs, kQuantBlock);
      case Format::int6: return kStrip * round_up(inputs, kQuantBlock) / 8 * 6;
      case Format::int5: return kStrip * round_up(inputs, kQuantBlock) / 8 * 5;
      case Format::int4: return kStrip * round_up(inputs, kQuantBlock) / 8 * 4;
      case Format::grouped4: return kStrip * divide_up(inputs, kQuantBlock) * (kQuantBlock / 2 + 4);
      default: return kStrip * 2 * round_up(inputs, 2);
    }
  }
  Size size_bytes() const {
    return strips() * strip_bytes() + (has_input_scales() ? inputs * Size{sizeof(float)} : 0);
  }
  std::byte* strip(Size index) const { return data + index * strip_bytes(); }
  float* scales(Size index) const { return reinterpret_cast<float*>(strip(index) + weight_bytes()); }

  // A column of small weights may meet huge activations. Integers would round that column away, and
  // the activations beside it. So each column is divided by its size, and its activations multiplied.
  bool has_input_scales() const { return Format::int16 <= format && format <= Format::grouped4; }
  float* input_scales() const { return reinterpret_cast<float*>(strip(strips())); }
};

// A weight's matrices, one under another. It has several if they were published in different types.
using Parts = std::span<const Matrix>;

// Weights of one shape.
struct Stack {
  Size outputs, inputs;
  std::span<const Parts> members;
  Parts kinds;  // one part for each need of scratch memory
};

// Neighbouring strips of an adapter's matrix, which are zero but for the same few inputs.
struct Band {
  Size first_strip, strips, first_input, inputs;
  const std::byte* data;  // [strips][inputs][kStrip]
};

// One of the two matrices of an adapter, as bands that cover its outputs.
struct SlotMatrix {
  std::span<const Band> bands;
  float scale = 1;
};

enum class KvKind {
  // For each block and head: keys as [block_size / kStrip][head_size][kStrip], then values as
  // [block_size][padded_size]. Both products of attention can then use the matrices' kernel.
  strips,
  // The same in 8-bit floats.
  scaled,
  // Integers in pairs: keys as [block_size / kStrip][padded_size / 2][kStrip][2], then values as
  // [block_size / 2][padded_size][2].
  int16,
  int8,
  // For each block, [block_size][head_size]: a token's latent, and then its rotated key.
  latent,
  // An encoder has no cache, and reads the step's own keys and values.
  none,
};

struct KvLayer {
  KvKind kind = KvKind::none;
  Element element = Element::float32;  // only of strips and latents
  Size blocks = 0, block_size = 0, heads = 0, head_size = 0;
  std::byte* data = nullptr;
  // Whether a scale other than 1 was ever stored. Most layers have none, and need not read them.
  std::atomic<bool>* uses_scales = nullptr;
  // Layers of different groups share their memory, so blocks may lie further apart than they must.
  Size group = 0, block_stride = 0;

  Size padded_size() const { return round_up(head_size, kStrip); }
  bool has_integers() const { return kind == KvKind::int16 || kind == KvKind::int8; }
  Size key_size() const { return has_integers() ? padded_size() : head_size; }
  // Only float32 and bfloat16 have the range of a model's keys and values. So each head of a
  // block ends in a bfloat16 scale for each key, and then one for each value.
  bool has_scales() const { return kind == KvKind::scaled || has_integers() || element == Element::float16; }
  Size token_bytes() const {
    switch (kind) {
      case KvKind::strips: return (head_size + padded_size()) * element_bytes(element);
      case KvKind::scaled: return head_size + padded_size();
      case KvKind::int16: return 4 * padded_size();
      case KvKind::int8: return 2 * padded_size();
      case KvKind::latent: return head_size * element_bytes(element);
      case KvKind::none: break;
    }
    return 0;
  }
  Size head_bytes() const { return block_size * (token_bytes() + (has_scales() ? 4 : 0)); }
  Size size_bytes() const { return blocks * heads * head_bytes(); }

  template <class T>
  T* keys(Size block, Size head) const {
    return reinterpret_cast<T*>(data + block * block_stride + head * head_bytes());
  }
  template <class T>
  T* values(Size block, Size head) const {
    return keys<T>(block, head) + block_size * key_size();
  }
  template <class T>
  T* scales(Size block, Size head) const {
    return reinterpret_cast<T*>(keys<std::byte>(block, head) + block_size * token_bytes());
  }
};

// For each slot: the convolution's inputs as [conv_width - 1][conv_size], then each head's matrix
// as [key_size][value_size].
struct StateLayer {
  Element element = Element::float32;
  Size slots = 0, heads = 0, groups = 0, key_size = 0, value_size = 0, conv_width = 0;
  std::byte* data = nullptr;

  Size conv_size() const { return 2 * groups * key_size + heads * value_size; }
  Size history_elements() const { return (conv_width - 1) * conv_size(); }
  Size slot_elements() const { return history_elements() + heads * key_size * value_size; }
  Size size_bytes() const { return slots * slot_elements() * element_bytes(element); }

  template <class T>
  T* history(Size slot) const {
    return reinterpret_cast<T*>(data) + slot * slot_elements();
  }
  template <class T>
  T* matrix(Size slot, Size head) const {
    return history<T>(slot) + history_elements() + head * key_size * value_size;
  }
};

}  // namespace bedplate
