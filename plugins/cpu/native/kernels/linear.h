// Linear layers, with the norm before and the activation and residual after.
#pragma once

#include "../team.h"
#include "coded_product.h"
#include "zen5_product.h"

namespace bedplate::BEDPLATE_LEVEL {

// Several far-apart streams read memory faster than one, so a tile's strips are not neighbours.
constexpr Size streams_for(Size rows) {
  return std::max<Size>(kTileWidth / kStrip, tile_vectors(rows == 1 ? 1 : kTileRows) / kVectorsPerStrip);
}
constexpr Size kMostStreams = streams_for(1);
inline Size most_staged_rows() { return is_zen5_or_later() ? 256 : 192; }
constexpr Size kFewestRowsToSplit = 64;
constexpr Size kFewestRowsToStageTogether = 4;

// How far ahead to fetch when the weights are read just once. A narrow tile has too few streams
// to leave that to the processor.
template <class Codec>
Size streaming_prefetch_bytes(Size rows) {
  if (reads_few_streams(rows)) return kFewStreamsAheadBytes;
  if (kLanes == 16) return 768;
  if (IsLowBits<Codec> && kLanes == 8) return 1536;  // a step's last lines are read with its first
  return rows <= 2 ? 256 : 4096;
}

// Multiplies some rows by some strips.
template <class Codec>
class LinearBlock {
  using Input = typename Codec::Input;
  using Zen5 = Zen5Product<Codec>;
  static constexpr Size kLineInputs = kCacheLine / sizeof(Input);

 public:
  LinearBlock(const Linear& call, Scratch& scratch)
      : call_(call),
        steps_(divide_up(call.matrix.columns(), Codec::kDepth)),
        // The extra line keeps rows of a round size from sharing a set of the cache.
        input_stride_(round_up(steps_ * Codec::kParts, kLineInputs) + kLineInputs) {
    const Size rows = std::min(call.out.count, most_staged_rows());
    normed_ = scratch.take<float>(call.matrix.inputs);
    inputs_ = scratch.take<Input>(rows * input_stride_);
    row_scales_ = scratch.take<float>(rows);
    sums_ = scratch.take<float>(rows * streams_for(rows) * kStrip);
    if constexpr (IsCoded<Codec>) {
      placed_ = scratch.take<float>(call.matrix.columns());
      panel_ = scratch.take<Floats>(kPanelVectors);
    }
    if constexpr (IsLowBits<Codec>) unpacked_ = scratch.take<Unpacked::Unit>(kTileWidth / kStrip * Unpacked::kStripUnits);
    if constexpr (Zen5::kExists) {
      if (Zen5::suits(rows)) zen5_ = {rows, steps_, scratch};
    }
  }

  // Has each thread stage its share of the rows for all, if there is room.
  void stage_together(Thread& thread) {
    const Size rows = call_.out.count;
    if (rows * (input_stride_ + 1) * Size{sizeof(Input)} > Team::kSharedBytes) return;
    all_inputs_ = reinterpret_cast<Input*>(thread.shared());
    all_row_scales_ = reinterpret_cast<float*>(all_inputs_ + rows * input_stride_);
    const Range own = Range{0, rows}.part(thread.index, thread.count);
    point_at(own);
    stage(own);
    thread.wait_for_all();
  }

  // `strips` are those of the output. If it is gated, each comes from two of the matrix.
  void run(Range rows, Range strips) {
    if (strips.size() == 0) return;
    if (all_inputs_) point_at(rows);
    if (Zen5::suits(rows.size())) stage_for_zen5(rows);
    else if (!all_inputs_) stage(rows);
    const Size streams = reads_few_streams(call_.out.count) ? kFewStreams : streams_for(call_.out.count);
    const Size tiles = divide_up(strips.size(), streams / (call_.gated ? 2 : 1));
    for (Size first = strips.begin; first < strips.begin + tiles; ++first) {
      Size sources[kMostStreams], count = 0;
      for (Size strip = first; strip < strips.end; strip += tiles) {
        sources[count++] = strip;
        if (call_.gated) sources[count++] = strip + call_.matrix.strips() / 2;
      }
      sum_products(rows, sources, count);
      for (Size i = 0; i < count; i += call_.gated ? 2 : 1) finish(rows, sources + i, i * kStrip);
    }
  }

 private:
  void point_at(Range rows) {
    inputs_ = all_inputs_ + rows.begin * input_stride_;
    row_scales_ = all_row_scales_ + rows.begin;
  }

  void stage(Range rows) {
    for (Size r = 0; r < rows.size(); ++r) stage_row(rows, r, inputs_ + r * input_stride_);
  }

