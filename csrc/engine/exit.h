// The end of the process: a failure aborts the job, and a success waits for the other ranks.
#pragma once

#include <memory>

#include "engine/world.h"

namespace hvd {

// Keeps a world until every rank has left it, since only then is its transport done with its
// buffers.
void keep_until_all_have_left(std::shared_ptr<World> world);
// All have left it, or its transport has failed and holds none.
void release(World& world);

// At exit, aborts the job if the status is not zero, and otherwise awaits the departures. `job`
// spans every process that the launcher started. With none, a failed process just ends. Call it
// before the two below.
void guard_exit(std::shared_ptr<Transport> job);

// Leaves every world, and waits, mostly asleep, until all other ranks have. A failed transport
// ends the wait, and aborts the job if there is one.
void await_departures();

// This process has failed. Aborts the job after `grace`, unless the exit has done so by then.
void abort_after(Seconds grace, int status);

}  // namespace hvd
