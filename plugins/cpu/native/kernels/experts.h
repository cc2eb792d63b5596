// Stacks of matrices: one for each head, or one for each expert, and the choice among experts.
#pragma once

#include <numeric>

#include "linear.h"
#include "rowwise.h"

namespace bedplate::BEDPLATE_LEVEL {

// Calls visit(product, first output) for each part. Its product fills those columns of `out`.
template <class Visit>
void for_parts(Parts parts, const float* bias, Rows out, Rows x, Visit visit) {
  Size first = 0;
  for (const Matrix& part : parts) {
    const Rows own{out.data + first, out.count, part.outputs, out.stride};
    visit(Linear{own, x, {}, part, bias ? bias + first : nullptr, {}, Activation::none, false}, first);
    first += part.outputs;
  }
}

// Does these strips of a linear layer on this thread alone.
inline void run_alone(const Linear& call, Range strips, std::byte* memory) {
  with_codec_of(call.matrix, [&]<class Codec>(Codec) {
    const Range rows{0, call.out.count};
    const Size blocks = divide_up(rows.size(), most_staged_rows());
    Scratch scratch(memory);
    LinearBlock<Codec> block(call, scratch);
    for (Size i = 0; i < blocks; ++i) block.run(rows.part(i, blocks), strips);
  });
}

// For any member, and any number of rows up to these. A lone row has a wider tile than a few have.
inline Size linear_scratch_bytes(const Stack& stack, Size rows) {
  Size bytes = 0;
  for (const Matrix& part : stack.kinds) {
    for (const Size count : {rows, Size{1}}) {
      Scratch scratch;
      reserve(Linear{{.count = count}, {}, {}, part, nullptr, {}, Activation::none, false}, scratch);
      bytes = std::max(bytes, scratch.used_bytes());
    }
  }
  return bytes;
}

inline void reserve(const StackedLinear& call, Scratch& scratch) {
  scratch.take<std::byte>(linear_scratch_bytes(call.stack, call.out.count));
}

inline void run(const StackedLinear& call, Thread& thread) {
  if (call.out.count == 0) return;
  const Stack& stack = call.stack;
  thread.claim_each(stack.members.size(), [&](Size index) {
    const Rows out{call.out.data + index * stack.outputs, call.out.count, stack.outputs, call.out.stride};
    const Rows x{call.x.data + index * stack.inputs, call.x.count, stack.inputs, call.x.stride};
    for_parts(stack.members[index], nullptr, out, x, [&](const Linear& part, Size) {
      run_alone(part, {0, part.matrix.strips()}, thread.scratch);
    });
    return 1;
  });
}

// Marks the `count` highest that are open, the lowest index first among equals, and returns their sum.
inline float take_best(const float* ranks, Range among, Size count, bool* is_open, bool* is_taken) {
  float sum = 0;
  for (; count; --count) {
    Size best = -1;
    for (Size i = among.begin; i < among.end; ++i) {
      if (is_open[i] && !is_taken[i] && (best < 0 || ranks[i] > ranks[best])) best = i;
    }
    is_taken[best] = true, sum += ranks[best];
  }
  return sum;
}

class Router {
 public:
  Router(const Route& call, Scratch& scratch)
      : call_(call),
        size_(call.x.width),
        ranks_(scratch.take<float>(size_)),
        merits_(scratch.take<float>(size_)),
        is_open_(scratch.take<bool>(size_)),
        is_taken_(scratch.take<bool>(size_)) {}

  void route(const float* logits, float* scores) {
    const Routing& rule = call_.rule;
    score(logits, scores);
    for (Size i = 0; i < size_; ++i) ranks_[i] = scores[i] + (call_.bias ? call_.bias[i] : 0);
    std::fill_n(is_open_, size_, true);
    if (rule.top_groups < rule.groups) close_groups();
    std::fill_n(is_taken_, size_, false);
    take_best(ranks_, {0, size_}, rule.top_k, is_open_, is_taken_);
    float total = 1e-20f;
    for (Size i = 0; i < size_; ++i) total += scores[i] = is_taken_[i] ? scores[i] : 0;
    scale_each(scores, rule.normalises ? rule.scale / total : rule.scale, scores, size_);
  }

