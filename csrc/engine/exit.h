// The end of the process: a failure aborts the job, and a success waits for the other ranks.
#pragma once

#include <memory>

#include "engine/world.h"

namespace hvd {

// Keeps a world until every rank has left it, since only then is MPI done with its buffers.
void keep_until_all_have_left(std::shared_ptr<World> world);
bool release_if_all_have_left(World& world);

// Says any goodbye that is still unsaid, and waits, mostly asleep, for everyone else's.
void await_departures();

// At exit, aborts the job if the status is not zero and this process is not `alone` in it.
// Otherwise finalises MPI, if `finalize`.
void end_mpi_at_exit(bool finalize, bool alone);

// This process has failed. Aborts the job after `grace`, unless the exit has done so by then.
void abort_after(Seconds grace, int status);

}  // namespace hvd
