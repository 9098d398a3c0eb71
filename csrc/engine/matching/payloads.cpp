#include "engine/matching/payloads.h"

#include <algorithm>
#include <cstdint>

#include "collectives/collectives.h"
#include "request/arguments.h"

namespace hvd {
namespace {

constexpr bool reduces(Kind kind) {
  return pattern_of(kind) == Pattern::kAllreduce || kind == Kind::kReducescatter;
}

}  // namespace

std::size_t Payloads::Payload::length(Block block) const {
  if (reduces(kind)) return sums.length(tensor.bytes);
  if (gathers(kind)) return (block.end - block.first) * tensor.bytes;
  return block.first <= root_place && root_place < block.end ? tensor.bytes : 0;
}

std::size_t Payloads::length(Block block) const {
  std::size_t total = 0;
  for (const Payload& payload : payloads_) total += payload.padded(block);
  return total;
}

void Payloads::choose(std::span<const RequestPtr> news) {
  payloads_.clear();
  ends_.clear();
  const std::size_t limit = group_.small_bytes();
  std::size_t total = 0;
  for (const RequestPtr& request : news) {
    if (!may_travel(request->signature)) return;
    const std::size_t earlier = payloads_.size();
    for (std::size_t i = 0; i < request->operands.size(); ++i) {
      const std::size_t length =
          payloads_.emplace_back(payload_of(*request, i, total)).padded({0, group_.size()});
      if (length > limit) return payloads_.resize(earlier);
      total += length;
      if (total > limit) {  // some small ones must follow the round, so all may as well
        payloads_.clear();
        return ends_.clear();
      }
    }
    ends_.push_back(payloads_.size());
  }
}

bool Payloads::may_travel(const Signature& signature) const {
  // A device's tensor may not be ready yet, and a round waits for nothing.
  if (!signature.error.empty() || signature.uses_device() ||
      std::ranges::any_of(signature.tensors, &Layout::may_overflow) ||
      signature.op == Op::kAdasum || group_.tuning().algorithm == Algorithm::kRing) {
    return false;
  }
  switch (signature.pattern()) {
    case Pattern::kAllreduce:
    case Pattern::kAllgather:
    case Pattern::kBroadcast: return true;
    case Pattern::kAlltoall: return !signature.has_splits();
    case Pattern::kReducescatter: return doubles_in_rank_order(group_);
    case Pattern::kNone: break;
  }
  return false;
}

Payloads::Payload Payloads::payload_of(Request& request, std::size_t index,
                                       std::size_t offset) const {
  const Signature& signature = request.signature;
  const Layout& tensor = signature.tensors[index];
  const int root =
      signature.pattern() == Pattern::kBroadcast ? group_.position_of(signature.root) : 0;
  return {.request = &request,
          .index = index,
          .kind = signature.kind,
          .tensor = {request.operands[index].in, request.operands[index].out, tensor.bytes()},
          .sums = {signature.reduction(tensor, group_.size())},
          .root_place = group_.topology().place_of[root],
          .offset = offset};
}

void Payloads::begin(std::byte* own) const {
  const int place = group_.topology().by_host.position;
  const Block block{place, place + 1};
  for (const Payload& payload : payloads_) {
    if (reduces(payload.kind)) {
      payload.sums.begin(payload.tensor.in, payload.tensor.bytes, own);
    } else {
      std::copy_n(payload.tensor.in, payload.length(block), own);
    }
    own += payload.padded(block);
  }
}

void Payloads::merge(Half lower, Half upper, std::byte* both) const {
  for (const Payload& payload : payloads_) {
    if (reduces(payload.kind)) {
      payload.sums.merge(lower.payloads, upper.payloads, payload.tensor.bytes, both);
    } else {
      std::byte* middle = std::copy_n(lower.payloads, payload.length(lower.block), both);
      std::copy_n(upper.payloads, payload.length(upper.block), middle);
    }
    lower.payloads += payload.padded(lower.block);
    upper.payloads += payload.padded(upper.block);
    both += payload.padded({lower.block.first, upper.block.end});
  }
}

void Payloads::deliver(std::size_t index, const std::byte* all) const {
  for (std::size_t i = index > 0 ? ends_[index - 1] : 0; i < ends_[index]; ++i) {
    const Payload& payload = payloads_[i];
    const Piece& tensor = payload.tensor;
    const std::byte* merged = all + payload.offset;
    if (pattern_of(payload.kind) == Pattern::kAllreduce) {
      payload.sums.end(merged, tensor.bytes, tensor.out);
    } else if (payload.kind == Kind::kReducescatter) {
      deliver_rows(payload, merged);
    } else if (gathers(payload.kind)) {
      deliver_parts(payload, merged);
    } else if (tensor.out != tensor.in ||
               payload.root_place != group_.topology().by_host.position) {
      std::copy_n(merged, tensor.bytes, tensor.out);
    }
  }
}

void Payloads::deliver_rows(const Payload& payload, const std::byte* sum) const {
  const Layout& tensor = payload.request->signature.tensors[payload.index];
  const Range rows = scattered_rows(tensor.rows(), group_.size(), group_.rank());
  payload.sums.end(sum + payload.sums.length(rows.begin * tensor.row_bytes()),
                   rows.size() * tensor.row_bytes(), payload.tensor.out);
}

void Payloads::deliver_parts(const Payload& payload, const std::byte* parts) const {
  Request& request = *payload.request;
  const Layout& tensor = request.signature.tensors[payload.index];
  Operand& operand = request.operands[payload.index];
  const bool is_alltoall = payload.kind == Kind::kAlltoall;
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
    const std::byte* part = parts + (group_.topology().place_of[rank] * payload.tensor.bytes);
    std::copy_n(part, bytes, operand.out + (rank * bytes));
  }
}

}  // namespace hvd
