// Wording shared by errors, warnings and the timeline.
//
// gcc 12 has no std::format.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace hvd {

// An error's text, which always opens with the operation and the rank.
std::string explain(std::string_view operation, int rank, const std::string& problem);

// "rank 3", or "ranks 0, 2, 5-9", of ascending ranks.
std::string ranks_text(std::span<const int> ranks);

// "[2, 3]"
std::string list_text(std::span<const std::int64_t> values);

// The shortest text that reads back as `value`.
std::string real_text(double value);

// With that many decimals.
std::string fixed_text(double value, int decimals);

// "512 B", or "1.5 MiB".
std::string bytes_text(std::uint64_t bytes);

// Escaped as in a JSON string, so that a user's name cannot pass for a log line or a trace's
// syntax.
std::string escaped(std::string_view text);

}  // namespace hvd
