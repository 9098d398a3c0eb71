// Byte ranges and buffers.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace hvd {

using Bytes = std::vector<std::byte>;
using ByteView = std::span<const std::byte>;
using ByteSpan = std::span<std::byte>;

inline constexpr std::size_t kCacheLine = 64;

constexpr std::size_t ceil_div(std::size_t value, std::size_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr std::size_t round_up(std::size_t value, std::size_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

struct FreeMemory {
  void operator()(void* memory) const;
};

using Allocation = std::unique_ptr<std::byte[], FreeMemory>;

// Uninitialised memory that starts on a cache line. Throws std::bad_alloc.
Allocation allocate(std::size_t bytes);

}  // namespace hvd
