// The rules that take all ranks' signatures to check.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "engine/matching/matcher.h"

namespace hvd {

// Why the match cannot run, in the same words on every rank, if it cannot. `members` are the
// process set's global ranks.
std::optional<Failure> check_match(const Match& match, std::span<const int> members);

// The same for a signature on which all ranks agree.
std::optional<Failure> check_match(std::string_view name, const Signature& signature,
                                   std::span<const int> members);

}  // namespace hvd
