// After a traced round, the members tell each other when they submitted what it has matched.
//
// A round ends later for a member that was asleep in it. So all first meet again, and count back
// from that moment, which differs between them by no more than a pass of the butterfly. That also
// shows each what rank 0's clock says.
//
// Cost: two butterflies, and a few bytes for each member and request. Only a timeline asks for it.
#pragma once

#include <span>

#include "collectives/group/group.h"
#include "request/request.h"
#include "trace/timeline.h"

namespace hvd {

// All members call it with the same list, whether or not their own timeline is recording.
void call_roll(Group& group, std::span<const RequestPtr> matched, Timeline& timeline);

}  // namespace hvd