  void stage_for_zen5([[maybe_unused]] Range rows) {
    if constexpr (Zen5::kExists) {
      for (Size r = 0; r < rows.size(); ++r) {
        if (!all_inputs_) stage_row(rows, r, inputs_);
        zen5_.place(inputs_ + (all_inputs_ ? r * input_stride_ : 0), r, rows.size());
      }
    }
  }

  void stage_row(Range rows, Size r, Input* inputs) {
    const float* x = call_.x[rows.begin + r];
    // The rows come from another core's cache, or from further off.
    if (r + 1 < rows.size()) prefetch_floats(x + call_.x.stride, call_.matrix.inputs);
    if (call_.norm.weight) {
      normalize(x, call_.norm, normed_);
      x = normed_;
    }
    if (call_.matrix.has_input_scales()) {
      multiply_each(x, call_.matrix.input_scales(), normed_, call_.matrix.inputs);
      x = normed_;
    }
    if constexpr (IsCoded<Codec>) {
      Codec::stage(in_stored_order(x), *call_.matrix.coding, inputs);
      row_scales_[r] = 1;
    } else {
      inputs[steps_ * Codec::kParts - 1] = Input{};  // an odd size leaves half a step
      row_scales_[r] = Codec::stage(x, call_.matrix.inputs, inputs);
    }
  }

  const float* in_stored_order(const float* x) {
    const Coding& coding = *call_.matrix.coding;
    if (!coding.positions) return x;
    std::fill_n(placed_, coding.columns, 0.f);
    for (Size i = 0; i < call_.matrix.inputs; ++i) placed_[coding.positions[i]] = x[i];
    return placed_;
  }

  // `finish` goes down a column, which the processor would not foresee.
  ALWAYS_INLINE void prefetch_outputs(Range rows, const Size* sources, Size count) const {
    for (Size i = 0; i < count; i += call_.gated ? 2 : 1) {
      for (Size row = rows.begin; row < rows.end; ++row) {
        __builtin_prefetch(call_.out[row] + sources[i] * kStrip, 1, 2);
        if (call_.residual.data) __builtin_prefetch(call_.residual[row] + sources[i] * kStrip, 0, 2);
      }
    }
  }

  void sum_products(Range rows, const Size* sources, Size count)
    requires IsCoded<Codec>
  {
    const std::byte* strips[kMostStreams];
    for (Size i = 0; i < count; ++i) strips[i] = call_.matrix.strip(sources[i]);
    prefetch_outputs(rows, sources, count);
    multiply_coded({*call_.matrix.coding, inputs_, rows.size(), input_stride_, strips, count, sums_, panel_});
  }

  void sum_products(Range rows, const Size* sources, Size count)
    requires(!IsCoded<Codec>)
  {
    if constexpr (Zen5::kExists) {
      if (Zen5::suits(rows.size())) {
        const std::byte* strips[kMostStreams];
        for (Size i = 0; i < count; ++i) strips[i] = call_.matrix.strip(sources[i]);
        return zen5_.multiply(rows.size(), strips, count, sums_, [&](Range tile) {
          prefetch_outputs({rows.begin + tile.begin, rows.begin + tile.end}, sources, count);
        });
      }
    }
    if constexpr (IsLowBits<Codec>) {
      if (rows.size() >= Unpacked::kFewestRows) return sum_segments<Unpacked>(rows, sources, count);
    }
    sum_segments<Codec>(rows, sources, count);
  }

  // `Used` is the codec of the products: that of the matrix, or `Unpacked`.
  template <class Used>
  void sum_segments(Range rows, const Size* sources, Size count) {
    using Unit = typename Codec::Unit;
    constexpr bool kUnpacks = std::is_same_v<Used, Unpacked>;
    constexpr Size kStepBytes = Codec::kUnits * kStrip * sizeof(Unit);
    constexpr Size kSegmentSteps = kUnpacks ? Unpacked::kSteps : kSegment / Codec::kDepth;
    const bool by_amx = takes_amx<Used>(rows.size());
    const Size passes = divide_up(rows.size(), by_amx ? kAmxRows : kTileRows);
    // With several passes over a segment, each fetches its share of a later one. So does unpacking.
    const Size shares = passes + kUnpacks;
    const Size lead_bytes = shares == 1 ? streaming_prefetch_bytes<Codec>(rows.size())
                                        : std::min(steps_, kSegmentSteps * (1 + kUnpacks)) * kStepBytes;
    const Size prefetch_stride = divide_up(kStepBytes, kFetchesOf<Used> * shares);
    for (Size start = 0; start < steps_; start += kSegmentSteps) {
      const Size steps = std::min(kSegmentSteps, steps_ - start);
      const Unit *packed[kMostStreams], *strips[kMostStreams];
      for (Size i = 0; i < count; ++i) {
        strips[i] = packed[i] = reinterpret_cast<const Unit*>(call_.matrix.strip(sources[i]) + start * kStepBytes);
        if constexpr (kUnpacks) {
          Unit* const panel = unpacked_ + i * Unpacked::kStripUnits;
          Unpacked::fill<Codec>(packed[i], steps, lead_bytes, divide_up(kStepBytes, shares), panel);
          strips[i] = panel;
        }
      }
      for (Size pass = 0; pass < passes; ++pass) {
        const Range tile = Range{0, rows.size()}.part(pass, passes);
        if (start == 0) prefetch_outputs(rows.part(pass, passes), sources, count);
        const Product<Used> product{
            .inputs = inputs_ + tile.begin * input_stride_ + start * Codec::kParts,
            .input_stride = input_stride_,
            .strips = strips,
            .step_stride = Used::kUnits * kStrip,
            .steps = steps,
            .prefetch_bytes = lead_bytes + steps * kStepBytes * (pass + kUnpacks) / shares,
            .prefetch_stride_bytes = prefetch_stride,
            .sums = sums_ + tile.begin * kTileWidth,
            .sums_stride = kTileWidth,
            .continues = start > 0,
            .packed = packed,
        };
        if (by_amx) multiply_by_amx(product, tile.size(), count);
        else if constexpr (!NeedsAmx<Codec>) multiply(product, tile.size(), count);
      }
    }
  }

