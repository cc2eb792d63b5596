// AMX's instructions. The tests put an emulation in the place of this file.
//
// They are assembly because GCC's intrinsics do not say what memory they read, so it drops stores.
#pragma once

#include "../layout.h"

namespace bedplate::tiles {

inline void configure(const void* config) { asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory"); }
inline void release() { asm volatile("tilerelease"); }

template <int Tile>
void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Tile>
void load(const void* rows, Size stride_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride_bytes), "i"(Tile) : "memory");
}

template <int Tile>
void store(void* rows, Size stride_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride_bytes), "i"(Tile) : "memory");
}

// The inputs are signed, and the weights unsigned.
template <int Sums, int Inputs, int Weights>
void dot_bytes() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
}

template <int Sums, int Inputs, int Weights>
void dot_bfloat16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
}

}  // namespace bedplate::tiles
