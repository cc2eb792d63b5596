// The arguments of each kernel. By the time that one of these exists, they have been checked.
#pragma once

#include <span>
#include <variant>

#include "layout.h"

namespace bedplate {

class Thread;

enum class Activation { none, silu, gelu, gelu_tanh, relu };

// RMS norm over each run of `size` features or, given a bias, layer norm.
struct Norm {
  const float* weight = nullptr;
  const float* bias = nullptr;
  Size size = 0;
  float eps = 0;
};

struct Pack {
  Matrix matrix;
  const std::byte* source;  // [outputs][inputs]
  Element element;
};

struct Embed {
  Rows out;
  const std::int64_t* ids;
  Matrix table;
};

// out = activation(norm(x) @ matrix.T + bias) + residual, where all but the product is optional.
struct Linear {
  Rows out, x, residual;
  Matrix matrix;
  const float* bias;
  Norm norm;
  Activation activation;
  bool gated;  // the second half of the outputs multiplies the activated first half
};

struct Normalize {
  Rows out, x;
  Norm norm;
};

struct Rotary {
  Rows out, x, table;
  const std::int64_t* positions;
  Size head_size;
};

// Neighbouring new tokens of one sequence.
struct Piece {
  static constexpr Size kMostTokens = 48;

  Size first_row, first_position, tokens;
  const std::int32_t* blocks;  // the sequence's whole table
};

struct StoreKv {
  Rows keys, values;
  std::span<const Piece> pieces;
  KvLayer cache;
};

struct Attend {
  Rows out, query;
  std::span<const Piece> pieces;
  KvLayer cache;
  float scale;
  Size window;
};

struct Activate {
  Rows out, x;
  Activation activation;
  bool gated;
};

struct Add {
  Rows out, x, y;
};

struct SelectRows {
  Rows out, x;
  const std::int64_t* rows;
};

using Call = std::variant<Pack, Embed, Linear, Normalize, Rotary, StoreKv, Attend, Activate, Add,
                          SelectRows>;

// All the kernels, compiled for one instruction set.
struct Kernels {
  // The working memory that one thread needs for a call.
  Size (*scratch_bytes)(const Call&);
  // Does this thread's share of a call. Every thread of the team must make it.
  void (*run)(const Call&, Thread&);
};

}  // namespace bedplate
