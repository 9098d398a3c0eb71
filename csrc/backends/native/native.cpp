#include "backends/native/native.h"

#include <algorithm>
#include <cstdint>
#include <new>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "backends/native/device_memory.h"
#include "backends/native/fusion.h"
#include "backends/native/splits.h"
#include "collectives/collectives.h"
#include "common/text.h"
#include "request/arguments.h"

namespace hvd {
namespace {

// Before a result of this size, the ranks tell each other whether they have room for it. The
// exchange would slow a smaller one, and a host that lacks even that much is beyond help.
constexpr std::size_t kLargeResult = std::size_t{4} << 20;

// Whether a rank may find its outputs wanting without the others' knowing: a GPU is often nearly
// full, and only its receiver knows the rows of an uneven alltoall.
bool only_own_rank_can_tell(const Task& task) {
  const auto allocates_on_device = [](const Signature& s) {
    return s.uses_device() && !s.has_outputs();
  };
  return task.on_any_rank(allocates_on_device) ||
         (task.on_any_rank(&Signature::uneven) && task.on_any_rank(&Signature::has_outputs));
}

class NativeCommunicator final : public Communicator {
 public:
  explicit NativeCommunicator(Group& group) : group_(group) {}

  Completion run(std::span<const Task> tasks) override {
    Fusion on_host(group_);
    std::unique_ptr<Fusion> on_device;
    for (const Task& task : tasks) {
      Request& request = *task.request;
      if (request.signature.uses_device()) {
        if (!on_device) on_device = std::make_unique<Fusion>(group_);
        DeviceMemory& memory = device();  // at the same point on all ranks: the first is collective
        for (const Device::Event& event : std::exchange(request.after, {})) memory.await(event);
      }
      prepare(task);
      for (std::size_t i = 0; i < request.operands.size() && !request.error; ++i) {
        (request.signature.tensors[i].on_device ? *on_device : on_host).add(task, i);
      }
    }
    on_host.run(group_.host());
    if (on_device) on_device->run(device());
    return {};
  }

  bool abort() override {
    const bool quiet = device_ == nullptr || device_->close();
    if (quiet && group_.shm() != nullptr) DeviceSlots::leave(*group_.shm());
    return quiet;
  }

 private:
  DeviceMemory& device() {
    if (device_ == nullptr) device_ = std::make_unique<DeviceMemory>(group_);
    return *device_;
  }

  Memory& memory_of(const Layout& tensor) { return tensor.on_device ? device() : group_.host(); }

  // Makes the operands fit to be fused. An alltoall never is, and runs here.
  void prepare(const Task& task) {
    switch (task.request->signature.kind) {
      case Kind::kAllreduce: return prepare_allreduce(*task.request);
      case Kind::kReducescatter: return prepare_reducescatter(*task.request);
      case Kind::kAllgather: return prepare_allgather(task);
      case Kind::kAlltoall: return run_alltoall(task);
      case Kind::kBroadcast:
      case Kind::kBarrier:
      case Kind::kJoin: return;
    }
  }

  void prepare_allreduce(Request& request) {
    for (std::size_t i = 0; request.for_joined_rank && i < request.operands.size(); ++i) {
      const Layout& tensor = request.signature.tensors[i];
      Operand& operand = request.operands[i];
      operand.in = operand.out = allocate_for(operand, tensor, tensor.bytes());
      if (tensor.on_device) {
        device().zero(operand.out, tensor.bytes());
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

  void run_alltoall(const Task& task) {
    Request& request = *task.request;
    const Layout& tensor = request.signature.tensors[0];
    Operand& operand = request.operands[0];
    const std::size_t longest = settle_splits(group_, task);
    for (const std::int64_t rows : request.received_splits) operand.gathered_rows += rows;
    provide_outputs(task, longest * tensor.row_bytes() * group_.size());
    if (request.error) return;
    keep_apart(operand, tensor, operand.gathered_rows);

    PerRank<Piece> outgoing;
    const std::byte* next = operand.in;
    for (const std::int64_t split : request.splits) {
      outgoing.push_back({next, nullptr, split * tensor.row_bytes()});
      next += outgoing.back().bytes;
    }
    alltoall(group_, memory_of(tensor), outgoing,
             blocks_of(tensor, operand, request.received_splits), longest * tensor.row_bytes());
  }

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
      } catch (const std::runtime_error& failure) {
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
    memory_of(tensor).copy(operand.in, tensor.bytes(), copy);
    memory_of(tensor).finish();
    operand.in = copy;
  }

  std::byte* allocate_for(Operand& operand, const Layout& tensor, std::size_t bytes) {
    if (!tensor.on_device) return (operand.owned = allocate(bytes)).get();
    return (operand.owned_on_device = device().allocate(bytes)).get();
  }

  Group& group_;
  std::unique_ptr<DeviceMemory> device_;
};

class NativeBackend final : public Backend {
 public:
  bool supports(const Signature&) const override { return true; }
  std::unique_ptr<Communicator> open(Group& group) override {
    return std::make_unique<NativeCommunicator>(group);
  }
};

}  // namespace

std::shared_ptr<Backend> native_backend() { return std::make_shared<NativeBackend>(); }

}  // namespace hvd
