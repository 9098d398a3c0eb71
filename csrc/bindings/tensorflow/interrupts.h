// Ctrl-C for kernels. Python's handler only takes a note, which nothing reads while a graph runs.
#pragma once

#include "common/waiter.h"

namespace hvd::tf {

// Notes each SIGINT before passing it to the present handler, until someone installs another.
void watch_interrupts();
// Whether a wait that began at `start` has outlived a SIGINT by so long that it must be stuck.
bool should_give_up(Clock::time_point start);

}  // namespace hvd::tf
