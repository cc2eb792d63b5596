// What the kernels ask of the operating system. No other native file tells one system from another.
#pragma once

namespace bedplate {

// The system's id for the calling thread, or 0 where threads cannot be bound by one.
long thread_id();

// Gives the heap's free pages back, where the C library can.
void trim_heap();

// Asks for room to save AMX's tiles, without which their first instruction kills the process.
bool request_amx();

struct ArmFeatures {
  bool dotprod = false, i8mm = false, bf16 = false;
};
ArmFeatures arm_features();

}  // namespace bedplate
