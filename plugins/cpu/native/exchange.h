// Memory that the tensor ranks of one machine share, through which they gather and sum rows.
#pragma once

#include <atomic>
#include <chrono>

#include "team.h"

namespace bedplate {

// Each rank has a line with its number of turns so far, and two buffers that it fills in alternate
// turns. It can refill one only after all have begun the turn between, and so have read it.
struct Exchange {
  static constexpr Size kBufferFloats = 1 << 18, kRankBytes = kCacheLine + 2 * kBufferFloats * sizeof(float);
  // In place of its turns, for a rank that has left or has given up waiting.
  static constexpr Size kGone = -1;

  std::byte* data;
  Size rank, ranks;
  double timeout_s;

  std::atomic<Size>& turns(Size of) const { return *reinterpret_cast<std::atomic<Size>*>(data + of * kRankBytes); }
  float* buffer(Size of, Size turn) const {
    return reinterpret_cast<float*>(data + of * kRankBytes + kCacheLine) + turn % 2 * kBufferFloats;
  }
  bool is_broken() const { return turns(rank) == kGone; }
  void leave() const { turns(rank) = kGone; }

  // Says that this rank's buffer is filled.
  void publish(Size turn) const {
    Size before = turn - 1;
    if (before != kGone) turns(rank).compare_exchange_strong(before, turn);
  }

  // Returns false, and leaves, if some rank will not fill its buffer.
  bool wait_for_ranks(Size turn) const {
    const auto start = std::chrono::steady_clock::now();
    for (Size of = 0, spins = 0; of < ranks;) {
      const Size done = turns(of).load(std::memory_order_acquire);
      if (done >= turn) {
        ++of;
        continue;
      }
      const double waited_s = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      if (done == kGone || waited_s > timeout_s) return leave(), false;
      if (waited_s < 0.05) back_off(spins++);
      else std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return true;
  }
};
static_assert(std::atomic<Size>::is_always_lock_free);

}  // namespace bedplate