  // Writes one strip of the output, whose sums start at `column` of the tile.
  void finish(Range rows, const Size* sources, Size column) {
    const Size width = std::min(kStrip, call_.out.width - sources[0] * kStrip);
    for (Size i = 0; i < width; i += kLanes) {
      if (width - i >= kLanes) finish_vector(rows, sources, column, i, kLanes);
      else finish_vector(rows, sources, column, i, width - i);
    }
  }

  ALWAYS_INLINE void finish_vector(Range rows, const Size* sources, Size column, Size lane, Size count) {
    // Copies, which the stores below cannot be thought to change.
    const Rows out = call_.out, residual = call_.residual;
    const Activation activation = call_.activation;
    const bool gated = call_.gated;
    Floats scales[2], biases[2];
    UNROLLED for (int half = 0; half < 2; ++half) {
      const Size strip = sources[gated ? half : 0];
      scales[half] = IsCoded<Codec> ? splat(1.f) : load(call_.matrix.scales(strip) + lane);
      biases[half] = call_.bias ? load(call_.bias + strip * kStrip + lane, count) : Floats{};
    }
    const Size first = sources[0] * kStrip + lane;
    const float* sums = sums_ + column + lane;
    const float* row_scale = row_scales_;
    for (Size row = rows.begin; row < rows.end; ++row, ++row_scale, sums += kTileWidth) {
      Floats y = activate(multiply_add(load(sums) * *row_scale, scales[0], biases[0]), activation);
      if (gated) y *= multiply_add(load(sums + kStrip) * *row_scale, scales[1], biases[1]);
      if (residual.data) y += load(residual[row] + first, count);
      store(out[row] + first, y, count);
    }
  }

  const Linear& call_;
  const Size steps_, input_stride_;
  float* normed_;
  Input* inputs_;
  float* row_scales_;
  float* sums_;
  float* placed_ = nullptr;
  Floats* panel_ = nullptr;
  Unpacked::Unit* unpacked_ = nullptr;
  Zen5 zen5_;
  Input* all_inputs_ = nullptr;
  float* all_row_scales_ = nullptr;
};

inline void reserve(const Linear& call, Scratch& scratch) {
  with_codec_of(call.matrix, [&]<class Codec>(Codec) { LinearBlock<Codec>(call, scratch); });
}

inline void run(const Linear& call, Thread& thread) {
  const Range rows{0, call.out.count}, strips{0, divide_up(call.out.width, kStrip)};
  // Threads that share strips all read them, and threads that share rows all read those.
  Size row_groups = std::clamp<Size>(rows.size() / kFewestRowsToSplit, 1, thread.count);
  while (thread.count % row_groups) --row_groups;
  const Size row_blocks = row_groups * divide_up(rows.size(), row_groups * most_staged_rows());
  const Size strip_blocks = thread.count / row_groups;

  with_codec_of(call.matrix, [&]<class Codec>(Codec) {
    Scratch scratch(thread.scratch);
    LinearBlock<Codec> block(call, scratch);
    if (strip_blocks > 1 && rows.size() >= kFewestRowsToStageTogether) block.stage_together(thread);
    thread.claim_each(row_blocks * strip_blocks, [&](Size item) {
      const Range own_rows = rows.part(item / strip_blocks, row_blocks);
      const Range own_strips = strips.part(item % strip_blocks, strip_blocks);
      block.run(own_rows, own_strips);
      return own_rows.size() * own_strips.size();
    });
  });
}

}  // namespace bedplate::BEDPLATE_LEVEL
