#pragma once

#include <cstddef>
#include <memory>

#include "transport/link.h"

namespace hvd {

// A link over two mailboxes in shared memory, zeroed at first. The peer has them swapped.
inline constexpr std::size_t kMailboxBytes = (std::size_t{66} << 10) + 128;
std::unique_ptr<Link> shared_link(std::byte* inbox, std::byte* outbox);

}  // namespace hvd
