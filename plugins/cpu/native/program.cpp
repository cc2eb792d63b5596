#include "program.h"

#include <algorithm>
#include <limits>

#include "require.h"

namespace bedplate {

// What one run was given.
class Frame {
 public:
  Frame(const std::vector<Buffer>& buffers, const std::vector<IndexList>& lists,
        const Sequences* sequences)
      : buffers_(buffers), lists_(lists), sequences_(sequences) {
    for (const IndexList& list : lists) {
      // As unsigned, a negative index is larger than any limit.
      std::uint64_t largest = 0;
      for (std::int64_t index : std::span(list.data(), list.size())) {
        largest = std::max<std::uint64_t>(largest, index);
      }
      largest_.push_back(largest);
    }
  }

  Rows rows(Operand operand) const {
    const auto [number, first, width] = operand;
    require(number >= 0 && number < Size(buffers_.size()), "there is no such buffer");
    const Buffer& buffer = buffers_[number];
    const Size count = buffer.shape(0), features = buffer.shape(1);
    require(first >= 0 && width >= 1 && width <= features - first, "an operand exceeds its buffer");
    if (count == 0) return {nullptr, 0, width, 0};
    require(features == 1 || buffer.stride(1) == 1, "a buffer's features must be adjacent");
    return {buffer.data() + first, count, width, buffer.stride(0)};
  }

  Rows rows(Operand operand, Size count, Size width) const {
    const Rows found = rows(operand);
    require(found.count == count, "an op's operands differ in their number of tokens");
    require(found.width == width, "an operand has the wrong number of features");
    return found;
  }

  const std::int64_t* indices(Size number, Size count, Size limit) const {
    require(number >= 0 && number < Size(lists_.size()), "there is no such index list");
    require(Size(lists_[number].size()) == count, "an op needs one index for each token");
    require(count == 0 || largest_[number] < std::uint64_t(limit), "an index is out of range");
    return lists_[number].data();
  }

  const Sequences& sequences() const {
    require(sequences_, "attention needs the step's sequences");
    return *sequences_;
  }

  const KvLayer& cache(Size layer) const {
    const auto& layers = sequences().cache->layers;
    require(layer >= 0 && layer < Size(layers.size()), "the cache has no such layer");
    return layers[layer];
  }

