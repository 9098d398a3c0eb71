// The rules that take all ranks' terms to check.
#pragma once

#include <span>
#include <string>

#include "engine/matching/matcher.h"

namespace hvd {

// Why the match cannot run, in the same words on every rank, or nothing if it can. `members` are
// the process set's global ranks.
std::string objection(const Match& match, std::span<const int> members);

// The same for terms on which all ranks agree.
std::string objection(std::string_view name, const Terms& terms);

}  // namespace hvd
