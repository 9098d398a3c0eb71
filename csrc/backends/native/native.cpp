#include "backends/native/native.h"

#include <algorithm>
#include <array>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "collectives/collectives.h"
#include "common/text.h"
#include "request/arguments.h"

namespace hvd {
namespace {

// The length of dimension 0 on each rank; zero on one that has joined.
std::vector<std::size_t> rows_by_rank(const Task& task, std::size_t tensor, int size) {
  std::vector<std::size_t> rows(
      size, task.announcements.empty() ? task.request->signature.tensors[tensor].rows() : 0);
  for (const Announcement& announcement : task.announcements) {
    for (const int rank : announcement.ranks.list())
      rows[rank] = announcement.signature.tensors[tensor].rows();
  }
  return rows;
}

// Allocates the results, given each operand's `gathered_rows`. A GPU is often nearly full, so there
// the ranks tell each other how it went: if one has no room, only this request fails, on all.
void allocate_gathered(Group& group, std::span<const int> members, Request& request) {
  std::string error;
  for (std::size_t i = 0; i < request.operands.size(); ++i) {
    Operand& operand = request.operands[i];
    const std::size_t bytes = operand.gathered_rows * request.signature.tensors[i].row_bytes();
    if (!request.signature.tensors[i].on_device) {
      operand.gathered = allocate(bytes);
      continue;
    }
    try {
      operand.gathered_on_device = group.device().allocate(bytes);
    } catch (const std::runtime_error& failure) {
      error = explain(
          name_of(request.signature.kind), members[group.rank()],
          "there is no room for a result of " + std::to_string(bytes) + " bytes: " + failure.what());
    }
  }
  if (request.signature.uses_device()) request.error = first_error(group, error);
}

// Where each rank's rows go in the operand's result.
template <class Count>
std::vector<Piece> blocks_of(const Layout& tensor, const Operand& operand,
                             const std::vector<Count>& rows) {
  const std::size_t row_bytes = tensor.row_bytes();
  std::vector<Piece> blocks;
  std::byte* next = tensor.on_device ? operand.gathered_on_device.get() : operand.gathered.get();
  for (const Count count : rows) {
    blocks.push_back({nullptr, next, count * row_bytes});
    next += blocks.back().bytes;
  }
  return blocks;
}

// Explicit splits go only to their receivers: in the round they would be n^2 numbers on every rank.
// Each comes with its sender's longest, and the longest of all is returned.
// Cost: one alltoall of 16 bytes a peer.
std::size_t exchange_splits(Group& group, Request& request) {
  using Entry = std::array<std::int64_t, 2>;
  const auto size = static_cast<std::size_t>(group.size());
  auto* entries = reinterpret_cast<Entry*>(group.workspace(2 * size * sizeof(Entry)).data());
  const auto piece = [&](std::size_t i) {
    auto* bytes = reinterpret_cast<std::byte*>(entries + i);
    return Piece{bytes, bytes, sizeof(Entry)};
  };
  std::int64_t longest = std::ranges::max(request.splits);
  std::vector<Piece> outgoing, incoming;
  for (std::size_t rank = 0; rank < size; ++rank) {
    entries[rank] = {request.splits[rank], longest};
    outgoing.push_back(piece(rank));
    incoming.push_back(piece(size + rank));
  }
  alltoall(group, group.host(), outgoing, incoming, sizeof(Entry));
  for (const auto& [split, senders_longest] : std::span(entries + size, size)) {
    Reader::expect(0 <= split && split <= senders_longest);
    request.received_splits.push_back(split);
    longest = std::max(longest, senders_longest);
  }
  return longest;
}

void run_alltoall(Group& group, std::span<const int> members, const Task& task) {
  Request& request = *task.request;
  const Layout& tensor = request.signature.tensors[0];
  const std::int64_t size = group.size();
  if (!request.signature.uneven) request.splits.assign(size, tensor.shape[0] / size);

  std::size_t longest = 0;
  const auto is_uneven = [](const Announcement& announcement) {
    return announcement.signature.uneven;
  };
  if (request.signature.uneven || std::ranges::any_of(task.announcements, is_uneven)) {
    longest = exchange_splits(group, request);
  } else {
    for (const std::size_t rows : rows_by_rank(task, 0, group.size())) {
      request.received_splits.push_back(static_cast<std::int64_t>(rows) / size);
    }
    longest = std::ranges::max(request.received_splits);
  }

  for (const std::int64_t rows : request.received_splits) request.operands[0].gathered_rows += rows;
  allocate_gathered(group, members, request);
  if (!request.error.empty()) return;

  std::vector<Piece> outgoing;
  const std::byte* next = request.operands[0].in;
  for (const std::int64_t split : request.splits) {
    outgoing.push_back({next, nullptr, split * tensor.row_bytes()});
    next += outgoing.back().bytes;
  }
  const auto incoming = blocks_of(tensor, request.operands[0], request.received_splits);
  Memory& memory = tensor.on_device ? group.device() : group.host();
  alltoall(group, memory, outgoing, incoming, longest * tensor.row_bytes());
}

void prepare_allgather(Group& group, std::span<const int> members, const Task& task) {
  std::vector<Operand>& operands = task.request->operands;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    for (const std::size_t rows : rows_by_rank(task, i, group.size())) {
      operands[i].gathered_rows += rows;
    }
  }
  allocate_gathered(group, members, *task.request);
}

// Tensors in one kind of memory, sorted by the collective that can carry them. The maps are
// ordered, so every rank runs the collectives in the same order.
class Fusion {
 public:
  Fusion(Group& group, std::span<const int> members) : group_(group), members_(members) {}

