// A list of ops over numbered buffers, which runs in one call.
#pragma once

#include <functional>
#include <optional>
#include <tuple>

#include "executor.h"
#include "slots.h"
#include "storage.h"

namespace bedplate {

using Buffer = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using IndexList = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Vector = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Table = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// A buffer's number, the first feature, and how many.
using Operand = std::tuple<Size, Size, Size>;
// The weight, the bias of a layer norm, and epsilon.
using NormWeights = std::tuple<Vector, std::optional<Vector>, float>;

// The biases of the experts' two stacks, the limit and the gate's slope.
using Clamping = std::tuple<Table, Table, float, float>;

using SharedStack = std::shared_ptr<const StoredStack>;

class Frame;

// Nothing is checked until `run`, which checks every op against the actual buffers before it
// starts any. `ids`, `positions` and `rows` are numbers of index lists.
class Program {
 public:
  // With `first_id`, the table is one rank's share, and other ids get zeros.
  void embed(Operand out, Size ids, StoredMatrix table, std::optional<Size> first_id);
  void linear(Operand out, Operand x, StoredParts matrix, std::optional<Vector> bias,
              std::optional<NormWeights> norm, Activation activation, bool gated,
              std::optional<Operand> residual);
  void stacked_linear(Operand out, Operand x, SharedStack stack);
  // `slots` numbers an index list. With `ids` in place of `x`, it looks columns up, and any other id gets zeros.
  void slotted_linear(Operand out, std::optional<Operand> x, std::optional<Operand> addend, Size slots,
                      std::optional<Size> ids, std::shared_ptr<const StoredSlots> matrices, Size first_id);
  void route(Operand out, Operand x, std::optional<Vector> bias, Routing rule);
  void experts(Operand out, Operand x, Operand routing, SharedStack gate_up, SharedStack down,
               Activation activation, std::optional<Clamping> clamping);
  void normalize(Operand out, Operand x, NormWeights norm, Size groups);
  void rotary(Operand out, Operand x, Size positions, Table table, Size head_size);
  // Without keys and values, it only reads the layer's cache.
  void attention(Operand out, Operand query, std::optional<Operand> key, std::optional<Operand> value, Size layer,
                 float scale, std::optional<Size> window, std::optional<float> soft_cap, std::optional<Vector> sinks);
  void latent_attention(Operand out, Operand query, Operand rope_query, Operand latent, Operand rope_key,
                        Size layer, float scale);
  void encoder_attention(Operand out, Operand query, Operand key, Operand value, Size heads, float scale,
                         std::optional<Size> radius, std::optional<Table> bias);
  void convolve(Operand out, Operand x, Table taps, Activation activation, Size layer);
  void recur(Operand out, Operand query, Operand key, Operand value, Operand interval,
             std::optional<Operand> strength, Table rates, Size layer);
  void activate(Operand out, Operand x, Activation activation, bool gated);
  void gate(Operand out, Operand x, Operand gate, Activation activation);
  void scale(Operand out, Operand x, float factor);
  void scale_features(Operand out, Operand x, Vector factors);
  void soft_cap(Operand out, Operand x, float bound);
  void add(Operand out, Operand x, Operand y);
  void select_rows(Operand out, Operand x, Size rows);
  // As `embed`, from rows of floats that may change between runs.
  void look_up(Operand out, Size ids, Table table, std::optional<Size> first_id);
  void gather(Operand out, Operand x, std::shared_ptr<const StoredExchange> exchange, bool sums);

  void run(Executor& executor, const std::vector<Buffer>& buffers,
           const std::vector<IndexList>& indices, const Sequences* sequences) const;

 private:
  std::vector<std::function<Call(const Frame&)>> ops_;
};

using SourceBytes = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Fills the matrix from a row-major weight of the same shape.
void pack(Executor& executor, const StoredMatrix& target, SourceBytes source, Element element);

// [outputs][blocks][bytes]. Only the last axis need be contiguous.
using BlockBytes = nb::ndarray<const std::uint8_t, nb::ndim<3>, nb::device::cpu>;
// Its bytes, bits and span.
using PlaneBytes = std::tuple<BlockBytes, int, Size>;

// Fills a coded matrix from the fields of a `QuantizedMatrix`. `factors` are ordered as `Factors`.
void pack_codes(Executor& executor, const StoredMatrix& target, const std::vector<PlaneBytes>& planes,
                BlockBytes scales, const std::array<std::optional<BlockBytes>, 4>& factors, std::uint8_t flip);

}  // namespace bedplate
