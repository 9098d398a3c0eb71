#include "collectives/algorithms/tree.h"

#include <array>
#include <bit>
#include <optional>
#include <vector>

namespace hvd {
namespace {

struct Node {
  std::optional<int> parent;
  std::vector<int> children;
};

Node node_of(const RingOrder& order, int root, std::size_t segments) {
  const auto size = static_cast<unsigned>(order.size());
  const auto depth = static_cast<unsigned>(order.around(-root));  // numbered from the root
  const auto rank_at = [&](unsigned number) { return order.ranks[(root + number) % size]; };
  Node node;
  if (segments + size - 2 <= segments * std::bit_width(size - 1)) {
    if (depth > 0) node.parent = rank_at(depth - 1);
    if (depth + 1 < size) node.children.push_back(rank_at(depth + 1));
    return node;
  }
  if (depth > 0) node.parent = rank_at(depth - std::bit_floor(depth));
  for (unsigned reach = std::bit_ceil(depth + 1); depth + reach < size; reach *= 2) {
    node.children.push_back(rank_at(depth + reach));
  }
  return node;
}

struct Stage {
  ByteView segment;
  Transfer receiving;
  std::vector<Transfer> sending;
};

}  // namespace

void tree_broadcast(Group& group, Memory& memory, const RingOrder& order, const Pieces& data,
                    int root) {
  const std::size_t segment_bytes = memory.segment_bytes();
  const std::size_t segments = ceil_div(data.size(), segment_bytes);
  const Node node = node_of(order, root, segments);
  std::array<Stage, 2 * Memory::kWindow> stages;  // a window being received, and one being sent

  const auto drain = [&](Stage& stage) {
    for (Transfer& transfer : stage.sending) group.wait(transfer);
    stage.sending.clear();
  };
  const auto fetch = [&](std::size_t index) {
    Stage& stage = stages[index % stages.size()];
    drain(stage);
    const Range range = data.segment(index, segment_bytes);
    std::byte* spare = memory.scratch(index % stages.size());
    if (!node.parent) {
      stage.segment = data.view(memory, range, spare);
      return;
    }
    std::byte* direct = data.direct(memory, range).out;
    const ByteSpan into{direct != nullptr ? direct : spare, range.size()};
    stage.receiving = group.channel().receive(*node.parent, into);
    stage.segment = into;
  };
  const auto forward = [&](std::size_t index) {
    Stage& stage = stages[index % stages.size()];
    group.wait(stage.receiving);
    memory.finish();  // with this segment on the root, and with earlier ones elsewhere
    for (const int child : node.children) {
      stage.sending.push_back(group.channel().send(child, stage.segment));
    }
    if (node.parent && stage.segment.data() == memory.scratch(index % stages.size())) {
      data.scatter(memory, data.segment(index, segment_bytes), stage.segment.data());
      memory.start();
    }
  };

  for (std::size_t i = 0; i < segments + Memory::kWindow; ++i) {
    if (i < segments) fetch(i);
    if (i >= Memory::kWindow) forward(i - Memory::kWindow);
  }
  for (Stage& stage : stages) drain(stage);
  memory.finish();
}

}  // namespace hvd
