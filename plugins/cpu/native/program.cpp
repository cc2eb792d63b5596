#include "program.h"

#include <algorithm>
#include <bit>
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
    require(sequences_, "this op needs the step's sequences");
    return *sequences_;
  }

  template <class Layer = KvLayer>
  const Layer& cache(Size layer) const {
    const auto& layers = sequences().cache->layers;
    require(layer >= 0 && layer < Size(layers.size()), "the cache has no such layer");
    require(std::holds_alternative<Layer>(layers[layer]), "the cache's layer is of another kind");
    return std::get<Layer>(layers[layer]);
  }

  std::span<const Turn> turns() const {
    require(sequences().turns.size() == sequences().tables[0].size(), "a recurrent op needs the step's state slots");
    return sequences().turns;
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

Rows rows_of(const Table& table) {
  return {table.data(), Size(table.shape(0)), Size(table.shape(1)), Size(table.shape(1))};
}

Rows rows_of(const Table& table, Size count, Size width) {
  const Rows rows = rows_of(table);
  require(rows.count == count && rows.width == width, "a parameter has the wrong shape");
  return rows;
}

constexpr Size kNoWindow = std::numeric_limits<Size>::max();

}  // namespace

void Program::embed(Operand out, Size ids, StoredMatrix table, std::optional<Size> first_id) {
  require(first_id.value_or(0) >= 0, "an id is negative");
  ops_.push_back([=](const Frame& frame) {
    const Size count = frame.rows(out).count;
    const Size limit = first_id ? std::numeric_limits<Size>::max() : table.matrix.outputs;
    return Embed{frame.rows(out, count, table.matrix.inputs), frame.indices(ids, count, limit), table.matrix,
                 first_id.value_or(0)};
  });
}

void Program::linear(Operand out, Operand x, StoredParts parts, std::optional<Vector> bias,
                     std::optional<NormWeights> norm, Activation activation, bool gated,
                     std::optional<Operand> residual) {
  const Size outputs = count_outputs(parts), halves = gated ? 2 : 1;
  require(!gated || (parts.size() == 1 && outputs % (2 * kStrip) == 0), "a gate must be whole strips of one matrix");
  Size first = 0;
  for (const StoredMatrix& stored : parts) {
    ops_.push_back([=](const Frame& frame) {
      const Matrix& matrix = stored.matrix;
      require(!norm || norm_of(*norm).size == matrix.inputs, "a fused norm must span the inputs");
      const Size count = frame.rows(x).count;
      const auto own_columns = [&](Operand operand) {
        const Rows all = frame.rows(operand, count, outputs / halves);
        return Rows{count ? all.data + first : nullptr, count, matrix.outputs / halves, all.stride};
      };
      return Linear{
          .out = own_columns(out),
          .x = frame.rows(x, count, matrix.inputs),
          .residual = residual ? own_columns(*residual) : Rows{},
          .matrix = matrix,
          .bias = bias ? bias_of(bias, outputs) + first : nullptr,
          .norm = norm ? norm_of(*norm) : Norm{},
          .activation = activation,
          .gated = gated,
      };
    });
    first += stored.matrix.outputs;
  }
}

void Program::stacked_linear(Operand out, Operand x, SharedStack stored) {
  ops_.push_back([=](const Frame& frame) {
    const Stack& stack = stored->stack;
    const Size count = frame.rows(x).count, members = stack.members.size();
    return StackedLinear{frame.rows(out, count, members * stack.outputs), frame.rows(x, count, members * stack.inputs),
                         stack};
  });
}

void Program::slotted_linear(Operand out, std::optional<Operand> x, std::optional<Operand> addend, Size slots,
                             std::optional<Size> ids, std::shared_ptr<const StoredSlots> stored, Size first_id) {
  constexpr Size kMostIds = Size{1} << 40;
  require(x.has_value() != ids.has_value(), "a slotted product takes either inputs or ids");
  require(first_id >= 0 && first_id < kMostIds, "an id is out of range");
  ops_.push_back([=](const Frame& frame) {
    const Size count = frame.rows(out).count;
    return SlottedLinear{
        .out = frame.rows(out, count, stored->outputs),
        .x = x ? frame.rows(*x, count, stored->inputs) : Rows{},
        .addend = addend ? frame.rows(*addend, count, stored->outputs) : Rows{},
        .slots = frame.indices(slots, count, stored->matrices.size()),
        .matrices = stored->matrices,
        .element = stored->element,
        .ids = ids ? frame.indices(*ids, count, kMostIds) : nullptr,
        .first_id = first_id,
    };
  });
}

