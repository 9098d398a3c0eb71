// The rules that take all ranks' signatures to check.
#pragma once

#include <span>
#include <string>

#include "engine/matching/matcher.h"

namespace hvd {

// Why the match cannot run, in the same words on every rank, or nothing if it can. `members` are
// the process set's global ranks.
std::string mismatch(const Match& match, std::span<const int> members);

// The same for a signature on which all ranks agree.
std::string mismatch(std::string_view name, const Signature& signature);

}  // namespace hvd
