#include "engine/matching/payloads.h"

#include <algorithm>
#include <cstdint>

#include "collectives/collectives.h"
#include "request/arguments.h"

namespace hvd {
namespace {

constexpr std::size_t kAlignment = 8;  // enough for the sums of any dtype

constexpr bool reduces(Kind kind) {
  return kind == Kind::kAllreduce || kind == Kind::kReducescatter;
}

}  // namespace

std::size_t Payloads::choose(std::span<const RequestPtr> news) {
  payloads_.clear();
  ends_.clear();
  std::size_t room = 0;
  for (const RequestPtr& request : news) {
    const Signature& signature = request->signature;
    if (!may_travel(signature)) break;
    std::size_t end = room;
    for (std::size_t i = 0; i < request->operands.size(); ++i) {
      const Layout& tensor = signature.tensors[i];
      const RunningSum sum{signature.reduction(tensor, group_.size()),
                           {request->operands[i].in, request->operands[i].out, tensor.bytes()}};
      const std::size_t parts = gathers(signature.kind) ? group_.size() : 1;
      const std::size_t offset = round_up(end, kAlignment);
      end = offset + (reduces(signature.kind) ? sum.bytes() : parts * sum.tensor.bytes);
      if (end > group_.small_bytes()) {
        // If small tensors are left over, the others may as well go with them.
        if (end - offset <= group_.small_bytes()) ends_.clear();
        payloads_.resize(ends_.empty() ? 0 : ends_.back());
        return ends_.empty() ? 0 : room;
      }
      payloads_.push_back({request.get(), i, sum, offset});
    }
    ends_.push_back(payloads_.size());
    room = end;
  }
  return room;
}

bool Payloads::may_travel(const Signature& signature) const {
  // A device's tensor may not be ready yet, and a round waits for nothing.
  if (!signature.error.empty() || signature.uses_device() || signature.op == Op::kAdasum ||
      group_.tuning().algorithm == Algorithm::kRing) {
    return false;
  }
  switch (signature.kind) {
    case Kind::kAllreduce:
    case Kind::kAllgather:
    case Kind::kBroadcast: return true;
    case Kind::kAlltoall: return !signature.uneven;
    case Kind::kReducescatter: return doubles_in_rank_order(group_);
    case Kind::kBarrier:
    case Kind::kJoin: break;
  }
  return false;
}

int Payloads::root_place(const Payload& payload) const {
  const std::span<const int> members = group_.members();
  const auto root = std::ranges::lower_bound(members, payload.request->signature.root);
  return group_.topology().place_of[root - members.begin()];
}

void Payloads::begin(std::byte* own) const {
  const int place = group_.topology().by_host.position;
  for (const Payload& payload : payloads_) {
    const Piece& tensor = payload.sum.tensor;
    std::byte* room = own + payload.offset;
    if (reduces(payload.kind())) {
      payload.sum.begin(room);
    } else if (gathers(payload.kind())) {
      std::copy_n(tensor.in, tensor.bytes, room + (place * tensor.bytes));
    } else if (root_place(payload) == place) {
      std::copy_n(tensor.in, tensor.bytes, room);
    }
  }
}

void Payloads::merge(std::byte* own, Block own_block, const std::byte* other,
                     Block other_block) const {
  for (const Payload& payload : payloads_) {
    const std::size_t bytes = payload.sum.tensor.bytes;
    const auto take = [&](std::size_t first, std::size_t end) {
      const std::size_t at = payload.offset + (first * bytes);
      std::copy_n(other + at, (end - first) * bytes, own + at);
    };
    if (reduces(payload.kind())) {
      payload.sum.merge(own + payload.offset, other + payload.offset,
                        other_block.first < own_block.first);
    } else if (gathers(payload.kind())) {
      take(other_block.first, other_block.end);
    } else if (const int root = root_place(payload);
               other_block.first <= root && root < other_block.end) {
      take(0, 1);
    }
  }
}

void Payloads::deliver(std::size_t index, const std::byte* merged) const {
  for (std::size_t i = index > 0 ? ends_[index - 1] : 0; i < ends_[index]; ++i) {
    const Payload& payload = payloads_[i];
    const Piece& tensor = payload.sum.tensor;
    const std::byte* room = merged + payload.offset;
    if (payload.kind() == Kind::kAllreduce) {
      payload.sum.end(room);
    } else if (payload.kind() == Kind::kReducescatter) {
      deliver_rows(payload, room);
    } else if (gathers(payload.kind())) {
      deliver_parts(payload, room);
    } else if (tensor.out != tensor.in ||
               root_place(payload) != group_.topology().by_host.position) {
      std::copy_n(room, tensor.bytes, tensor.out);
    }
  }
}

void Payloads::deliver_rows(const Payload& payload, const std::byte* sum) const {
  const Layout& tensor = payload.request->signature.tensors[payload.index];
  const Range rows = scattered_rows(tensor.rows(), group_.size(), group_.rank());
  const auto sum_of = [&](std::size_t count) {
    return RunningSum{payload.sum.reduction,
                      {nullptr, payload.sum.tensor.out, count * tensor.row_bytes()}};
  };
  sum_of(rows.size()).end(sum + sum_of(rows.begin).bytes());
}

void Payloads::deliver_parts(const Payload& payload, const std::byte* parts) const {
  Request& request = *payload.request;
  const Layout& tensor = request.signature.tensors[payload.index];
  Operand& operand = request.operands[payload.index];
  const bool is_alltoall = payload.kind() == Kind::kAlltoall;
  const std::size_t size = group_.size();
  const std::size_t rows = is_alltoall ? tensor.rows() / size : tensor.rows();
  const std::size_t bytes = rows * tensor.row_bytes();
  if (is_alltoall) {
    request.received_splits = PerRank<std::int64_t>(size, static_cast<std::int64_t>(rows));
    parts += group_.rank() * bytes;
  }
  operand.gathered_rows = size * rows;
  if (!request.signature.has_outputs())
    operand.out = (operand.owned = allocate(size * bytes)).get();
  for (std::size_t rank = 0; rank < size; ++rank) {
    const std::byte* part = parts + (group_.topology().place_of[rank] * payload.sum.tensor.bytes);
    std::copy_n(part, bytes, operand.out + (rank * bytes));
  }
}

}  // namespace hvd
