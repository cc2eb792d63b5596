// The arguments of each kernel. By the time that one of these exists, they have been checked.
#pragma once

#include <span>
#include <variant>

#include "layout.h"

namespace bedplate {

class Thread;
struct Exchange;

enum class Activation { none, silu, gelu, gelu_tanh, relu, sigmoid, tanh };

// RMS norm over each run of `size` features or, given a bias, layer norm. The weight spans `groups`
// such runs.
struct Norm {
  const float* weight = nullptr;
  const float* bias = nullptr;
  Size size = 0;
  float eps = 0;
  Size groups = 1;
};

struct Pack {
  Matrix matrix;
  const std::byte* source;  // [outputs][inputs]
  Element element;
};

// Bytes for each block of each row of a published matrix.
struct SourceBlocks {
  const std::uint8_t* data = nullptr;
  Size row_stride = 0, block_stride = 0, size = 0;

  const std::uint8_t* at(Size row, Size block) const { return data + row * row_stride + block * block_stride; }
};

// The fields are those of `Plane`.
struct SourcePlane {
  SourceBlocks bytes;
  int bits;
  Size span;
};

struct PackCodes {
  Matrix matrix;
  std::span<const SourcePlane> planes;
  SourceBlocks scales, offsets, subscales, zeros, suboffsets;
  std::uint8_t flip;  // the bits to invert in each byte of the lowest plane
};

struct Embed {
  Rows out;
  const std::int64_t* ids;
  Matrix table;
  Size first_id;  // that of the table's first row. An id outside the table gets zeros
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

// Each of a stack's matrices takes its own part of the features.
struct StackedLinear {
  Rows out, x;
  Stack stack;
};

// out = x @ matrix.T + addend, where each row has the matrix of its own slot, and the addend is optional.
struct SlottedLinear {
  Rows out, x, addend;
  const std::int64_t* slots;
  std::span<const SlotMatrix> matrices;
  Element element;
  // In place of `x`: each row's one input that is 1, counted from `first_id`.
  const std::int64_t* ids;
  Size first_id;
};

// The fields are those of `ExpertsSpec`.
struct Routing {
  Size top_k;
  bool is_sigmoid, normalises;
  float scale;
  Size groups, top_groups, group_top_k;
};

struct Route {
  Rows out, x;
  const float* bias;
  Routing rule;
};

struct Experts {
  Rows out, x, routing;
  Stack gate_up, down;
  Activation activation;
  // With these biases, a row for each expert, the gating is that of `Ops.clamped_experts`.
  Rows gate_up_biases, down_biases;
  float limit, gate_slope;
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
  Size sequence_len;           // with all its new tokens
  const Size* last_visible;    // for each of its tokens, or null if that is its own position
};

// All the new tokens of one sequence.
struct Turn {
  Size first_row, tokens, slot;
  bool is_fresh;
};

struct StoreKv {
  Rows keys, values;
  std::span<const Piece> pieces;
  KvLayer cache;
};

struct Attend {
  Rows out, query;
  Rows rope_query;    // only for a latent cache, where it ends each head's query
  Rows keys, values;  // only without a cache
  std::span<const Piece> pieces;
  KvLayer cache;
  float scale;
  Size window;  // without a cache, it reaches as far ahead
  float soft_cap = 0;            // or 0 for none
  const float* sinks = nullptr;  // one for each query head
  Rows bias = {};                // for each head, by a key's distance, with the query's own in the middle
};

struct Convolve {
  Rows out, x, taps;
  Activation activation;
  std::span<const Turn> turns;
  StateLayer state;
};

// The gated delta rule or, without `strength`, Mamba2's.
struct Recur {
  Rows out, query, key, value, interval, strength, rates;
  std::span<const Turn> turns;
  StateLayer state;
};

// out = activation(x * gain) * scale * factor, where the last is optional.
struct Activate {
  Rows out, x, factor;
  Activation activation;
  float scale = 1, gain = 1;
};

struct Add {
  Rows out, x, y;
};

struct SelectRows {
  Rows out, x;
  const std::int64_t* rows;
  Size first_id = 0;  // that of the first row of `x`. An id outside it gets zeros
};

// Every tensor rank's `x`, side by side or summed.
struct Gather {
  Rows out, x;
  const Exchange* exchange;
  bool sums;
};

using Call = std::variant<Pack, PackCodes, Embed, Linear, StackedLinear, Route, Experts, Normalize,
                          Rotary, StoreKv, Attend, Convolve, Recur, Activate, Add, SelectRows, Gather,
                          SlottedLinear>;

// All the kernels, compiled for one instruction set.
struct Kernels {
  // The working memory that one thread needs for a call.
  Size (*scratch_bytes)(const Call&);
  // Does this thread's share of a call. Every thread of the team must make it.
  void (*run)(const Call&, Thread&);
};

}  // namespace bedplate
