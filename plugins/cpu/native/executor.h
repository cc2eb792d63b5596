// Runs calls on a team of threads, with the kernels of one instruction set.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "calls.h"
#include "team.h"
#include "timing.h"

namespace bedplate {

// The levels that this processor can run, from the lowest to the best.
std::vector<std::string> supported_levels();

// The CPUs that OpenMP binds its threads to. Empty unless a variable such as OMP_PLACES asks it to.
std::vector<int> cpus_of_places();

class Executor {
 public:
  Executor(const std::string& level, int threads);

  // One parallel region, with a barrier between calls.
  void run(std::span<const Call> calls);

  // Records when each call ran, and how evenly it was shared, up to this many of them. With
  // `deals_items`, a thread's share does not depend on when it ran.
  void start_timing(Size most_calls, bool deals_items);
  std::vector<Timing> stop_timing();

  // Gives whatever else the calling thread does with OpenMP, torch included, the same team.
  void adopt_calling_thread() const;
  // The kernel's ids for the calling thread's team, where the system has such ids.
  std::vector<long> thread_ids() const;

 private:
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };

  const Kernels& kernels_;
  const int threads_;
  std::mutex running_;
  std::vector<Line> scratch_;
  std::vector<Timing> timings_;
  Size most_timings_ = 0;
  bool deals_items_ = false;
  std::vector<Arrivals> arrivals_;
  const std::unique_ptr<Line[]> shared_{new Line[Team::kSharedBytes / kCacheLine]};
};

}  // namespace bedplate
