// When each kernel ran, for a profile.
#pragma once

#include <algorithm>
#include <chrono>
#include <numeric>
#include <string>
#include <tuple>

#include "calls.h"

namespace bedplate {

// A kernel's name, its start and end in nanoseconds since 1970, and its imbalance.
using Timing = std::tuple<std::string, std::int64_t, std::int64_t, float>;

// The busiest thread's work, over the mean.
inline float imbalance_of(std::span<const Size> work) {
  const double total = std::accumulate(work.begin(), work.end(), 0.);
  return total ? std::ranges::max(work) * work.size() / total : 1;
}

inline std::int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

inline std::string name_of(const Call& call) {
  if (const auto* linear = std::get_if<Linear>(&call)) {
    return "linear " + std::to_string(linear->matrix.outputs) + "x" + std::to_string(linear->matrix.inputs);
  }
  static constexpr const char* kNames[] = {
      "pack",   "pack_codes", "embed",     "linear",   "stacked_linear", "route",    "experts", "normalize",
      "rotary", "store_kv",   "attention", "convolve", "recur",          "activate", "add",     "select_rows",
      "gather", "adapter"};
  static_assert(std::size(kNames) == std::variant_size_v<Call>);
  return kNames[call.index()];
}

}  // namespace bedplate
