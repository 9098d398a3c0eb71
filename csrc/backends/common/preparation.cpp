#include "backends/common/preparation.h"

#include <algorithm>
#include <cstdint>
#include <new>
#include <numeric>
#include <string>
#include <utility>

#include "backends/common/splits.h"
#include "collectives/collectives.h"
#include "common/text.h"
#include "request/arguments.h"

namespace hvd {
namespace {

// Before a result of this size, the ranks tell each other whether they have room for it. The
// exchange would slow a smaller one, and a host that lacks even that much is beyond help.
constexpr std::size_t kLargeResult = std::size_t{4} << 20;

// Whether a rank may find its outputs wanting without the others' knowing: a GPU is often nearly
// full, and only its receiver checks the rows of an alltoall with splits.
bool only_own_rank_can_tell(const Task& task) {
  const auto allocates_on_device = [](const Signature& s) {
    return s.uses_device() && !s.has_outputs();
  };
  return task.on_any_rank(allocates_on_device) ||
         (task.on_any_rank(&Signature::has_splits) && task.on_any_rank(&Signature::has_outputs));
}

class Preparation {
 public:
  Preparation(Group& group, DeviceMemory* device) : group_(group), device_(device) {}

  void prepare_allreduce(Request& request) {
    for (std::size_t i = 0; request.for_joined_rank && i < request.operands.size(); ++i) {
      const Layout& tensor = request.signature.tensors[i];
      Operand& operand = request.operands[i];
      operand.in = operand.out = allocate_for(operand, tensor, tensor.bytes());
      if (tensor.on_device) {
        device_->zero(operand.out, tensor.bytes());
      } else {
        std::fill_n(operand.out, tensor.bytes(), std::byte{0});
      }
    }
  }

  void prepare_reducescatter(Request& request) {
    for (std::size_t i = 0; i < request.operands.size(); ++i) {
      const Layout& tensor = request.signature.tensors[i];
      Operand& operand = request.operands[i];
      const Range own = scattered_rows(tensor.rows(), group_.size(), group_.rank());
      if (operand.out != operand.in + (own.begin * tensor.row_bytes())) {
        keep_apart(operand, tensor, own.size());
      }
    }
  }

  void prepare_allgather(const Task& task) {
    Request& request = *task.request;
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < request.operands.size(); ++i) {
      const Layout& tensor = request.signature.tensors[i];
      Operand& operand = request.operands[i];
      const PerRank<std::size_t> rows = task.rows_by_rank(i, group_.size());
      operand.gathered_rows = std::reduce(rows.begin(), rows.end());
      bytes += operand.gathered_rows * tensor.row_bytes();
      const std::size_t before = std::reduce(rows.begin(), rows.begin() + group_.rank());
      if (request.signature.has_outputs() &&
          operand.in != operand.out + (before * tensor.row_bytes())) {
        keep_apart(operand, tensor, operand.gathered_rows);
      }
    }
    provide_outputs(task, bytes);
  }

  std::size_t prepare_alltoall(const Task& task) {
    Request& request = *task.request;
    const Layout& tensor = request.signature.tensors[0];
    Operand& operand = request.operands[0];
    const std::size_t longest = settle_splits(group_, task) * tensor.row_bytes();
    for (const std::int64_t rows : request.received_splits) operand.gathered_rows += rows;
    provide_outputs(task, longest * group_.size());
    if (!request.error && operand.parts.empty()) keep_apart(operand, tensor, operand.gathered_rows);
    return longest;
  }

 private:
  // Allocates or checks the outputs, given each operand's `gathered_rows`. If some rank cannot,
  // only this request fails, on all. `most_bytes` bounds every rank's result, and is the same on
  // all. Cost: one butterfly, where they must tell each other.
  void provide_outputs(const Task& task, std::size_t most_bytes) {
    Request& request = *task.request;
    const Signature& signature = request.signature;
    const int rank = group_.members()[group_.rank()];
    const bool confer = most_bytes >= kLargeResult || only_own_rank_can_tell(task);
    std::string error;
    for (std::size_t i = 0; i < request.operands.size() && error.empty(); ++i) {
      Operand& operand = request.operands[i];
      if (signature.has_outputs()) {
        error = output_misfit(signature, i, operand.gathered_rows, rank);
        continue;
      }
      if (operand.offer_fits()) continue;
      const std::size_t bytes = operand.gathered_rows * signature.tensors[i].row_bytes();
      const auto no_room = [&](const std::string& why) {
        return explain(
            name_of(signature.kind), rank,
            "there is no room for a result of " + std::to_string(bytes) + " bytes: " + why);
      };
      try {
        operand.out = allocate_for(operand, signature.tensors[i], bytes);
      } catch (const std::bad_alloc&) {
        if (!confer) throw;
        error = no_room("the host is out of memory. Gather less at a time.");
      } catch (const DeviceMemory::Shortage& failure) {
        error = no_room(failure.what());
      }
    }
    if (confer) error = first_error(group_, error);
    if (!error.empty()) request.error.emplace(ErrorKind::kLocal, error);
  }

  // An input that the output would overwrite before it is read gives way to a copy.
  void keep_apart(Operand& operand, const Layout& tensor, std::size_t output_rows) {
    const auto in = reinterpret_cast<std::uintptr_t>(operand.in);
    const auto out = reinterpret_cast<std::uintptr_t>(operand.out);
    if (std::max(in, out) >=
        std::min(in + tensor.bytes(), out + (output_rows * tensor.row_bytes())))
      return;
    std::byte* copy = allocate_for(operand, tensor, tensor.bytes());
    Memory& memory = tensor.on_device ? *device_ : group_.host();
    memory.copy(operand.in, tensor.bytes(), copy);
    memory.finish();
    operand.in = copy;
  }

  std::byte* allocate_for(Operand& operand, const Layout& tensor, std::size_t bytes) {
    if (!tensor.on_device) return (operand.owned = allocate(bytes)).get();
    const auto withdraw_misfit = [offer = operand.offer] {
      if (offer) offer->withdraw();
    };
    return (operand.owned_on_device = device_->allocate(bytes, withdraw_misfit)).get();
  }

  Group& group_;
  DeviceMemory* device_;
};

}  // namespace

std::size_t prepare(Group& group, DeviceMemory* device, const Task& task) {
  Request& request = *task.request;
  for (const Device::Event& event : std::exchange(request.after, {})) device->await(event);
  Preparation preparation(group, device);
  switch (request.signature.pattern()) {
    case Pattern::kAllreduce: preparation.prepare_allreduce(request); break;
    case Pattern::kReducescatter: preparation.prepare_reducescatter(request); break;
    case Pattern::kAllgather: preparation.prepare_allgather(task); break;
    case Pattern::kAlltoall: return preparation.prepare_alltoall(task);
    case Pattern::kBroadcast:
    case Pattern::kNone: break;
  }
  return 0;
}

}  // namespace hvd
