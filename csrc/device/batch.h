// The argument of one kernel launch: many copies, searches, or reductions of one kind.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "reduce/reduce.h"

namespace hvd {

// A thread moves a *pack* at a time, and a block of threads takes one *tile* of one entry. Smaller
// tiles spend their time finding their entry; larger ones leave processors idle at a batch's end.
inline constexpr int kPackBytes = 16;
inline constexpr int kTileThreads = 256;
inline constexpr int kPacksPerThread = 4;
inline constexpr int kTileBytes = kPackBytes * kTileThreads * kPacksPerThread;

// What the entries of a batch have in common. As it stands, it describes copying.
struct KernelParams {
  Reduction reduction{.dtype = DType::kOpaque};
  float partial_scale = 1;
  int sources = 1;
  Form first = Form::kTensor, others = Form::kTensor, result = Form::kTensor;  // never kWide
  // If not negative, each source is only searched for a float16 whose magnitude has these bits or
  // more. The sink is then one byte, which becomes 1 at a find, and which entries may share.
  int sought = -1;

  // Worked out here, since most GPUs divide doubles slowly.
  int divisor = reduction.divisor();
  double result_scale = reduction.postscale / divisor;
  float partial_unscale = 1 / partial_scale;

  bool operator==(const KernelParams&) const = default;
};

struct BatchEntry {
  std::byte* sink;
  std::byte* copy;  // a second destination, or null
  std::size_t bytes;
  std::uint32_t end_tile;  // the tiles of this entry and of those before it
  std::uint32_t lead;      // how far before the data its first pack starts, to align the sink's
};

// The entries run at the same time, so none may write what another reads or writes.
struct Batch {
  static constexpr int kMostEntries = 80;
  static constexpr int kMostSources = 176;

  KernelParams params;
  int size = 0;
  BatchEntry entries[kMostEntries];
  const std::byte* sources[kMostSources];  // params.sources for each entry

  std::uint32_t tiles() const { return size == 0 ? 0 : entries[size - 1].end_tile; }

  bool has_room_for(const KernelParams& next) const {
    return (size == 0 || next == params) && size < kMostEntries &&
           (size + 1) * next.sources <= kMostSources;
  }

  void add(const KernelParams& next, std::span<const Source> from, Sink to, std::size_t bytes) {
    const std::size_t item = size_of(next.reduction.dtype);
    const std::size_t lead = reinterpret_cast<std::uintptr_t>(to.data) % kPackBytes / item * item;
    const std::size_t end_tile = tiles() + ((lead + bytes + kTileBytes - 1) / kTileBytes);
    params = next;
    std::ranges::transform(from, sources + (size * next.sources), &Source::data);
    entries[size++] = {to.data, to.copy, bytes, static_cast<std::uint32_t>(end_tile),
                       static_cast<std::uint32_t>(lead)};
  }
};

static_assert(sizeof(Batch) <= 4096, "a kernel's arguments must fit every driver's limit");

}  // namespace hvd
