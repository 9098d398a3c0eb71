// Runs the real kernel bodies on the host, one thread after another.
#pragma once

#include <vector>

#include "cuda/kernel.h"
#include "memory.h"

namespace simulator {

struct Access {
  const std::byte* begin;
  std::size_t bytes;
  int entry;
  bool writes;
};

// An entry may write exactly where it reads, since each thread then keeps to its own bytes.
inline void check_races(const std::vector<Access>& accesses) {
  for (const Access& write : accesses) {
    if (!write.writes) continue;
    for (const Access& other : accesses) {
      const bool overlap =
          write.begin < other.begin + other.bytes && other.begin < write.begin + write.bytes;
      if (overlap && (write.entry != other.entry || write.begin != other.begin)) {
        fault("two threads of a launch touched the same bytes");
      }
    }
  }
}

// resolve(address, bytes) is where the host finds them.
template <class Resolve>
void run(hvd::Batch batch, Resolve resolve) {
  if (batch.size == 0) fault("launched an empty grid");
  std::vector<Access> accesses;
  for (int index = 0; index < batch.size; ++index) {
    hvd::BatchEntry& entry = batch.entries[index];
    const auto translate = [&](auto*& address, bool writes) {
      address = resolve(address, entry.bytes);
      accesses.push_back({address, entry.bytes, index, writes});
    };
    if (batch.params.sought >= 0) {
      entry.sink = resolve(entry.sink, 1);  // all who write it write the same
    } else {
      translate(entry.sink, true);
    }
    if (entry.copy != nullptr) translate(entry.copy, true);
    for (int i = 0; i < batch.params.sources; ++i) {
      translate(batch.sources[(index * batch.params.sources) + i], false);
    }
  }
  check_races(accesses);
  hvd::cuda::visit_kernel(batch.params, [&]<class Kernel>(Kernel) {
    for (std::uint32_t tile = batch.tiles(); tile-- > 0;) {  // a GPU keeps to no order either
      for (int thread = hvd::kTileThreads; thread-- > 0;) Kernel::run(batch, tile, thread);
    }
  });
}

}  // namespace simulator
