// An engine's thread never takes the GIL, so Python's callbacks have threads of their own. They run
// one at a time and in order. But one may wait for a later one, so another thread stands by, and
// goes on if a callback takes long. With none to call, all sleep.
#pragma once

#include <pybind11/pybind11.h>

#include <condition_variable>
#include <deque>
#include <mutex>

#include "common/waiter.h"

namespace hvd {

class Callbacks {
 public:
  // These two need the GIL. The instance is never destroyed.
  static Callbacks& instance();
  static void await_all(Seconds patience);

  // Takes over a reference. For any thread, with or without the GIL.
  void post(pybind11::handle callback);

 private:
  void add_thread();
  [[noreturn]] void serve();
  pybind11::handle take_next();

  std::mutex mutex_;
  std::condition_variable posted_, ended_;
  std::deque<pybind11::handle> ready_;
  int running_ = 0;
  Clock::time_point last_start_;
  int spare_threads_ = 0;  // guarded by the GIL
};

}  // namespace hvd