void Program::route(Operand out, Operand x, std::optional<Vector> bias, Routing rule) {
  ops_.push_back([=](const Frame& frame) {
    const Rows logits = frame.rows(x);
    require(rule.groups >= 1 && logits.width % rule.groups == 0, "each group needs whole experts");
    const Size size = logits.width / rule.groups;
    require(rule.top_groups >= 1 && rule.top_groups <= rule.groups, "there are not so many groups");
    require(rule.top_k >= 1 && rule.top_k <= rule.top_groups * size && rule.group_top_k >= 1 &&
                rule.group_top_k <= size,
            "there are not so many experts");
    return Route{frame.rows(out, logits.count, logits.width), logits, bias_of(bias, logits.width), rule};
  });
}

void Program::experts(Operand out, Operand x, Operand routing, SharedStack first, SharedStack second,
                      Activation activation, std::optional<Clamping> clamping) {
  ops_.push_back([=](const Frame& frame) {
    const Stack &gate_up = first->stack, &down = second->stack;
    require(gate_up.members.size() == down.members.size() && gate_up.outputs == 2 * down.inputs,
            "the experts' two stacks do not fit each other");
    require((gate_up.outputs + down.outputs) * Size{sizeof(float)} <= Team::kSharedBytes, "an expert is too wide");
    const Size count = frame.rows(x).count;
    const Size members = down.members.size();
    Experts call{frame.rows(out, count, down.outputs), frame.rows(x, count, gate_up.inputs),
                 frame.rows(routing, count, members), gate_up, down, activation, {}, {}, 0, 0};
    if (clamping) {
      call.gate_up_biases = rows_of(std::get<0>(*clamping), members, gate_up.outputs);
      call.down_biases = rows_of(std::get<1>(*clamping), members, down.outputs);
      call.limit = std::get<2>(*clamping), call.gate_slope = std::get<3>(*clamping);
    }
    return call;
  });
}

void Program::normalize(Operand out, Operand x, NormWeights weights, Size groups) {
  ops_.push_back([=](const Frame& frame) {
    const Rows input = frame.rows(x);
    Norm norm = norm_of(weights);
    require(input.width % norm.size == 0, "a norm's size must divide the features");
    require(groups >= 1 && norm.size % groups == 0 && (groups == 1 || !norm.bias),
            "a norm cannot have these groups");
    norm.size /= groups, norm.groups = groups;
    return Normalize{frame.rows(out, input.count, input.width), input, norm};
  });
}

void Program::rotary(Operand out, Operand x, Size positions, Table table, Size head_size) {
  ops_.push_back([=](const Frame& frame) {
    const Rows input = frame.rows(x);
    const Rows angles = rows_of(table);
    require(head_size >= 1 && input.width % head_size == 0, "the features must be whole heads");
    require(angles.width % 2 == 0 && angles.width <= head_size, "the table does not fit a head");
    return Rotary{frame.rows(out, input.count, input.width), input, angles,
                  frame.indices(positions, input.count, angles.count), head_size};
  });
}

void Program::attention(Operand out, Operand query, std::optional<Operand> key, std::optional<Operand> value,
                        Size layer, float scale, std::optional<Size> window, std::optional<float> soft_cap,
                        std::optional<Vector> sinks) {
  require(key.has_value() == value.has_value(), "keys and values come together");
  if (key) {
    ops_.push_back([=](const Frame& frame) {
      const KvLayer& cache = frame.cache(layer);
      const Size count = frame.sequences().tokens, width = cache.heads * cache.head_size;
      return StoreKv{frame.rows(*key, count, width), frame.rows(*value, count, width),
                     frame.sequences().pieces_of(cache), cache};
    });
  }
  ops_.push_back([=](const Frame& frame) {
    const KvLayer& cache = frame.cache(layer);
    require(cache.kind != KvKind::latent, "the cache's layer is of another kind");
    const Size count = frame.sequences().tokens, width = frame.rows(query).width;
    require(width % (cache.heads * cache.head_size) == 0, "each KV head needs whole query heads");
    require(window.value_or(1) >= 1, "a window must hold a token");
    return Attend{frame.rows(out, count, width), frame.rows(query, count, width), {}, {}, {},
                  frame.sequences().pieces_of(cache), cache, scale, window.value_or(kNoWindow),
                  soft_cap.value_or(0), bias_of(sinks, width / cache.head_size)};
  });
}

