#include "executor.h"

#include <omp.h>

#include <algorithm>
#include <utility>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "require.h"
#include "system.h"

namespace bedplate {

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx2_vnni { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512_vnni { extern const Kernels kernels; }
namespace amx { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace neon_dotprod { extern const Kernels kernels; }
namespace neon_i8mm { extern const Kernels kernels; }
namespace neon_bf16 { extern const Kernels kernels; }

namespace {

struct Level {
  const char* name;
  const Kernels* kernels;
};

#ifdef BEDPLATE_EMULATES_AMX
constexpr bool kEmulatesAmx = true;
#else
constexpr bool kEmulatesAmx = false;
#endif

std::vector<Level> find_levels() {
  std::vector<Level> levels{{"portable", &portable::kernels}};
#ifdef __x86_64__
  // The builtin also asks whether the system saves the registers, but lacks some names.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (!(has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return levels;
  levels.push_back({"avx2", &avx2::kernels});
#ifdef BEDPLATE_HAS_AVX2_VNNI
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI)) {
    levels.push_back({"avx2_vnni", &avx2_vnni::kernels});
  }
#endif
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    levels.push_back({"avx512", &avx512::kernels});
    if (!__builtin_cpu_supports("avx512vnni")) return levels;
    levels.push_back({"avx512_vnni", &avx512_vnni::kernels});
#ifdef BEDPLATE_HAS_AMX
    constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;  // bfloat16, tiles and int8
    if (kEmulatesAmx || (__get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kAmx) == kAmx)) {
      levels.push_back({"amx", &amx::kernels});
    }
#endif
  }
#elif defined(__aarch64__)
  const ArmFeatures features = arm_features();
  levels.push_back({"neon", &neon::kernels});
  if (!features.dotprod) return levels;
  levels.push_back({"neon_dotprod", &neon_dotprod::kernels});
#ifdef BEDPLATE_HAS_I8MM
  if (!features.i8mm) return levels;
  levels.push_back({"neon_i8mm", &neon_i8mm::kernels});
  if (features.bf16) levels.push_back({"neon_bf16", &neon_bf16::kernels});
#endif
#endif
  return levels;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Level& level : find_levels()) {
    if (name != level.name) continue;
    require(name != "amx" || kEmulatesAmx || request_amx(), "the system does not let this process use AMX");
    return *level.kernels;
  }
  throw std::invalid_argument("this processor cannot run the level " + name);
}

}  // namespace

std::vector<std::string> supported_levels() {
  std::vector<std::string> names;
  for (const Level& level : find_levels()) names.push_back(level.name);
  return names;
}

std::vector<int> cpus_of_places() {
  std::vector<int> cpus;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const std::size_t before = cpus.size();
    cpus.resize(before + omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cpus.data() + before);
  }
  return cpus;
}

Executor::Executor(const std::string& level, int threads)
    : kernels_(kernels_named(level)), threads_(threads) {
  require(threads >= 1, "an executor needs a thread");
  arrivals_ = std::vector<Arrivals>(threads);
}

void Executor::run(std::span<const Call> calls) {
  const std::lock_guard lock(running_);
  Size lines = 0;
  for (const Call& call : calls) lines = std::max(lines, kernels_.scratch_bytes(call) / kCacheLine);
  if (Size(scratch_.size()) < lines * threads_) scratch_ = std::vector<Line>(lines * threads_);

  const Size timed = std::min<Size>(calls.size(), most_timings_ - Size(timings_.size()));
  std::vector<std::int64_t> starts(timed ? calls.size() + 1 : 0);
  std::vector<Size> work(timed * threads_);

  Team team{reinterpret_cast<std::byte*>(shared_.get()), arrivals_.data(), timed && deals_items_};
#pragma omp parallel num_threads(threads_)
  {
    // OpenMP may give fewer threads than were asked for.
    const int index = omp_get_thread_num();
    auto* scratch = reinterpret_cast<std::byte*>(scratch_.data() + index * lines);
    Thread thread(team, index, omp_get_num_threads(), scratch);
    for (Size i = 0; i < Size(calls.size()); ++i) {
      if (i) thread.wait_for_all();
      if (timed && index == 0) starts[i] = now_ns();
      kernels_.run(calls[i], thread);
      if (i < timed) work[i * threads_ + index] = std::exchange(thread.work, 0);
    }
  }
  if (timed) starts.back() = now_ns();
  for (Size i = 0; i < timed; ++i) {
    const float imbalance = imbalance_of({work.data() + i * threads_, std::size_t(threads_)});
    timings_.emplace_back(name_of(calls[i]), starts[i], starts[i + 1], imbalance);
  }
}

void Executor::start_timing(Size most_calls, bool deals_items) {
  require(most_calls >= 0, "the number of calls to time is negative");
  const std::lock_guard lock(running_);
  timings_.clear();
  most_timings_ = most_calls;
  deals_items_ = deals_items;
}

std::vector<Timing> Executor::stop_timing() {
  const std::lock_guard lock(running_);
  most_timings_ = 0;
  return std::exchange(timings_, {});
}

void Executor::adopt_calling_thread() const { omp_set_num_threads(threads_); }

std::vector<long> Executor::thread_ids() const {
  std::vector<long> ids(threads_);
#pragma omp parallel num_threads(threads_)
  ids[omp_get_thread_num()] = thread_id();
  std::erase(ids, 0);
  return ids;
}

}  // namespace bedplate
