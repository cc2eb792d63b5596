// Stacks of matrices: one for each head, or one for each expert, and the choice among experts.
#pragma once

#include <utility>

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
    const Size blocks = divide_up(rows.size(), kMostStagedRows);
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

// The experts take turns, in order, and the threads share each one's outputs. So a token's sum has
// one order, whatever the other tokens chose.
class Mixer {
 public:
  Mixer(const Experts& call, Scratch& scratch)
      : call_(call), most_rows_(std::min(kHalfBytes / inner_bytes(), kMostStagedRows)) {
    const Size rows = std::clamp<Size>(call.x.count, 1, most_rows_);
    tokens_ = scratch.take<Size>(rows);
    inputs_ = {scratch.take<float>(rows * call.x.width), rows, call.x.width, call.x.width};
    outputs_ = {scratch.take<float>(rows * call.out.width), rows, call.out.width, call.out.width};
    const Size size = call.down.inputs;
    activated_ = {scratch.take<float>(rows * size), rows, size, size};
    const Size bytes = std::max(linear_scratch_bytes(call.gate_up, rows), linear_scratch_bytes(call.down, rows));
    memory_ = scratch.take<std::byte>(bytes);
  }

  void run(Thread& thread) {
    const Range strips = thread.share(divide_up(call_.down.outputs, kStrip));
    columns_ = {std::min(call_.out.width, strips.begin * kStrip), std::min(call_.out.width, strips.end * kStrip)};
    for (Size row = 0; row < call_.out.count; ++row) std::fill_n(call_.out[row] + columns_.begin, columns_.size(), 0.f);
    for (Size expert = 0; expert < call_.routing.width; ++expert) {
      Size count = 0;
      for (Size row = 0; row < call_.out.count; ++row) {
        if (call_.routing[row][expert] != 0) tokens_[count++] = row;
        if (count == most_rows_) apply(expert, std::exchange(count, 0), thread);
      }
      if (count) apply(expert, count, thread);
    }
  }

 private:
  // With two halves, one thread can go on to the next turn while another still reads this one's.
  static constexpr Size kHalfBytes = Team::kSharedBytes / 2;

  Size inner_bytes() const { return call_.gate_up.outputs * Size{sizeof(float)}; }

  void gate_clamped(const float* inner, float* out) const {
    const Size size = call_.down.inputs;
    const Floats limit = splat(call_.limit);
    for_vectors(size, [&](Size i, Size n) {
      const Floats raw = load(inner + i, n), up = load(inner + size + i, n), gate = raw > limit ? limit : raw;
      const Floats clamped = up > limit ? limit : up < -limit ? -limit : up;
      store(out + i, times_sigmoid(gate, gate * call_.gate_slope) * (clamped + 1.f), n);
    });
  }

  void apply(Size expert, Size count, Thread& thread) {
    inputs_.count = outputs_.count = activated_.count = count;
    for (Size i = 0; i < count; ++i) std::copy_n(call_.x[tokens_[i]], inputs_.width, inputs_[i]);
    const Size size = call_.down.inputs;
    auto* const shared = reinterpret_cast<float*>(thread.shared() + turns_++ % 2 * kHalfBytes);
    // Where a gate is whole strips of one matrix, the product applies it.
    const bool is_clamped = call_.down_biases.data != nullptr;
    const bool is_fused = size % kStrip == 0 && call_.gate_up.members[expert].size() == 1 && !is_clamped;
    const auto own = [&](const Rows& biases) { return is_clamped ? biases[expert] : nullptr; };
    const Size width = is_fused ? size : 2 * size;
    Rows inner{shared, count, width, width};
    for_parts(call_.gate_up.members[expert], own(call_.gate_up_biases), inner, inputs_, [&](Linear part, Size) {
      if (is_fused) part.out = inner, part.activation = call_.activation, part.gated = true;
      run_alone(part, thread.share(divide_up(part.out.width, kStrip)), memory_);
    });
    thread.wait_for_all();
    if (!is_fused) {
      const Activate gating{activated_, inner, {shared + size, count, size, width}, call_.activation};
      for (Size i = 0; i < count; ++i) is_clamped ? gate_clamped(inner[i], activated_[i]) : run_row(gating, i);
      inner = activated_;
    }
    for_parts(call_.down.members[expert], own(call_.down_biases), outputs_, inner, [&](const Linear& part, Size first) {
      const auto within = [&](Size column) { return std::clamp<Size>(column - first, 0, part.out.width); };
      const Range share{within(columns_.begin), within(columns_.end)};
      if (share.size()) run_alone(part, {share.begin / kStrip, divide_up(share.end, kStrip)}, memory_);
    });
    for (Size i = 0; i < count; ++i) {
      float* const out = call_.out[tokens_[i]] + columns_.begin;
      const float* const added = outputs_[i] + columns_.begin;
      const Floats share = splat(call_.routing[tokens_[i]][expert]);
      for_vectors(columns_.size(), [&](Size j, Size n) {
        store(out + j, multiply_add(load(added + j, n), share, load(out + j, n)), n);
      });
    }
  }

  const Experts& call_;
  const Size most_rows_;
  Size* tokens_;
  Rows inputs_, outputs_, activated_;
  std::byte* memory_;
  Range columns_{};
  Size turns_ = 0;
};

inline void reserve(const Experts& call, Scratch& scratch) { Mixer(call, scratch); }

inline void run(const Experts& call, Thread& thread) {
  Scratch scratch(thread.scratch);
  Mixer(call, scratch).run(thread);
}

}  // namespace bedplate::BEDPLATE_LEVEL