void Program::latent_attention(Operand out, Operand query, Operand rope_query, Operand latent,
                               Operand rope_key, Size layer, float scale) {
  ops_.push_back([=](const Frame& frame) {
    const KvLayer& cache = frame.cache(layer);
    require(cache.kind == KvKind::latent, "the cache's layer is of another kind");
    const Size count = frame.sequences().tokens, size = frame.rows(latent).width;
    return StoreKv{frame.rows(rope_key, count, cache.head_size - size), frame.rows(latent, count, size),
                   frame.sequences().pieces_of(cache), cache};
  });
  ops_.push_back([=](const Frame& frame) {
    const Size count = frame.sequences().tokens, size = frame.rows(latent).width;
    const Size heads = frame.rows(query).width / size;
    return Attend{frame.rows(out, count, heads * size), frame.rows(query, count, heads * size),
                  frame.rows(rope_query, count, heads * frame.rows(rope_key).width), {}, {},
                  frame.sequences().pieces_of(frame.cache(layer)), frame.cache(layer), scale, kNoWindow};
  });
}

void Program::encoder_attention(Operand out, Operand query, Operand key, Operand value, Size heads, float scale,
                                std::optional<Size> radius, std::optional<Table> bias) {
  ops_.push_back([=](const Frame& frame) {
    const Size count = frame.sequences().tokens, width = frame.rows(query).width;
    require(radius.value_or(0) >= 0 && radius.value_or(0) < kNoWindow, "a radius cannot be that");
    const Rows biases = bias ? rows_of(*bias, heads, bias->shape(1)) : Rows{};
    for (const Piece& piece : frame.sequences().pieces[0]) {
      require(!bias || 2 * piece.sequence_len - 1 <= biases.width, "the bias does not reach across a sequence");
    }
    require(heads >= 1 && width % heads == 0, "the features must be whole heads");
    require(frame.sequences().are_all_fresh, "an encoder needs each sequence whole");
    return Attend{frame.rows(out, count, width), frame.rows(query, count, width), {},
                  frame.rows(key, count, width), frame.rows(value, count, width), frame.sequences().pieces[0],
                  KvLayer{.heads = heads, .head_size = width / heads}, scale, radius ? *radius + 1 : kNoWindow,
                  0, nullptr, biases};
  });
}

void Program::convolve(Operand out, Operand x, Table taps, Activation activation, Size layer) {
  ops_.push_back([=](const Frame& frame) {
    const auto& state = frame.cache<StateLayer>(layer);
    const Size count = frame.sequences().tokens, width = state.conv_size();
    return Convolve{frame.rows(out, count, width), frame.rows(x, count, width),
                    rows_of(taps, state.conv_width + 1, width), activation, frame.turns(), state};
  });
}

void Program::recur(Operand out, Operand query, Operand key, Operand value, Operand interval,
                    std::optional<Operand> strength, Table rates, Size layer) {
  ops_.push_back([=](const Frame& frame) {
    const auto& state = frame.cache<StateLayer>(layer);
    const Size count = frame.sequences().tokens;
    require(state.key_size > 0, "the cache's layer is of another kind");
    const Size keys = state.groups * state.key_size, values = state.heads * state.value_size;
    return Recur{
        .out = frame.rows(out, count, values),
        .query = frame.rows(query, count, keys),
        .key = frame.rows(key, count, keys),
        .value = frame.rows(value, count, values),
        .interval = frame.rows(interval, count, state.heads),
        .strength = strength ? frame.rows(*strength, count, state.heads) : Rows{},
        .rates = rows_of(rates, strength ? 2 : 3, state.heads),
        .turns = frame.turns(),
        .state = state,
    };
  });
}

void Program::activate(Operand out, Operand x, Activation activation, bool gated) {
  ops_.push_back([=](const Frame& frame) {
    const Rows result = frame.rows(out);
    const Rows input = frame.rows(x, result.count, result.width * (gated ? 2 : 1));
    const auto [number, first, _] = x;
    const Rows factor = gated ? frame.rows({number, first + result.width, result.width}) : Rows{};
    return Activate{result, input, factor, activation};
  });
}

void Program::gate(Operand out, Operand x, Operand gate, Activation activation) {
  ops_.push_back([=](const Frame& frame) {
    const Rows result = frame.rows(out);
    return Activate{result, frame.rows(gate, result.count, result.width),
                    frame.rows(x, result.count, result.width), activation};
  });
}

void Program::scale(Operand out, Operand x, float factor) {
  ops_.push_back([=](const Frame& frame) {
    const Rows result = frame.rows(out);
    return Activate{result, frame.rows(x, result.count, result.width), {}, Activation::none, factor};
  });
}

