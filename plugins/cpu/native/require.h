#pragma once

#include <stdexcept>

namespace bedplate {

// The kernels trust their arguments, so all that comes from Python passes through here.
inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

}  // namespace bedplate
