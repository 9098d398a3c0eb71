#include "common/bytes.h"

#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <new>

namespace hvd {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

// malloc reuses smaller blocks by itself. It gets these from the kernel each time, and having them
// cleared takes as long as an allgather does to fill them. So the last one freed is kept, though
// the kernel may take back its pages whenever it runs short.
constexpr std::size_t kLeastKept = std::size_t{32} << 20;
constexpr std::size_t kMostKept = std::size_t{1} << 30;
std::atomic<void*> kept = nullptr;

void advise_whole_huge_pages(void* memory, std::size_t bytes, int advice) {
  const std::size_t lead = kHugePage - (reinterpret_cast<std::uintptr_t>(memory) % kHugePage);
  madvise(static_cast<std::byte*>(memory) + lead, (bytes - lead) / kHugePage * kHugePage, advice);
}

}  // namespace

void FreeMemory::operator()(void* memory) const {
  if (const std::size_t bytes = malloc_usable_size(memory);
      kLeastKept <= bytes && bytes <= kMostKept) {
    advise_whole_huge_pages(memory, bytes, MADV_FREE);
    memory = kept.exchange(memory);
  }
  std::free(memory);
}

Allocation allocate(std::size_t bytes) {
  if (void* spare = bytes >= kLeastKept ? kept.exchange(nullptr) : nullptr) {
    const std::size_t room = malloc_usable_size(spare);
    if (bytes <= room && room / 2 <= bytes) return Allocation(static_cast<std::byte*>(spare));
    std::free(spare);
  }
  void* memory = std::aligned_alloc(kCacheLine, round_up(bytes + 1, kCacheLine));
  if (memory == nullptr) throw std::bad_alloc();
  // Faulting fresh memory in, 4 KiB at a time, costs more than filling it.
  if (bytes >= 2 * kHugePage) advise_whole_huge_pages(memory, bytes, MADV_HUGEPAGE);
  return Allocation(static_cast<std::byte*>(memory));
}

}  // namespace hvd
