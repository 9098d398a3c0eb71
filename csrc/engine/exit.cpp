#include "engine/exit.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "common/fork.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

struct Process {
  std::vector<std::shared_ptr<World>> worlds;
  std::shared_ptr<Transport> job;
  std::atomic<int> failure = 0;
};

// Never destroyed: it serves exit handlers, and a forked child must not stop its parent's engines.
Process& process() {
  static auto* const instance = new Process;
  return *instance;
}

[[noreturn]] void abort_job(int status) {
  std::fflush(nullptr);
  std::this_thread::sleep_for(100ms);  // for the launcher to forward the traceback
  process().job->abort(status);
  std::_Exit(status);
}

// The others would wait for ever for a rank that cannot say that it has left.
bool all_have_left_or_abort(const std::shared_ptr<World>& world) {
  Health& health = world->health();
  if (health.control.all_have_left()) return true;
  if (const auto failure = health.control.failure()) {
    health.say(failure->what());
    abort_job(EXIT_FAILURE);
  }
  return false;
}

void at_exit(int status, void* /*unused*/) {
  if (is_forked_child() || !process().job->is_open()) return;
  if (status != 0 && process().job->size() > 1) abort_job(status);
  await_departures();
}

}  // namespace

void keep_until_all_have_left(std::shared_ptr<World> world) {
  process().worlds.push_back(std::move(world));
}

bool release_if_all_have_left(World& world) {
  if (!world.health().control.all_have_left()) return false;
  std::erase_if(process().worlds, [&](const auto& kept) { return kept.get() == &world; });
  return true;
}

void await_departures() {
  if (is_forked_child() || !process().job->is_open()) return;
  if (process().failure != 0) abort_job(process().failure);
  for (const auto& world : process().worlds) {
    world->stop();
    world->leave();
  }
  // All worlds at once, since other ranks may count on this one to relay in any of them.
  const auto& worlds = process().worlds;
  Backoff backoff;
  while (std::ranges::count_if(worlds, all_have_left_or_abort) < std::ssize(worlds)) {
    backoff.pause({});
  }
}

void guard_exit(std::shared_ptr<Transport> job) {
  process().job = std::move(job);
  // Only glibc's on_exit is given the status. No hook of Python's sees that of `sys.exit(3)`.
  using OnExit = int (*)(void (*)(int, void*), void*);
  if (const auto on_exit = reinterpret_cast<OnExit>(dlsym(RTLD_DEFAULT, "on_exit"))) {
    on_exit(at_exit, nullptr);
  } else {
    std::atexit([] { at_exit(0, nullptr); });
  }
}

void abort_after(Seconds grace, int status) {
  process().failure = status;
  std::thread([=] {
    std::this_thread::sleep_for(grace);
    abort_job(status);
  }).detach();
}

}  // namespace hvd
