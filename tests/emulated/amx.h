// An emulation of AMX's instructions, from the pseudocode in Intel's Software Developer's Manual.
//
// It stands in for native/kernels/amx_instructions.h, and aborts where a processor would fault.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace bedplate::tiles {

constexpr int kTiles = 8, kMostRows = 16, kMostRowBytes = 64;

struct Tile {
  int rows, row_bytes;
  std::uint8_t data[kMostRows][kMostRowBytes];

  template <class T>
  T get(int row, int index) const {
    T value;
    std::memcpy(&value, data[row] + index * sizeof(T), sizeof(T));
    return value;
  }
  template <class T>
  void set(int row, int index, T value) {
    std::memcpy(data[row] + index * sizeof(T), &value, sizeof(T));
  }
};

// Each thread has its own. A tile without rows is not configured.
inline thread_local Tile state[kTiles];

inline void check(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "Emulated AMX: %s\n", fault);
  std::abort();
}

inline void release() { std::memset(state, 0, sizeof state); }

inline void configure(const void* config) {
  const auto* bytes = static_cast<const std::uint8_t*>(config);
  check(bytes[0] == 1, "#GP: the palette is not 1");
  for (int i = 1; i < 16; ++i) check(bytes[i] == 0, "#GP: the start row or a reserved byte is set");
  release();
  for (int i = 0; i < 16; ++i) {
    const int rows = bytes[48 + i], row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8;
    check(rows <= kMostRows && row_bytes <= kMostRowBytes, "#GP: a tile is too large");
    check((rows == 0) == (row_bytes == 0), "#GP: a tile has only one of its two sizes");
    check(i < kTiles || rows == 0, "#GP: the palette has no such tile");
    if (i < kTiles) state[i].rows = rows, state[i].row_bytes = row_bytes;
  }
}

template <int Number>
Tile& tile() {
  static_assert(0 <= Number && Number < kTiles);
  check(state[Number].rows, "#UD: the tile is not configured");
  check(state[Number].row_bytes % 4 == 0, "#UD: a row is not whole doublewords");
  return state[Number];
}

template <int Number>
void zero() {
  std::memset(tile<Number>().data, 0, sizeof(Tile::data));
}

template <int Number>
void load(const void* rows, std::int64_t stride_bytes) {
  zero<Number>();
  Tile& target = tile<Number>();
  for (int r = 0; r < target.rows; ++r) {
    std::memcpy(target.data[r], static_cast<const char*>(rows) + r * stride_bytes, target.row_bytes);
  }
}

template <int Number>
void store(void* rows, std::int64_t stride_bytes) {
  const Tile& source = tile<Number>();
  for (int r = 0; r < source.rows; ++r) {
    std::memcpy(static_cast<char*>(rows) + r * stride_bytes, source.data[r], source.row_bytes);
  }
}

// Calls visit(c, a, b, m, n) for each element of the destination.
template <int C, int A, int B, class Visit>
void for_elements(Visit visit) {
  static_assert(C != A && C != B && A != B, "#UD: an instruction names a tile twice");
  Tile& c = tile<C>();
  const Tile &a = tile<A>(), &b = tile<B>();
  check(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes / 4 == b.rows, "#UD: the shapes disagree");
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.row_bytes / 4; ++n) visit(c, a, b, m, n);
  }
}

// TDPBSUD
template <int C, int A, int B>
__attribute__((noinline)) void dot_bytes() {
  for_elements<C, A, B>([](Tile& c, const Tile& a, const Tile& b, int m, int n) {
    auto sum = c.get<std::uint32_t>(m, n);
    for (int k = 0; k < a.row_bytes; ++k) sum += a.get<std::int8_t>(m, k) * b.get<std::uint8_t>(k / 4, 4 * n + k % 4);
    c.set(m, n, sum);
  });
}

// TDPBF16PS. Even and odd products have a sum each, and no denormal is read or made.
template <int C, int A, int B>
__attribute__((noinline)) void dot_bfloat16() {
  const auto flush = [](float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; };
  const auto widen = [&](std::uint32_t bits) { return flush(std::bit_cast<float>(bits << 16)); };
  for_elements<C, A, B>([&](Tile& c, const Tile& a, const Tile& b, int m, int n) {
    float sums[2] = {};
    for (int k = 0; k < a.row_bytes / 2; ++k) {
      const float x = widen(a.get<std::uint16_t>(m, k)), y = widen(b.get<std::uint16_t>(k / 2, 2 * n + k % 2));
      sums[k % 2] = flush(std::fma(x, y, sums[k % 2]));
    }
    c.set(m, n, flush(flush(c.get<float>(m, n)) + flush(sums[0] + sums[1])));
  });
}

}  // namespace bedplate::tiles
