// The threads of one parallel region, and how they share a call's work.
#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

#include "layout.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace bedplate {

constexpr Size kCacheLine = 64;

// Under AddressSanitizer, each piece of scratch ends in a gap that may not be touched.
#ifdef __SANITIZE_ADDRESS__
constexpr Size kGuardBytes = kCacheLine;
#else
constexpr Size kGuardBytes = 0;
#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

struct Range {
  Size begin, end;

  Size size() const { return end - begin; }
  bool contains(Size index) const { return begin <= index && index < end; }
  // One of `parts` consecutive ranges, whose sizes differ by at most one.
  Range part(Size index, Size parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }
};

// One turn of waiting for another core. On a crowded machine, what we wait for may need this very one.
inline void back_off(Size spins) {
  constexpr Size kMostSpins = 1000;
  if (spins >= kMostSpins) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// How many threads, or groups of them, have reached a barrier.
struct alignas(kCacheLine) Arrivals {
  // Threads arrive in a tree, so that no more than this many take turns with one cache line.
  static constexpr int kFanIn = 8;

  std::atomic<int> count{0};
};

struct Team {
  static constexpr Size kSharedBytes = 16 << 20;

  std::byte* shared;   // scratch for all, aligned to a cache line
  Arrivals* arrivals;  // one for each thread is enough
  // Items are dealt out in turn, so that the threads' work can be counted without a core for each.
  bool deals_items;
  alignas(kCacheLine) std::atomic<Size> claimed{0};
  alignas(kCacheLine) std::atomic<unsigned> round{0};
};

class Thread {
 public:
  Thread(Team& team, int index, int count, std::byte* scratch)
      : index(index), count(count), scratch(scratch), team_(team) {}

  const int index, count;
  std::byte* const scratch;  // private to this thread, and aligned to a cache line
  Size work = 0;             // what it has taken so far, in the units of the kernel that runs

  std::byte* shared() const { return team_.shared; }

  // This thread's even share of items that all cost the same.
  Range share(Size items) {
    const Range own = Range{0, items}.part(index, count);
    work += own.size();
    return own;
  }

  // The same for floats, in whole cache lines, so that no two threads write to one.
  Range share_lines(Size floats) {
    const Range lines = share(divide_up(floats, kStrip));
    return {std::min(floats, lines.begin * kStrip), std::min(floats, lines.end * kStrip)};
  }

  // Has each item done by whichever thread is free. Use it at most once between two waits.
  // `visit` returns the item's cost.
  template <class Visit>
  void claim_each(Size items, Visit visit) {
    for (Size item = index; item < items;) {
      work += visit(item);
      if (items <= count) break;
      item = count + (team_.deals_items ? item : team_.claimed.fetch_add(1, std::memory_order_relaxed));
    }
  }

  // A step has hundreds of these, and OpenMP's own barrier makes a system call for each.
  void wait_for_all() {
    const unsigned round = team_.round.load(std::memory_order_relaxed);
    if (arrives_last()) {
      team_.claimed.store(0, std::memory_order_relaxed);
      team_.round.store(round + 1, std::memory_order_release);
      return;
    }
    for (Size spins = 0; team_.round.load(std::memory_order_acquire) == round; ++spins) back_off(spins);
  }

 private:
  // The last of each group goes on to stand for it in the level above.
  bool arrives_last() {
    constexpr int kFanIn = Arrivals::kFanIn;
    Arrivals* level = team_.arrivals;
    for (int place = index, members = count; members > 1; place /= kFanIn) {
      std::atomic<int>& arrived = level[place / kFanIn].count;
      const int expected = std::min(kFanIn, members - place / kFanIn * kFanIn);
      if (arrived.fetch_add(1, std::memory_order_acq_rel) < expected - 1) return false;
      arrived.store(0, std::memory_order_relaxed);
      members = divide_up(members, kFanIn);
      level += members;
    }
    return true;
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
    const Size size_bytes = count * Size{sizeof(T)};
    used_bytes_ += round_up(size_bytes + kGuardBytes, kCacheLine);
    if (!memory_) return nullptr;
    ASAN_POISON_MEMORY_REGION(memory_ + offset, used_bytes_ - offset);
    ASAN_UNPOISON_MEMORY_REGION(memory_ + offset, size_bytes);
    return reinterpret_cast<T*>(memory_ + offset);
  }
  Size used_bytes() const { return used_bytes_; }

 private:
  std::byte* memory_;
  Size used_bytes_ = 0;
};

}  // namespace bedplate
