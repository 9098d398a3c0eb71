// A rank that gives up on a broadcast, while its root may be writing into its tensor.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "tests.h"
#include "transport/shm/buffer.h"

namespace hvd::tests {
namespace {

using namespace std::chrono_literals;

struct Patient final : Waiter {
  SpinPolicy spin_policy() const override { return {}; }
  void look_for_trouble(Obstacle, Clock::duration) override {}
  void keep_responsive() override {}
};

struct Host {
  Host() { close(file); }

  ShmBuffer rank(int index) { return {memory, layout, {0, 1, 2}, index, waiter}; }

  const SharedLayout layout{1, 4096};
  const int file = memfd_create("hvd", 0);
  const int failed = ftruncate(file, static_cast<off_t>(3 * layout.part_bytes()));
  const std::shared_ptr<SharedMemory> memory =
      std::make_shared<SharedMemory>(file, 3 * layout.part_bytes());
  Patient waiter;
};

void nothing_is_written_after_an_abort() {
  Host host;
  check(host.rank(1).abort());
  int writes = 0;
  host.rank(0).write_unless_aborted(1, [&] { writes += 1; });
  host.rank(0).write_unless_aborted(2, [&] { writes += 2; });
  check(writes == 2);
}

void an_abort_waits_for_a_write_to_end() {
  Host host;
  std::atomic<bool> begun = false;
  int tensor = 0;
  const std::jthread root([&] {
    host.rank(0).write_unless_aborted(1, [&] {
      begun = true;
      while (!host.rank(0).has_aborted(1)) std::this_thread::yield();
      tensor = 7;
    });
  });
  while (!begun) std::this_thread::sleep_for(1ms);
  check(host.rank(1).abort() && tensor == 7);
}

void a_write_that_hangs_keeps_only_its_own_tensor() {
  Host host;
  host.rank(0).write_unless_aborted(1,
                                    [&] { check(host.rank(2).abort() && !host.rank(1).abort()); });
}

}  // namespace

void test_peer_writes() {
  nothing_is_written_after_an_abort();
  an_abort_waits_for_a_write_to_end();
  a_write_that_hangs_keeps_only_its_own_tensor();
}

}  // namespace hvd::tests
