// How kernels read memory, which depends on the processor and changes no bit.
#pragma once

#include <cstdlib>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "simd.h"

namespace bedplate::BEDPLATE_LEVEL {

// Most processors read fastest from many streams at once. Zen 5 does so from two that are fetched
// far ahead, into the first-level cache.
constexpr int kFewStreams = 2;
constexpr Size kFewStreamsAheadBytes = 4096;

inline bool is_zen5_or_later() {
#ifdef __AVX512F__
  static const bool is_so = [] {
    // So that the tests can run both kinds of tile on one processor.
    if (const char* forced = std::getenv("BEDPLATE_TEST_ZEN5")) return *forced == '1';
    unsigned signature = 0, unused;
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    return __builtin_cpu_is("amd") && (signature >> 8 & 0xf) + (signature >> 20 & 0xff) >= 0x1a;
  }();
  return is_so;
#else
  return false;
#endif
}

inline bool reads_few_streams(Size rows) { return rows == 1 && is_zen5_or_later(); }

inline void prefetch_floats(const float* x, Size size) {
  for (Size i = 0; i < size; i += kStrip) __builtin_prefetch(reinterpret_cast<void*>(std::uintptr_t(x) + 4 * i), 0, 2);
}

// Fetches the line that lies this far into a stream, for a tile of this many rows and vectors.
template <int Height, std::size_t Width>
ALWAYS_INLINE void prefetch_stream(const void* stream, Size ahead) {
  constexpr bool kHasFew = kLanes == 16 && Height == 1 && Width == kFewStreams;
  __builtin_prefetch(reinterpret_cast<void*>(std::uintptr_t(stream) + ahead), 0, kHasFew ? 3 : 2);
}

}  // namespace bedplate::BEDPLATE_LEVEL