 private:
  const std::vector<Buffer>& buffers_;
  const std::vector<IndexList>& lists_;
  const Sequences* sequences_;
  std::vector<std::uint64_t> largest_;
};

namespace {

const float* bias_of(const std::optional<Vector>& bias, Size size) {
  require(!bias || Size(bias->size()) == size, "a bias has the wrong size");
  return bias ? bias->data() : nullptr;
}

Norm norm_of(const NormWeights& weights) {
  const auto& [weight, bias, eps] = weights;
  require(weight.size() > 0, "a norm needs a weight");
  return {weight.data(), bias_of(bias, weight.size()), Size(weight.size()), eps};
}

}  // namespace

void Program::embed(Operand out, Size ids, StoredMatrix table) {
  ops_.push_back([=](const Frame& frame) {
    const Size count = frame.rows(out).count;
    return Embed{frame.rows(out, count, table.matrix.inputs),
                 frame.indices(ids, count, table.matrix.outputs), table.matrix};
  });
}

void Program::linear(Operand out, Operand x, StoredMatrix stored, std::optional<Vector> bias,
                     std::optional<NormWeights> norm, Activation activation, bool gated,
                     std::optional<Operand> residual) {
  ops_.push_back([=](const Frame& frame) {
    const Matrix& matrix = stored.matrix;
    require(!gated || matrix.outputs % (2 * kStrip) == 0, "a gate must be whole strips");
    require(!norm || norm_of(*norm).size == matrix.inputs, "a fused norm must span the inputs");
    const Size count = frame.rows(x).count, width = matrix.outputs / (gated ? 2 : 1);
    return Linear{
        .out = frame.rows(out, count, width),
        .x = frame.rows(x, count, matrix.inputs),
        .residual = residual ? frame.rows(*residual, count, width) : Rows{},
        .matrix = matrix,
        .bias = bias_of(bias, matrix.outputs),
        .norm = norm ? norm_of(*norm) : Norm{},
        .activation = activation,
        .gated = gated,
    };
  });
}

void Program::normalize(Operand out, Operand x, NormWeights weights) {
  ops_.push_back([=](const Frame& frame) {
    const Rows input = frame.rows(x);
    const Norm norm = norm_of(weights);
    require(input.width % norm.size == 0, "a norm's size must divide the features");
    return Normalize{frame.rows(out, input.count, input.width), input, norm};
  });
}

void Program::rotary(Operand out, Operand x, Size positions, Table table, Size head_size) {
  ops_.push_back([=](const Frame& frame) {
    const Rows input = frame.rows(x);
    const Rows angles{table.data(), Size(table.shape(0)), Size(table.shape(1)), Size(table.shape(1))};
    require(head_size >= 1 && input.width % head_size == 0, "the features must be whole heads");
    require(angles.width % 2 == 0 && angles.width <= head_size, "the table does not fit a head");
    return Rotary{frame.rows(out, input.count, input.width), input, angles,
                  frame.indices(positions, input.count, angles.count), head_size};
  });
}

void Program::attention(Operand out, Operand query, Operand key, Operand value, Size layer,
                        float scale, std::optional<Size> window) {
  ops_.push_back([=](const Frame& frame) {
    const KvLayer& cache = frame.cache(layer);
    const Size count = frame.sequences().tokens, width = cache.heads * cache.head_size;
    return StoreKv{frame.rows(key, count, width), frame.rows(value, count, width),
                   frame.sequences().pieces, cache};
  });
  ops_.push_back([=](const Frame& frame) {
    const KvLayer& cache = frame.cache(layer);
    const Size count = frame.sequences().tokens, width = frame.rows(query).width;
    require(width % (cache.heads * cache.head_size) == 0, "each KV head needs whole query heads");
    require(window.value_or(1) >= 1, "a window must hold a token");
    return Attend{frame.rows(out, count, width), frame.rows(query, count, width),
                  frame.sequences().pieces, cache, scale,
                  window.value_or(std::numeric_limits<Size>::max())};
  });
}

void Program::activate(Operand out, Operand x, Activation activation, bool gated) {
  ops_.push_back([=](const Frame& frame) {
    const Rows result = frame.rows(out);
    return Activate{result, frame.rows(x, result.count, result.width * (gated ? 2 : 1)), activation,
                    gated};
  });
}

void Program::add(Operand out, Operand x, Operand y) {
  ops_.push_back([=](const Frame& frame) {
    const Rows sum = frame.rows(out);
    return Add{sum, frame.rows(x, sum.count, sum.width), frame.rows(y, sum.count, sum.width)};
  });
}

void Program::select_rows(Operand out, Operand x, Size rows) {
  ops_.push_back([=](const Frame& frame) {
    const Rows input = frame.rows(x);
    const Size count = frame.rows(out).count;
    return SelectRows{frame.rows(out, count, input.width), input,
                      frame.indices(rows, count, input.count)};
  });
}

void Program::run(Executor& executor, const std::vector<Buffer>& buffers,
                  const std::vector<IndexList>& indices, const Sequences* sequences) const {
  const Frame frame(buffers, indices, sequences);
  std::vector<Call> calls;
  calls.reserve(ops_.size());
  for (const auto& op : ops_) calls.push_back(op(frame));
  const nb::gil_scoped_release release;
  executor.run(calls);
}

void pack(Executor& executor, const StoredMatrix& target, SourceBytes source, Element element) {
  const Matrix& matrix = target.matrix;
  require(Size(source.size()) == matrix.outputs * matrix.inputs * element_bytes(element),
          "the weight has the wrong size");
  const Call call = Pack{matrix, reinterpret_cast<const std::byte*>(source.data()), element};
  const nb::gil_scoped_release release;
  executor.run({&call, 1});
}

}  // namespace bedplate