 private:
  void score(const float* logits, float* scores) const {
    if (call_.rule.is_sigmoid) {
      return for_vectors(size_, [&](Size i, Size n) {
        store(scores + i, activate(load(logits + i, n), Activation::sigmoid), n);
      });
    }
    const float peak = *std::max_element(logits, logits + size_);
    for_vectors(size_, [&](Size i, Size n) { store(scores + i, exp2((load(logits + i, n) - peak) * kLog2E), n); });
    float total = 0;
    for (Size i = 0; i < size_; ++i) total += scores[i];
    scale_each(scores, 1 / total, scores, size_);
  }

  void close_groups() {
    const Routing& rule = call_.rule;
    std::fill_n(is_taken_, size_, false);
    for (Size group = 0; group < rule.groups; ++group) {
      const Range members = Range{0, size_}.part(group, rule.groups);
      merits_[group] = take_best(ranks_, members, rule.group_top_k, is_open_, is_taken_);
    }
    std::fill_n(is_taken_, size_, false);
    take_best(merits_, {0, rule.groups}, rule.top_groups, is_open_, is_taken_);
    for (Size i = 0; i < size_; ++i) is_open_[i] = is_taken_[i / (size_ / rule.groups)];
  }

  const Route& call_;
  const Size size_;
  float *const ranks_, *const merits_;
  bool *const is_open_, *const is_taken_;
};

inline void reserve(const Route& call, Scratch& scratch) { Router(call, scratch); }

inline void run(const Route& call, Thread& thread) {
  Scratch scratch(thread.scratch);
  Router router(call, scratch);
  const Range rows = thread.share(call.out.count);
  for (Size row = rows.begin; row < rows.end; ++row) router.route(call.x[row], call.out[row]);
}

// Works in rounds, each of as many experts as the shared memory has room for. The threads share out
// the first products, then the second ones, and then each adds up its own columns in the experts'
// order. So a token's sum has one order, whatever the other tokens chose.
class Mixer {
  // One expert, with some of its tokens: these rows of the round.
  struct Visit {
    Size expert;
    Range rows;
  };

 public:
  Mixer(const Experts& call, Scratch& scratch)
      : call_(call),
        round_rows_(std::min(kMostRoundRows, Team::kSharedBytes / 4 / (call.gate_up.outputs + call.down.outputs))) {
    const Size rows = std::clamp<Size>(call.x.count, 1, most_staged_rows());
    tokens_ = scratch.take<Size>(round_rows_);
    visits_ = scratch.take<Visit>(round_rows_);
    inputs_ = scratch.take<float>(rows * std::max(call.x.width, call.down.inputs));
    const Size bytes = std::max(linear_scratch_bytes(call.gate_up, rows), linear_scratch_bytes(call.down, rows));
    memory_ = scratch.take<std::byte>(bytes);
  }

  void run(Thread& thread) {
    const Range lines = Range{0, divide_up(call_.out.width, kStrip)}.part(thread.index, thread.count);
    columns_ = {std::min(call_.out.width, lines.begin * kStrip), std::min(call_.out.width, lines.end * kStrip)};
    for (Size row = 0; row < call_.out.count; ++row) std::fill_n(call_.out[row] + columns_.begin, columns_.size(), 0.f);
    shared_ = reinterpret_cast<float*>(thread.shared());
    Size rows = 0, visits = 0;
    for (Size expert = 0; expert < call_.routing.width; ++expert) {
      for (Size token = 0; token < call_.out.count; ++token) {
        if (call_.routing[token][expert] == 0) continue;
        if (!visits || visits_[visits - 1].expert != expert || visits_[visits - 1].rows.size() == most_staged_rows()) {
          visits_[visits++] = {expert, {rows, rows}};
        }
        tokens_[rows] = token;
        visits_[visits - 1].rows.end = ++rows;
        if (rows == round_rows_) run_round(visits, thread), rows = visits = 0;
      }
    }
    if (visits) run_round(visits, thread);
  }

 private:
  static constexpr Size kMostRoundRows = 1024;

  bool is_clamped() const { return call_.down_biases.data != nullptr; }
  // Where a gate is whole strips of one matrix, the product applies it.
  bool is_fused(Size expert) const {
    return call_.down.inputs % kStrip == 0 && call_.gate_up.members[expert].size() == 1 && !is_clamped();
  }
  const float* bias_of(const Rows& biases, Size expert) const { return is_clamped() ? biases[expert] : nullptr; }

