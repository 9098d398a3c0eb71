// NCCL, found at run time.
#pragma once

#include <string>
#include <vector>

#include "backends/nccl/api.h"

namespace hvd::nccl {

// Where to look for it.
struct Places {
  std::string chosen;                // the user's path. If there is one, nothing else is tried
  std::vector<std::string> bundled;  // the copies in Python's packages, such as torch brings
};

struct Library : Api {
  // Throws Failure, which lists all that was tried. The library is never unloaded.
  explicit Library(const Places& places);

  // Throws Failure for an error.
  void check(const char* what, Result result) const;

  int version = 0;  // 10000 major + 100 minor + patch
};

// "2.28.9"
std::string version_text(int version);

}  // namespace hvd::nccl
