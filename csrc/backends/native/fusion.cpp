#include "backends/native/fusion.h"

#include <algorithm>

#include "collectives/collectives.h"
#include "request/arguments.h"

namespace hvd {

void Fusion::add(const Task& task, std::size_t index) {
  const Signature& signature = task.request->signature;
  const Layout& tensor = signature.tensors[index];
  const Operand& operand = task.request->operands[index];
  const Piece whole{operand.in, operand.out, tensor.bytes()};
  const Reduction reduction = signature.reduction(tensor, group_.size());
  switch (signature.kind) {
    case Kind::kAllreduce: return allreduces_[reduction].push_back(whole);
    case Kind::kReducescatter: return add_scatter(reducescatters_[reduction], tensor, operand);
    case Kind::kAllgather:
      return add_gather(task.rows_by_rank(index, group_.size()), tensor, operand);
    case Kind::kBroadcast: return broadcasts_[signature.root].append(whole);
    case Kind::kAlltoall:
    case Kind::kBarrier:
    case Kind::kJoin: return;
  }
}

void Fusion::run(Memory& memory) {
  for (const auto& [reduction, tensors] : allreduces_) {
    allreduce(group_, memory, tensors, reduction);
  }
  for (const auto& [reduction, chunks] : reducescatters_) {
    reducescatter(group_, memory, chunks, reduction);
  }
  if (!allgathers_.empty()) allgather(group_, memory, allgathers_);
  const std::span<const int> members = group_.members();
  for (const auto& [root, data] : broadcasts_) {
    broadcast(group_, memory, data,
              static_cast<int>(std::ranges::find(members, root) - members.begin()));
  }
  memory.finish();  // even if there was nothing to move, there may have been allocations
}

void Fusion::add_scatter(Chunks& chunks, const Layout& tensor, const Operand& operand) const {
  chunks.resize(group_.size());
  for (int rank = 0; rank < group_.size(); ++rank) {
    const Range rows = scattered_rows(tensor.rows(), group_.size(), rank);
    chunks[rank].append({operand.in + (rows.begin * tensor.row_bytes()),
                         rank == group_.rank() ? operand.out : nullptr,
                         rows.size() * tensor.row_bytes()});
  }
}

void Fusion::add_gather(const PerRank<std::size_t>& rows, const Layout& tensor,
                        const Operand& operand) {
  PerRank<Piece> blocks = blocks_of(tensor, operand, rows);
  blocks[group_.rank()].in = operand.in;
  allgathers_.resize(blocks.size());
  for (std::size_t rank = 0; rank < blocks.size(); ++rank) allgathers_[rank].append(blocks[rank]);
}

}  // namespace hvd
