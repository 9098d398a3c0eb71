#include "backends/common/blocks.h"

#include "request/arguments.h"

namespace hvd {
namespace {

template <class Count>
PerRank<Piece> cut(Piece whole, const Layout& tensor, const PerRank<Count>& rows) {
  const std::size_t row_bytes = tensor.row_bytes();
  PerRank<Piece> blocks;
  std::size_t at = 0;
  for (const Count count : rows) {
    blocks.push_back(whole.slice({at, at + (count * row_bytes)}));
    at += blocks.back().bytes;
  }
  return blocks;
}

}  // namespace

PerRank<Piece> gathered_blocks(const Group& group, const Task& task, std::size_t index) {
  const Operand& operand = task.request->operands[index];
  PerRank<Piece> blocks = cut({nullptr, operand.out, 0}, task.request->signature.tensors[index],
                              task.rows_by_rank(index, group.size()));
  blocks[group.rank()].in = operand.in;
  return blocks;
}

void append_scattered(const Group& group, const Request& request, std::size_t index,
                      Chunks& chunks) {
  const Layout& tensor = request.signature.tensors[index];
  const Operand& operand = request.operands[index];
  chunks.resize(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    const Range rows = scattered_rows(tensor.rows(), group.size(), rank);
    chunks[rank].append({operand.in + (rows.begin * tensor.row_bytes()),
                         rank == group.rank() ? operand.out : nullptr,
                         rows.size() * tensor.row_bytes()});
  }
}

PerRank<Piece> outgoing_blocks(const Request& request) {
  const Operand& operand = request.operands[0];
  PerRank<Piece> blocks =
      cut({operand.in, nullptr, 0}, request.signature.tensors[0], request.splits);
  for (std::size_t rank = 0; rank < operand.parts.size(); ++rank) {
    blocks[rank].in = operand.parts[rank];
  }
  return blocks;
}

PerRank<Piece> incoming_blocks(const Request& request) {
  return cut({nullptr, request.operands[0].out, 0}, request.signature.tensors[0],
             request.received_splits);
}

}  // namespace hvd
