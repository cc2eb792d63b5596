// The threads of one parallel region, and how they share a call's work.
#pragma once

#include <atomic>
#include <thread>

#include "layout.h"

namespace bedplate {

constexpr Size kCacheLine = 64;

struct Range {
  Size begin, end;

  Size size() const { return end - begin; }
  // One of `parts` consecutive ranges, whose sizes differ by at most one.
  Range part(Size index, Size parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }
};

struct Team {
  alignas(kCacheLine) std::atomic<Size> claimed{0};
  alignas(kCacheLine) std::atomic<int> arrived{0};
  alignas(kCacheLine) std::atomic<unsigned> round{0};
};

class Thread {
 public:
  Thread(Team& team, int index, int count, std::byte* scratch)
      : index(index), count(count), scratch(scratch), team_(team) {}

  const int index, count;
  std::byte* const scratch;  // private to this thread, and aligned to a cache line

  // This thread's even share of items that all cost the same.
  Range share(Size items) const { return Range{0, items}.part(index, count); }

  // Has each item done by whichever thread is free. Use it at most once between two waits.
  template <class Work>
  void claim_each(Size items, Work work) {
    for (Size item = index; item < items;) {
      work(item);
      if (items <= count) break;
      item = count + team_.claimed.fetch_add(1, std::memory_order_relaxed);
    }
  }

  // A step has hundreds of these, and OpenMP's own barrier makes a system call for each.
  void wait_for_all() {
    const unsigned round = team_.round.load(std::memory_order_relaxed);
    if (team_.arrived.fetch_add(1, std::memory_order_acq_rel) == count - 1) {
      team_.arrived.store(0, std::memory_order_relaxed);
      team_.claimed.store(0, std::memory_order_relaxed);
      team_.round.store(round + 1, std::memory_order_release);
      return;
    }
    for (Size spins = 0; team_.round.load(std::memory_order_acquire) == round; ++spins) {
      // On a crowded machine, the thread that we wait for may need this very core.
      if (spins < kMostSpins) relax();
      else std::this_thread::yield();
    }
  }

 private:
  static constexpr Size kMostSpins = 1000;

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  Team& team_;
};

// Hands out a thread's scratch memory. Given none, it only adds up what would be taken.
class Scratch {
 public:
  explicit Scratch(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(Size count) {
    const Size offset = used_bytes_;
    used_bytes_ += round_up(count * Size{sizeof(T)}, kCacheLine);
    return memory_ ? reinterpret_cast<T*>(memory_ + offset) : nullptr;
  }
  Size used_bytes() const { return used_bytes_; }

 private:
  std::byte* memory_;
  Size used_bytes_ = 0;
};

}  // namespace bedplate