  void add(const Task& task, std::size_t index) {
    const Signature& signature = task.request->signature;
    const Layout& tensor = signature.tensors[index];
    const Operand& operand = task.request->operands[index];
    const Piece whole{operand.in, operand.out, tensor.bytes()};
    const Reduction reduction = signature.reduction(tensor, group_.size());
    switch (signature.kind) {
      case Kind::kAllreduce: return allreduces_[reduction].push_back(whole);
      case Kind::kReducescatter: return add_scatter(reducescatters_[reduction], tensor, operand);
      case Kind::kAllgather:
        return add_gather(rows_by_rank(task, index, group_.size()), tensor, operand);
      case Kind::kBroadcast: return broadcasts_[signature.root].append(whole);
      case Kind::kAlltoall:
      case Kind::kBarrier:
      case Kind::kJoin: return;
    }
  }

  void run(Memory& memory) {
    for (const auto& [reduction, tensors] : allreduces_)
      allreduce(group_, memory, tensors, reduction);
    for (const auto& [reduction, chunks] : reducescatters_)
      reducescatter(group_, memory, chunks, reduction);
    if (!allgathers_.empty()) allgather(group_, memory, allgathers_);
    for (const auto& [root, data] : broadcasts_) {
      broadcast(group_, memory, data,
                static_cast<int>(std::ranges::find(members_, root) - members_.begin()));
    }
    memory.finish();  // even if there was nothing to move, there may have been allocations
  }

 private:
  void add_scatter(Chunks& chunks, const Layout& tensor, const Operand& operand) const {
    chunks.resize(group_.size());
    for (int rank = 0; rank < group_.size(); ++rank) {
      const Range rows = scattered_rows(tensor.rows(), group_.size(), rank);
      chunks[rank].append({operand.in + (rows.begin * tensor.row_bytes()),
                           rank == group_.rank() ? operand.out : nullptr,
                           rows.size() * tensor.row_bytes()});
    }
  }

  void add_gather(const std::vector<std::size_t>& rows, const Layout& tensor,
                  const Operand& operand) {
    std::vector<Piece> blocks = blocks_of(tensor, operand, rows);
    blocks[group_.rank()].in = operand.in;
    allgathers_.resize(blocks.size());
    for (std::size_t rank = 0; rank < blocks.size(); ++rank) allgathers_[rank].append(blocks[rank]);
  }

  Group& group_;
  std::span<const int> members_;
  std::map<Reduction, std::vector<Piece>> allreduces_;
  std::map<Reduction, Chunks> reducescatters_;
  Chunks allgathers_;
  std::map<int, Pieces> broadcasts_;
};

void fill_with_zeros(Group& group, const Layout& tensor, Operand& operand) {
  if (tensor.on_device) {
    operand.gathered_on_device = group.device().allocate_zeros(tensor.bytes());
    operand.in = operand.out = operand.gathered_on_device.get();
  } else {
    operand.gathered = allocate(tensor.bytes());
    operand.in = operand.out = operand.gathered.get();
    std::fill_n(operand.out, tensor.bytes(), std::byte{0});
  }
}

}  // namespace

RequestPtr zero_contribution(const Match& match) {
  auto request = std::make_shared<Request>();
  request->name = match.name;
  request->signature = match.announcements[0].signature;
  request->operands.resize(request->signature.tensors.size());
  request->for_joined_rank = true;
  return request;
}

void execute(Group& group, std::span<const int> members, std::span<const Task> tasks) {
  Fusion on_host(group, members);
  Fusion on_device(group, members);
  DeviceMemory* device = nullptr;
  for (const Task& task : tasks) {
    Request& request = *task.request;
    if (request.signature.uses_device()) {
      device = &group.device();  // at the same point on all ranks, since the first is collective
      for (const Device::Event& event : std::exchange(request.after, {})) device->await(event);
    }
    if (request.signature.kind == Kind::kAlltoall) {
      run_alltoall(group, members, task);
      continue;
    }
    if (request.signature.kind == Kind::kAllgather) prepare_allgather(group, members, task);
    for (std::size_t i = 0; i < request.operands.size() && request.error.empty(); ++i) {
      const Layout& tensor = request.signature.tensors[i];
      if (request.for_joined_rank && request.signature.kind == Kind::kAllreduce) {
        fill_with_zeros(group, tensor, request.operands[i]);
      }
      (tensor.on_device ? on_device : on_host).add(task, i);
    }
  }
  on_host.run(group.host());
  if (device != nullptr) on_device.run(*device);
}

}  // namespace hvd
