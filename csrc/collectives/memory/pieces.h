// Fusion without a fusion buffer: parts of several tensors, addressed as one run of bytes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "collectives/memory/memory.h"
#include "common/bytes.h"
#include "common/small_vector.h"

namespace hvd {

struct Range {
  std::size_t begin = 0, end = 0;

  std::size_t size() const { return end - begin; }
  // What of it lies in the first `bytes`.
  Range within(std::size_t bytes) const { return {std::min(begin, bytes), std::min(end, bytes)}; }
};

// Part `index` of `total` bytes cut into `parts`, as evenly as whole cache lines allow.
Range share_of(std::size_t total, std::size_t parts, std::size_t index);

// Bytes of one tensor: where they are read and where their result goes. The two may be the same,
// and either may be null on a rank that has no use for it.
struct Piece {
  const std::byte* in;
  std::byte* out;
  std::size_t bytes;

  Piece slice(Range range) const {
    return {in != nullptr ? in + range.begin : nullptr,
            out != nullptr ? out + range.begin : nullptr, range.size()};
  }

  // Copies the input to the output, which may be a part of a `whole` result.
  void keep(Memory& memory, std::size_t whole = 0) const {
    if (in != out) memory.deliver(in, bytes, out, std::max(whole, bytes));
  }
};

class Pieces {
 public:
  void append(Piece piece);
  void append(const Pieces& other, Range range);

  std::size_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  bool is_fused() const { return pieces_.size() > 1; }
  Range all() const { return {0, size()}; }

  // Segment `index` of those `bytes` long. The last is shorter, and those beyond it are empty.
  Range segment(std::size_t index, std::size_t bytes) const {
    return Range{index * bytes, (index + 1) * bytes}.within(size());
  }

  // Calls visit(piece, offset within `range`) for all that lies in `range`. O(log n + visits).
  template <class Visitor>
  void for_each(Range range, Visitor visit) const {
    std::size_t i = std::ranges::upper_bound(ends_, range.begin) - ends_.begin();
    for (std::size_t at = range.begin; at < range.end; at = ends_[i++]) {
      const std::size_t start = ends_[i] - pieces_[i].bytes;
      visit(pieces_[i].slice({at - start, std::min(range.end, ends_[i]) - start}),
            at - range.begin);
    }
  }

  // The range as a single piece that host code can touch, or one of null pointers if it is not.
  Piece direct(const Memory& memory, Range range) const;

  void gather(Memory& memory, Range range, std::byte* to) const;  // from the inputs
  // To the outputs. Give `whole`, as for Memory::deliver, only if they were not just read.
  void scatter(Memory& memory, Range range, const std::byte* from, std::size_t whole = 0) const;
  void keep(Memory& memory, Range range, std::size_t whole = 0) const;

  // The inputs in one run: where they lie if that is direct, otherwise gathered into `spare`.
  ByteView view(Memory& memory, Range range, std::byte* spare) const;

  // The same outputs, now also the inputs, for an algorithm's next phase.
  Pieces results() const;

 private:
  SmallVector<Piece, 1> pieces_;
  SmallVector<std::size_t, 1> ends_;
};

// A *chunk* is all that one rank is responsible for in a collective. It moves in *segments*.
using Chunks = PerRank<Pieces>;

// Splits each tensor on its own, so an element's chunk does not depend on what it is fused with.
Chunks split_each(std::span<const Piece> tensors, std::size_t count);

std::size_t total_bytes(std::span<const Piece> pieces);

// The number of segments in the longest chunk.
std::size_t segment_count(std::span<const Pieces> chunks, std::size_t segment_bytes);

}  // namespace hvd
