// Compiled once for each instruction set, with BEDPLATE_LEVEL naming its namespace.

#include "adapters.h"
#include "attention.h"
#include "experts.h"
#include "gather.h"
#include "linear.h"
#include "packing.h"
#include "recurrence.h"
#include "rowwise.h"

namespace bedplate::BEDPLATE_LEVEL {

extern const Kernels kernels;

constinit const Kernels kernels{
    .scratch_bytes =
        [](const Call& call) {
          Scratch scratch;
          std::visit([&](const auto& arguments) { reserve(arguments, scratch); }, call);
          return scratch.used_bytes();
        },
    .run =
        [](const Call& call, Thread& thread) {
          std::visit([&](const auto& arguments) { run(arguments, thread); }, call);
        },
};

}  // namespace bedplate::BEDPLATE_LEVEL
