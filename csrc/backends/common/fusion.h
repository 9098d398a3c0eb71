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
  void add_gather(const PerRank<Piece>& blocks);

  Group& group_;
  // The maps are ordered, so every rank runs the collectives in the same order.
  std::map<Reduction, SmallVector<Piece, 1>> allreduces_;
  std::map<Reduction, Chunks> reducescatters_;
  Chunks allgathers_;
  std::map<int, Pieces> broadcasts_;
};

}  // namespace hvd
