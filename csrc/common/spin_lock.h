#pragma once

#include <atomic>
#include <thread>

namespace hvd {

// For what is held briefly, and seldom wanted by two threads. A small call takes half a dozen
// locks, and as mutexes they were a tenth of its time.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

}  // namespace hvd
