#pragma once

#include <pthread.h>

namespace hvd {

// A forked child has copies of its parent's engines, but not their threads or their place in the
// job, so it must neither use them nor stop them. Sees only the forks after the first call.
inline bool is_forked_child() {
  static bool forked = false;
  [[maybe_unused]] static const int watching =
      pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return forked;
}

}  // namespace hvd
