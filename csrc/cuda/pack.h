// Where a thread's packs lie, and how it reads and writes them. Like kernel.h, this is plain C++
// as well as CUDA, so that tests run it on the host.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/batch.h"

#ifdef __CUDACC__
#define HVD_DEVICE __device__ __forceinline__
#define HVD_UNROLL _Pragma("unroll")
#define HVD_NO_UNROLL _Pragma("unroll 1")
#else
#define HVD_DEVICE inline
#define HVD_UNROLL
#define HVD_NO_UNROLL
#endif

namespace hvd::cuda {

struct alignas(kPackBytes) Pack {
  std::uint32_t words[kPackBytes / 4];
};

// One pack of an entry. Bytes `begin` to `end` of it exist: all, except at the entry's head and
// tail.
struct Window {
  std::int64_t offset;
  int begin, end;

  HVD_DEVICE bool empty() const { return end <= 0; }
  HVD_DEVICE bool holds(int byte) const { return begin <= byte && byte < end; }

  // Whether accesses of `unit` bytes are aligned, and cover no more than what exists.
  HVD_DEVICE bool suits(const std::byte* pack, unsigned unit) const {
    return (static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(pack)) | begin | end) % unit ==
           0;
  }
};

// One thread's share of a batch. Neighbouring threads take neighbouring packs.
class Share {
 public:
  HVD_DEVICE Share(const Batch& batch, std::uint32_t tile, int thread) {
    int low = 0;
    for (int high = batch.size - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (batch.entries[middle].end_tile > tile) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    entry = &batch.entries[low];
    sources = &batch.sources[low * batch.params.sources];
    const std::int64_t own_tile = tile - (low > 0 ? batch.entries[low - 1].end_tile : 0);
    offset_ = (own_tile * kTileBytes) + (thread * kPackBytes) - entry->lead;
  }

  HVD_DEVICE Window window(int pack) const {
    const std::int64_t offset = offset_ + (pack * kTileThreads * kPackBytes);
    const std::int64_t left = static_cast<std::int64_t>(entry->bytes) - offset;
    return {offset, offset < 0 ? static_cast<int>(-offset) : 0,
            left < kPackBytes ? static_cast<int>(left) : kPackBytes};
  }

  const BatchEntry* entry;
  const std::byte* const* sources;

 private:
  std::int64_t offset_;
};

template <class Unit>
HVD_DEVICE Pack load_units(const std::byte* from, Window window) {
  Pack pack{};
  HVD_UNROLL
  for (int at = 0; at < kPackBytes; at += sizeof(Unit)) {
    if (window.holds(at)) {
      pack.words[at / 4] |= std::uint32_t{*reinterpret_cast<const Unit*>(from + at)}
                            << (at % 4 * 8);
    }
  }
  return pack;
}

template <class Unit>
HVD_DEVICE void store_units(Pack pack, std::byte* to, Window window) {
  HVD_UNROLL
  for (int at = 0; at < kPackBytes; at += sizeof(Unit)) {
    if (window.holds(at)) {
      *reinterpret_cast<Unit*>(to + at) = static_cast<Unit>(pack.words[at / 4] >> (at % 4 * 8));
    }
  }
}

// These use the widest accesses that the address allows; `Least` is a unit that it always does.
// The window is not empty. What lies outside it is read as zeros.

template <class Least>
HVD_DEVICE Pack load(const std::byte* data, Window window) {
  const std::byte* from = data + window.offset;
  if (window.suits(from, kPackBytes)) return *reinterpret_cast<const Pack*>(from);
  if (sizeof(Least) == 4 || window.suits(from, 4)) return load_units<std::uint32_t>(from, window);
  return load_units<Least>(from, window);
}

template <class Least>
HVD_DEVICE void store(Pack pack, std::byte* data, Window window) {
  std::byte* to = data + window.offset;
  if (window.suits(to, kPackBytes)) {
    *reinterpret_cast<Pack*>(to) = pack;
  } else if (sizeof(Least) == 4 || window.suits(to, 4)) {
    store_units<std::uint32_t>(pack, to, window);
  } else {
    store_units<Least>(pack, to, window);
  }
}

}  // namespace hvd::cuda
