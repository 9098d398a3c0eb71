// Tensors in one kind of memory, sorted by the collective that can carry them together.
#pragma once

#include <cstddef>
#include <map>

#include "collectives/group/group.h"
#include "collectives/memory/pieces.h"
#include "request/task.h"

namespace hvd {

class Fusion {
 public:
  explicit Fusion(Group& group) : group_(group) {}

  // The tensor's output must exist by now.
  void add(const Task& task, std::size_t index);
  void run(Memory& memory);

 private:
  void add_scatter(Chunks& chunks, const Layout& tensor, const Operand& operand) const;
  void add_gather(const PerRank<std::size_t>& rows, const Layout& tensor, const Operand& operand);

  Group& group_;
  // The maps are ordered, so every rank runs the collectives in the same order.
  std::map<Reduction, SmallVector<Piece, 1>> allreduces_;
  std::map<Reduction, Chunks> reducescatters_;
  Chunks allgathers_;
  std::map<int, Pieces> broadcasts_;
};

// Where each rank's rows go in the operand's output.
template <class Count>
PerRank<Piece> blocks_of(const Layout& tensor, const Operand& operand, const PerRank<Count>& rows) {
  const std::size_t row_bytes = tensor.row_bytes();
  PerRank<Piece> blocks;
  std::byte* next = operand.out;
  for (const Count count : rows) {
    blocks.push_back({nullptr, next, count * row_bytes});
    next += blocks.back().bytes;
  }
  return blocks;
}

}  // namespace hvd
