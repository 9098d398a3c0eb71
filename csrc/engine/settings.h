#pragma once

#include <cstddef>

#include "collectives/group/group.h"
#include "common/waiter.h"

namespace hvd {

// Python reads and checks these; see docs/settings.md.
struct Settings {
  Tuning tuning;
  std::size_t fusion_bytes = 0;
  Seconds stall_warning{}, stall_shutdown{};  // infinite for never
  bool warnings = true;
};

}  // namespace hvd
