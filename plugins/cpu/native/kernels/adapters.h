// The products of LoRA adapters, in which each row has the matrix of its own slot.
//
// Rows that share a slot share a tile. Each output is still one chain of sums, so a row's result does not depend on
// the others.
#pragma once

#include <numeric>

#include "../team.h"
#include "product.h"

namespace bedplate::BEDPLATE_LEVEL {

template <class T>
class SlottedBlock {
  static constexpr Size kMostStrips = 48, kWidth = kMostStrips * kStrip, kAheadBytes = 4096;

 public:
  SlottedBlock(const SlottedLinear& call, Scratch& scratch)
      : call_(call),
        order_(scratch.take<Size>(call.out.count)),
        ends_(scratch.take<Size>(call.matrices.size())),
        tiles_(scratch.take<Range>(call.out.count)),
        inputs_(scratch.take<float>(kTileRows * call.x.width)),
        sums_(scratch.take<float>(kTileRows * kWidth)) {}

  // Sorts the rows by slot, and returns how many tiles they make.
  Size arrange() {
    const Size slots = call_.matrices.size(), height = call_.ids ? 1 : kTileRows;
    std::fill_n(ends_, slots, 0);
    for (Size row = 0; row < call_.out.count; ++row) ++ends_[call_.slots[row]];
    std::exclusive_scan(ends_, ends_ + slots, ends_, Size{0});
    for (Size row = 0; row < call_.out.count; ++row) order_[ends_[call_.slots[row]]++] = row;
    Size count = 0;
    for (Size slot = 0; slot < slots; ++slot) {
      const Range own{slot ? ends_[slot - 1] : 0, ends_[slot]};
      const Size parts = divide_up(own.size(), height);
      for (Size part = 0; part < parts; ++part) tiles_[count++] = own.part(part, parts);
    }
    return count;
  }

  // Returns the cost.
  Size run(Size tile, Range strips) {
    const std::span<const Size> rows(order_ + tiles_[tile].begin, tiles_[tile].size());
    const SlotMatrix& matrix = call_.matrices[call_.slots[rows[0]]];
    Size cost = 0;
    for (const Band& band : matrix.bands) {
      const Size end = std::min(strips.end, band.first_strip + band.strips);
      for (Size first = std::max(strips.begin, band.first_strip); first < end; first += kMostStrips) {
        const Range own{first, std::min(end, first + kMostStrips)};
        const Size steps = sum_products(rows, band, own);
        for (Size r = 0; r < Size(rows.size()); ++r) finish(rows[r], own, steps ? sums_ + r * kWidth : nullptr, matrix.scale);
        cost += rows.size() * own.size() * (1 + steps);
      }
    }
    return cost;
  }

 private:
  // Returns how many inputs it took. With none, it leaves no sums.
  Size sum_products(std::span<const Size> rows, const Band& band, Range strips) {
    static constexpr float kOne = 1;
    const Size first = call_.ids ? call_.ids[rows[0]] - call_.first_id - band.first_input : 0;
    if (first < 0 || first >= band.inputs) return 0;
    const T* columns[kMostStrips];
    for (Size i = 0; i < strips.size(); ++i) {
      columns[i] = reinterpret_cast<const T*>(band.data) + ((strips.begin + i - band.first_strip) * band.inputs + first) * kStrip;
    }
    const Rows inputs = call_.ids ? Rows{const_cast<float*>(&kOne), 1, 1, 0} : gather(rows, band);
    const Product<Plain<T>> product{
        .inputs = inputs.data,
        .input_stride = inputs.stride,
        .strips = columns,
        .step_stride = kStrip,
        .steps = inputs.width,
        .prefetch_bytes = kAheadBytes,
        .prefetch_stride_bytes = kStrip * sizeof(T),
        .sums = sums_,
        .sums_stride = kWidth,
        .continues = false,
    };
    multiply(product, rows.size(), strips.size());
    return inputs.width;
  }

  // Returns the band's inputs of these rows, which are copied unless they are neighbours.
  Rows gather(std::span<const Size> rows, const Band& band) {
    const Size count = rows.size();
    if (rows.back() - rows[0] == count - 1) return {call_.x[rows[0]] + band.first_input, count, band.inputs, call_.x.stride};
    for (Size r = 0; r < count; ++r) std::copy_n(call_.x[rows[r]] + band.first_input, band.inputs, inputs_ + r * band.inputs);
    return {inputs_, count, band.inputs, band.inputs};
  }

  void finish(Size row, Range strips, const float* sums, float scale) const {
    const Size start = strips.begin * kStrip, size = std::min(call_.out.width, strips.end * kStrip) - start;
    const float* const addend = call_.addend.data ? call_.addend[row] + start : nullptr;
    float* const out = call_.out[row] + start;
    for_vectors(size, [&](Size i, Size count) {
      const Floats base = addend ? load(addend + i, count) : Floats{};
      store(out + i, sums ? multiply_add(load(sums + i), splat(scale), base) : base, count);
    });
  }

  const SlottedLinear& call_;
  Size *order_, *ends_;
  Range* tiles_;
  float *inputs_, *sums_;
};

inline void reserve(const SlottedLinear& call, Scratch& scratch) { SlottedBlock<float>(call, scratch); }

inline void run(const SlottedLinear& call, Thread& thread) {
  if (call.out.count == 0) return;
  with_element(call.element, [&]<class T>(T) {
    Scratch scratch(thread.scratch);
    SlottedBlock<T> block(call, scratch);
    const Range strips{0, divide_up(call.out.width, kStrip)};
    const Size tiles = block.arrange(), parts = std::min(strips.size(), divide_up(thread.count, tiles));
    thread.claim_each(tiles * parts, [&](Size item) { return block.run(item / parts, strips.part(item % parts, parts)); });
  });
}

}  // namespace bedplate::BEDPLATE_LEVEL
