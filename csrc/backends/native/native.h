// Running matched requests, fused wherever they differ only in their data.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "collectives/group/group.h"
#include "engine/matching/matcher.h"
#include "request/request.h"

namespace hvd {

struct Task {
  RequestPtr request;
  std::vector<Announcement> announcements;  // none if every rank's signature is the request's

  // The same on every rank, so all can cut a list of tasks at the same places.
  std::size_t bytes() const {
    return (announcements.empty() ? request->signature : announcements[0].signature).bytes();
  }
};

// A joined rank's part in the others' request: zeros for an allreduce, no rows for an allgather.
RequestPtr zero_contribution(const Match& match);

// `members` are the group's global ranks.
void execute(Group& group, std::span<const int> members, std::span<const Task> tasks);

}  // namespace hvd