void Program::scale_features(Operand out, Operand x, Vector factors) {
  ops_.push_back([=](const Frame& frame) {
    const Rows result = frame.rows(out);
    const Rows repeated{const_cast<float*>(bias_of(factors, result.width)), result.count, result.width, 0};
    return Activate{result, frame.rows(x, result.count, result.width), repeated, Activation::none};
  });
}

void Program::soft_cap(Operand out, Operand x, float bound) {
  ops_.push_back([=](const Frame& frame) {
    const Rows result = frame.rows(out);
    return Activate{result, frame.rows(x, result.count, result.width), {}, Activation::tanh, bound, 1 / bound};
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

void Program::look_up(Operand out, Size ids, Table table, std::optional<Size> first_id) {
  require(first_id.value_or(0) >= 0, "an id is negative");
  ops_.push_back([=](const Frame& frame) {
    const Rows rows = rows_of(table);
    const Size count = frame.rows(out).count, limit = first_id ? std::numeric_limits<Size>::max() : rows.count;
    return SelectRows{frame.rows(out, count, rows.width), rows, frame.indices(ids, count, limit), first_id.value_or(0)};
  });
}

void Program::gather(Operand out, Operand x, std::shared_ptr<const StoredExchange> stored, bool sums) {
  ops_.push_back([=](const Frame& frame) {
    const Rows input = frame.rows(x);
    const Size width = input.width * (sums ? 1 : stored->exchange.ranks);
    return Gather{frame.rows(out, input.count, width), input, &stored->exchange, sums};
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
  require(!matrix.coding, "a coded matrix is packed from codes");
  require(matrix.format != Format::grouped4, "that format is only ever loaded");
  require(Size(source.size()) == matrix.outputs * matrix.inputs * element_bytes(element),
          "the weight has the wrong size");
  const Call call = Pack{matrix, reinterpret_cast<const std::byte*>(source.data()), element};
  const nb::gil_scoped_release release;
  executor.run({&call, 1});
}

void pack_codes(Executor& executor, const StoredMatrix& target, const std::vector<PlaneBytes>& planes,
                BlockBytes scales, const std::array<std::optional<BlockBytes>, 4>& factors, std::uint8_t flip) {
  require(target.matrix.coding, "the matrix is not coded");
  const Coding& coding = *target.matrix.coding;
  const auto blocks_of = [&](const BlockBytes& bytes) {
    require(Size(bytes.shape(0)) == target.matrix.outputs && Size(bytes.shape(1)) == coding.columns / coding.block &&
                (bytes.shape(2) == 1 || (bytes.shape(2) > 1 && bytes.stride(2) == 1)),
            "a source needs adjacent bytes for each block of each output");
    return SourceBlocks{bytes.data(), bytes.stride(0), bytes.stride(1), Size(bytes.shape(2))};
  };
  const auto factor_of = [&](const std::optional<BlockBytes>& bytes, bool is_wanted, bool is_float) {
    require(bytes.has_value() == is_wanted, "the factors are not those of the coding");
    if (!bytes) return SourceBlocks{};
    const SourceBlocks blocks = blocks_of(*bytes);
    require(is_float ? blocks.size == element_bytes(coding.element)
                     : coding.block / group_of(coding.form) % blocks.size == 0,
            "a factor has the wrong size");
    return blocks;
  };

  std::vector<SourcePlane> sources;
  int all_bits = 0;
  for (const auto& [bytes, bits, span] : planes) {
    const SourceBlocks blocks = blocks_of(bytes);
    require(bits >= 1 && bits <= 8 && std::has_single_bit(unsigned(bits)) && blocks.size * 8 == coding.block * bits &&
                span >= 1 && blocks.size % span == 0,
            "a plane does not hold a block's codes");
    require((all_bits += bits) <= bits_of(coding.form), "the codes have too many bits");
    sources.push_back({blocks, bits, span});
  }
  const Call call = PackCodes{
      .matrix = target.matrix,
      .planes = sources,
      .scales = factor_of(scales, true, true),
      .offsets = factor_of(factors[0], coding.offsets, true),
      .subscales = factor_of(factors[1], coding.subscales, false),
      .zeros = factor_of(factors[2], coding.zeros, false),
      .suboffsets = factor_of(factors[3], coding.suboffsets, false),
      .flip = flip,
  };
  const nb::gil_scoped_release release;
  executor.run({&call, 1});
}

}  // namespace bedplate
