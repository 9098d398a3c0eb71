#include "backends/common/fusion.h"

#include "backends/common/blocks.h"
#include "collectives/collectives.h"

namespace hvd {

void Fusion::add(const Task& task, std::size_t index) {
  const Signature& signature = task.request->signature;
  const Layout& tensor = signature.tensors[index];
  const Operand& operand = task.request->operands[index];
  const Piece whole{operand.in, operand.out, tensor.bytes()};
  const Reduction reduction = signature.reduction(tensor, group_.size());
  switch (signature.pattern()) {
    case Pattern::kAllreduce: return allreduces_[reduction].push_back(whole);
    case Pattern::kReducescatter:
      return append_scattered(group_, *task.request, index, reducescatters_[reduction]);
    case Pattern::kAllgather: return add_gather(gathered_blocks(group_, task, index));
    case Pattern::kBroadcast: return broadcasts_[signature.root].append(whole);
    case Pattern::kAlltoall:
    case Pattern::kNone: return;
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
  for (const auto& [root, data] : broadcasts_) {
    broadcast(group_, memory, data, group_.position_of(root));
  }
  memory.finish();  // even if there was nothing to move, there may have been allocations
}

void Fusion::add_gather(const PerRank<Piece>& blocks) {
  allgathers_.resize(blocks.size());
  for (std::size_t rank = 0; rank < blocks.size(); ++rank) allgathers_[rank].append(blocks[rank]);
}

}  // namespace hvd
