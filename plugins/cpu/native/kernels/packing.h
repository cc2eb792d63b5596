// Putting a weight into strips, and reading rows out of them.
#pragma once

#include "../team.h"
#include "coded_packing.h"
#include "input_scales.h"
#include "low_bits.h"

namespace bedplate::BEDPLATE_LEVEL {

// One output of a matrix, on its way in or out.
template <class Codec>
class MatrixRow {
  using Unit = typename Codec::Unit;

 public:
  MatrixRow(const Matrix& matrix, Scratch& scratch)
      : matrix_(matrix),
        steps_(matrix.weight_bytes() / (kStrip * Size{sizeof(Unit)})),
        units_(scratch.take<Unit>(steps_)),
        values_(scratch.take<float>(matrix.inputs)) {}

  // The rows that pad the last strip have no source.
  template <class T>
  void pack(Size row, const T* source) {
    if (source) convert(source, values_, matrix_.inputs);
    else std::fill_n(values_, matrix_.inputs, 0.f);
    if (matrix_.has_input_scales()) {
      const float* const scales = matrix_.input_scales();
      for_vectors(matrix_.inputs, [&](Size i, Size n) {
        store(values_ + i, load(values_ + i, n) / load(scales + i, n), n);
      });
    }
    std::fill(units_ + std::max<Size>(0, steps_ - kBFloat16Block / 2), units_ + steps_, Unit{});  // the padding
    if constexpr (!std::is_same_v<Codec, Grouped4>) scale_of(row) = Codec::encode(values_, matrix_.inputs, units_);
    Unit* const column = column_of(row);
    const Unit* const units = units_;
    for (Size step = 0, steps = steps_; step < steps; ++step) column[step * kStrip] = units[step];
  }

  void unpack(Size row, float* out) {
    const Unit* const column = column_of(row);
    Unit* const units = units_;
    for (Size step = 0, steps = steps_; step < steps; ++step) units[step] = column[step * kStrip];
    Codec::decode(units_, matrix_.inputs, out);
    const float scale = scale_of(row);
    for_vectors(matrix_.inputs, [&](Size i, Size n) { store(out + i, load(out + i, n) * scale, n); });
    if (matrix_.has_input_scales()) multiply_each(out, matrix_.input_scales(), out, matrix_.inputs);
  }

 private:
  float& scale_of(Size row) const { return matrix_.scales(row / kStrip)[row % kStrip]; }
  Unit* column_of(Size row) const {
    return reinterpret_cast<Unit*>(matrix_.strip(row / kStrip)) + row % kStrip;
  }

  const Matrix matrix_;
  const Size steps_;
  Unit* const units_;
  float* const values_;
};

template <class Visit>
void with_row(const Matrix& matrix, Scratch& scratch, Visit visit) {
  with_codec(matrix.format, [&]<class Codec>(Codec) { visit(MatrixRow<Codec>(matrix, scratch)); });
}

template <class Visit>
void with_row_to_read(const Matrix& matrix, Scratch& scratch, Visit visit) {
  if (matrix.coding) visit(CodedRow(matrix, scratch));
  else with_row(matrix, scratch, visit);
}

inline void reserve(const Pack& call, Scratch& scratch) { with_row(call.matrix, scratch, [](auto) {}); }
inline void reserve(const Embed& call, Scratch& scratch) { with_row_to_read(call.table, scratch, [](auto) {}); }

inline void run(const Pack& call, Thread& thread) {
  const Matrix& matrix = call.matrix;
  if (matrix.has_input_scales()) {
    with_element(call.element, [&]<class T>(T) {
      measure_input_scales(matrix, reinterpret_cast<const T*>(call.source), thread);
    });
  }
  const Range strips = thread.share(matrix.strips());
  Scratch scratch(thread.scratch);
  with_row(matrix, scratch, [&](auto row) {
    with_element(call.element, [&]<class T>(T) {
      const T* source = reinterpret_cast<const T*>(call.source);
      for (Size r = strips.begin * kStrip; r < strips.end * kStrip; ++r) {
        row.pack(r, r < matrix.outputs ? source + r * matrix.inputs : nullptr);
      }
    });
  });
}

inline void run(const Embed& call, Thread& thread) {
  const Range rows = thread.share(call.out.count);
  Scratch scratch(thread.scratch);
  with_row_to_read(call.table, scratch, [&](auto row) {
    for (Size r = rows.begin; r < rows.end; ++r) {
      const Size index = call.ids[r] - call.first_id;
      if (Range{0, call.table.outputs}.contains(index)) row.unpack(index, call.out[r]);
      else std::fill_n(call.out[r], call.out.width, 0.f);
    }
  });
}

}  // namespace bedplate::BEDPLATE_LEVEL