  // The results of a visit's first products, and of its second ones.
  Rows inner_of(const Visit& visit) const {
    const Size stride = call_.gate_up.outputs;
    return {shared_ + visit.rows.begin * stride, visit.rows.size(), is_fused(visit.expert) ? stride / 2 : stride, stride};
  }
  Rows outputs_of(const Visit& visit) const {
    const Size width = call_.down.outputs;
    return {shared_ + round_rows_ * call_.gate_up.outputs + visit.rows.begin * width, visit.rows.size(), width, width};
  }

  void run_round(Size visits, Thread& thread) {
    // With few visits, each is cut so that all threads get equally many pieces.
    const Size threads = thread.count, pieces = visits >= 8 * threads ? 1 : threads / std::gcd(visits, threads);
    for (const auto product : {&Mixer::multiply_gate_up, &Mixer::multiply_down}) {
      thread.claim_each(visits * pieces,
                        [&](Size item) { return (this->*product)(visits_[item / pieces], item % pieces, pieces); });
      thread.wait_for_all();
    }
    for (const Visit& visit : std::span(visits_, visits)) add_outputs(visit);
  }

  // Does one piece of a product, and returns its cost.
  Size multiply_piece(const Linear& call, Size piece, Size pieces) {
    const Range strips = Range{0, divide_up(call.out.width, kStrip)}.part(piece, pieces);
    run_alone(call, strips, memory_);
    return call.out.count * strips.size() * call.x.width * (call.gated ? 2 : 1);
  }

  Size multiply_gate_up(const Visit& visit, Size piece, Size pieces) {
    const Rows x{inputs_, visit.rows.size(), call_.x.width, call_.x.width}, inner = inner_of(visit);
    for (Size i = 0; i < x.count; ++i) std::copy_n(call_.x[tokens_[visit.rows.begin + i]], x.width, x[i]);
    const float* const bias = bias_of(call_.gate_up_biases, visit.expert);
    Size cost = 0;
    for_parts(call_.gate_up.members[visit.expert], bias, inner, x, [&](Linear part, Size) {
      if (is_fused(visit.expert)) part.out = inner, part.activation = call_.activation, part.gated = true;
      cost += multiply_piece(part, piece, pieces);
    });
    return cost;
  }

  Size multiply_down(const Visit& visit, Size piece, Size pieces) {
    const Size size = call_.down.inputs;
    Rows x = inner_of(visit);
    if (!is_fused(visit.expert)) {
      const Rows activated{inputs_, x.count, size, size};
      const Activate gating{activated, x, {x.data + size, x.count, size, x.stride}, call_.activation};
      for (Size i = 0; i < x.count; ++i) is_clamped() ? gate_clamped(x[i], activated[i]) : run_row(gating, i, {0, size});
      x = activated;
    }
    const float* const bias = bias_of(call_.down_biases, visit.expert);
    Size cost = 0;
    for_parts(call_.down.members[visit.expert], bias, outputs_of(visit), x,
              [&](const Linear& part, Size) { cost += multiply_piece(part, piece, pieces); });
    return cost;
  }

  void gate_clamped(const float* inner, float* out) const {
    const Size size = call_.down.inputs;
    const Floats limit = splat(call_.limit);
    for_vectors(size, [&](Size i, Size n) {
      const Floats raw = load(inner + i, n), up = load(inner + size + i, n), gate = raw > limit ? limit : raw;
      const Floats clamped = up > limit ? limit : up < -limit ? -limit : up;
      store(out + i, times_sigmoid(gate, gate * call_.gate_slope) * (clamped + 1.f), n);
    });
  }

  void add_outputs(const Visit& visit) {
    const Rows outputs = outputs_of(visit);
    for (Size i = 0; i < outputs.count; ++i) {
      const Size token = tokens_[visit.rows.begin + i];
      float* const out = call_.out[token] + columns_.begin;
      const float* const added = outputs[i] + columns_.begin;
      const Floats share = splat(call_.routing[token][visit.expert]);
      for_vectors(columns_.size(), [&](Size j, Size n) {
        store(out + j, multiply_add(load(added + j, n), share, load(out + j, n)), n);
      });
    }
  }

  const Experts& call_;
  const Size round_rows_;
  Size* tokens_;
  Visit* visits_;
  float *inputs_, *shared_ = nullptr;
  std::byte* memory_;
  Range columns_{};
};

inline void reserve(const Experts& call, Scratch& scratch) { Mixer(call, scratch); }

inline void run(const Experts& call, Thread& thread) {
  Scratch scratch(thread.scratch);
  Mixer(call, scratch).run(thread);
}

}  // namespace bedplate::BEDPLATE_LEVEL
