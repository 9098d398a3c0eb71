#include "bindings/tensorflow/interrupts.h"

#include <atomic>
#include <chrono>
#include <csignal>

namespace hvd::tf {
namespace {

// A step that ends by itself leaves the weights whole, so it gets this long to do so. Longer,
// and Ctrl-C would seem not to work.
constexpr std::chrono::seconds kGrace{1};

std::atomic<Clock::rep> latest = 0;
static_assert(decltype(latest)::is_always_lock_free);  // as a signal handler needs
void (*next_handler)(int) = nullptr;

void on_interrupt(int signal) {
  latest = Clock::now().time_since_epoch().count();
  next_handler(signal);
}

}  // namespace

void watch_interrupts() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const bool is_plain_function = (action.sa_flags & SA_SIGINFO) == 0 &&
                                 action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
  if (!is_plain_function || action.sa_handler == on_interrupt) return;
  next_handler = action.sa_handler;
  action.sa_handler = on_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

bool should_give_up(Clock::time_point start) {
  const Clock::time_point interrupt{Clock::duration(latest.load())};
  return interrupt > start && Clock::now() - interrupt > kGrace;
}

}  // namespace hvd::tf
