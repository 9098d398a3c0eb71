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
  std::shared_ptr<Transport> job;  // null where the others notice by themselves that a rank is lost
  std::atomic<int> failure = 0;
};

// Never destroyed: it serves exit handlers, and a forked child must not stop its parent's engines.
Process& process() {
  static auto* const instance = new Process;
  return *instance;
}

bool takes_part() { return !is_forked_child() && (!process().job || process().job->is_open()); }

[[noreturn]] void abort_job(int status) {
  std::fflush(nullptr);
  if (process().job) {
    std::this_thread::sleep_for(100ms);  // for the launcher to forward the traceback
    process().job->abort(status);
  }
  std::_Exit(status);
}

bool is_over(const std::shared_ptr<World>& world) {
  Health& health = world->health();
  if (health.control.all_have_left()) return true;
  const auto failure = health.control.failure();
  // The others would wait for ever for a rank that cannot say that it has left.
  if (failure && process().job) {
    health.say(failure->what());
    abort_job(EXIT_FAILURE);
  }
  return failure.has_value();
}

void at_exit(int status, void* /*unused*/) {
  if (!takes_part() || (status != 0 && !process().job)) return;
  if (status != 0 && process().job->size() > 1) abort_job(status);
  await_departures();
}

}  // namespace

void keep_until_all_have_left(std::shared_ptr<World> world) {
  process().worlds.push_back(std::move(world));
}

void release(World& world) {
  if (world.health().control.all_have_left()) world.transport().say_goodbye();
  std::erase_if(process().worlds, [&](const auto& kept) { return kept.get() == &world; });
}

void await_departures() {
  if (!takes_part()) return;
  if (process().failure != 0) abort_job(process().failure);
  for (const auto& world : process().worlds) {
    world->stop();
    world->leave();
  }
  // All worlds at once, since other ranks may count on this one to relay in any of them.
  const auto& worlds = process().worlds;
  Backoff backoff;
  while (std::ranges::count_if(worlds, is_over) < std::ssize(worlds)) backoff.pause({});
  for (const auto& world : worlds) {
    if (!world->health().control.failure()) world->transport().say_goodbye();
  }
}

void guard_exit(std::shared_ptr<Transport> job) {
  if (job) process().job = std::move(job);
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
