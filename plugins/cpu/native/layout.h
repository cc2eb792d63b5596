// How activations, weights and the caches lie in memory. It is the same at every level.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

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

enum class Format { float32, bfloat16, float16, int16, int8, int4 };

// The 8-bit and 4-bit formats take this many inputs at a time.
constexpr Size kQuantBlock = 64;

// Strips of kStrip outputs, with the inputs running down each, and then its outputs' scales.
// Each output is therefore summed in one order, whatever the number of rows or threads.
struct Matrix {
  Format format = Format::float32;
  Size outputs = 0, inputs = 0;
  std::byte* data = nullptr;

  Size strips() const { return divide_up(outputs, kStrip); }
  Size strip_bytes() const { return weight_bytes() + kStrip * Size{sizeof(float)}; }
  // Of one strip.
  Size weight_bytes() const {
    switch (format) {
      case Format::float32: return kStrip * 4 * inputs;
      case Format::int8: return kStrip * round_up(inputs, kQuantBlock);
      case Format::int4: return kStrip * divide_up(inputs, kQuantBlock) * (kQuantBlock / 2 + 4);
      default: return kStrip * 2 * round_up(inputs, 2);
    }
  }
  // In a stack, equal matrices follow each other at whole cache lines.
  Size stride_bytes() const { return round_up(size_bytes(), 64); }
  Matrix in_stack(Size index) const { return {format, outputs, inputs, data + index * stride_bytes()}; }
  Size size_bytes() const {
    return strips() * strip_bytes() + (has_input_scales() ? inputs * Size{sizeof(float)} : 0);
  }
  std::byte* strip(Size index) const { return data + index * strip_bytes(); }
  float* scales(Size index) const { return reinterpret_cast<float*>(strip(index) + weight_bytes()); }

  // A column of small weights may meet huge activations. Integers would round that column away, and
  // the activations beside it. So each column is divided by its size, and its activations multiplied.
  bool has_input_scales() const {
    return format == Format::int16 || format == Format::int8 || format == Format::int4;
  }
  float* input_scales() const { return reinterpret_cast<float*>(strip(strips())); }
};

enum class KvKind {
  // For each block and head: keys as [block_size / kStrip][head_size][kStrip], then values as
  // [block_size][padded_size]. Both products of attention can then use the matrices' kernel.
  strips,
  // The same in 8-bit floats.
  scaled,
  // For each block, [block_size][head_size]: a token's latent, and then its rotated key.
  latent,
  // An encoder has no cache, and reads the step's own keys and values.
  none,
};

struct KvLayer {
  KvKind kind = KvKind::none;
  Element element = Element::float32;  // of no account where it is scaled
  Size blocks = 0, block_size = 0, heads = 0, head_size = 0;
  std::byte* data = nullptr;
  // Whether a scale other than 1 was ever stored. Most layers have none, and need not read them.
  std::atomic<bool>* uses_scales = nullptr;

  Size padded_size() const { return round_up(head_size, kStrip); }
  // Neither 8-bit floats nor float16 have the range of a model's keys and values. So each head of a
  // block ends in a bfloat16 scale for each key, and then one for each value.
  bool has_scales() const { return kind == KvKind::scaled || element == Element::float16; }
  Size token_bytes() const {
    switch (kind) {
      case KvKind::strips: return (head_size + padded_size()) * element_bytes(element);
      case KvKind::scaled: return head_size + padded_size();
      case KvKind::latent: return head_size * element_bytes(element);
      case KvKind::none: break;
    }
    return 0;
  }
  Size head_bytes() const { return block_size * (token_bytes() + (has_scales() ? 4 : 0)); }
  Size size_bytes() const { return blocks * heads * head_bytes(); }

  template <class T>
  T* keys(Size block, Size head) const {
    return reinterpret_cast<T*>(data + (block * heads + head) * head_bytes());
  }
  template <class T>
  T* values(Size block, Size head) const {
    return keys<T>(block, head) + block_size * head_size;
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
