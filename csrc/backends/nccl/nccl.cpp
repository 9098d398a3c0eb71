#include "backends/nccl/nccl.h"

#include <map>
#include <string>
#include <utility>

#include "backends/common/blocks.h"
#include "backends/common/fusion.h"
#include "backends/common/overflow.h"
#include "backends/common/preparation.h"
#include "backends/nccl/reducer.h"
#include "backends/nccl/terms.h"
#include "backends/nccl/turn.h"
#include "reduce/integer_sums.h"

namespace hvd {
namespace nccl {
namespace {

// A process set whose members have agreed on the terms.
class Session {
 public:
  Session(Group& group, const Topology& topology, std::unique_ptr<Means> means)
      : group_(group),
        means_(std::move(means)),
        connection_(means_->library, group, means_->memory),
        reducer_(group, topology, means_->memory, connection_) {}

  void run(std::span<const Task> tasks) {
    DeviceMemory& memory = means_->memory;
    const Device::Selection selection = memory.device().select();
    for (const Task& task : tasks) prepare(group_, &memory, task);
    look_for_overflow(group_, memory, tasks, {Op::kAverage, Op::kAdasum});  // which begins with one
    Fusion on_host(group_);  // of a list that mixes devices
    for_each_tensor(tasks, false, [&](const Task& task, std::size_t i) { on_host.add(task, i); });
    on_host.run(group_.host());
    Fusion through_host(group_);  // NCCL would let these sums wrap
    for_each_tensor(tasks, true, [&](const Task& task, std::size_t i) {
      if (IntegerSums::are_needed(reduction_of(task, i))) through_host.add(task, i);
    });
    through_host.run(memory);
    // The caller's stream may take any time, and meanwhile other sets should go ahead.
    memory.finish();

    turn_ = std::make_unique<Turn>();  // which a failure leaves to `abort`
    turn_->take(group_);
    if (!connection_.is_open()) connection_.open();
    reduce(tasks);
    move(tasks);
    reducer_.finish();
    turn_.reset();

    // A kernel may end before its peers have all that it sent. And one whose peer has aborted may
    // end with no error, on data that never came. So a result counts only once all have theirs.
    group_.barrier();
  }

  // Thanks to that barrier, an abort also serves for an orderly end.
  bool abort() {
    const bool stopped =
        !connection_.is_open() || Turn::end_with(std::move(turn_), connection_.release());
    turn_.reset();
    return means_->memory.close() && stopped;
  }

 private:
  Reduction reduction_of(const Task& task, std::size_t index) const {
    const Signature& signature = task.request->signature;
    return signature.reduction(signature.tensors[index], group_.size());
  }

  // NCCL's order of summation depends on all that is in a launch, and a batch depends on timing. So
  // where order matters, each request goes alone.
  void reduce(std::span<const Task> tasks) {
    using Key = std::pair<const Task*, Reduction>;
    std::map<Key, SmallVector<Piece, 1>> allreduces;
    std::map<Key, Chunks> reducescatters;
    for_each_tensor(tasks, true, [&](const Task& task, std::size_t i) {
      const Request& request = *task.request;
      const Layout& tensor = request.signature.tensors[i];
      const Reduction reduction = reduction_of(task, i);
      if (IntegerSums::are_needed(reduction)) return;
      const Key key{is_exact(reduction) ? tasks.data() : &task, reduction};
      if (request.signature.pattern() == Pattern::kAllreduce) {
        allreduces[key].push_back(
            {request.operands[i].in, request.operands[i].out, tensor.bytes()});
      } else if (request.signature.pattern() == Pattern::kReducescatter) {
        append_scattered(group_, request, i, reducescatters[key]);
      }
    });
    for (const auto& [key, tensors] : allreduces) reducer_.allreduce(tensors, key.second);
    for (const auto& [key, chunks] : reducescatters) reducer_.reducescatter(chunks, key.second);
  }

  // Cost: one launch for all the allgathers and broadcasts, and one for each alltoall.
  void move(std::span<const Task> tasks) {
    for_each_tensor(tasks, true, [&](const Task& task, std::size_t i) {
      const Signature& signature = task.request->signature;
      const Operand& operand = task.request->operands[i];
      switch (signature.pattern()) {
        case Pattern::kAllgather: return connection_.allgather(gathered_blocks(group_, task, i));
        case Pattern::kBroadcast:
          return connection_.broadcast({operand.in, operand.out, signature.tensors[i].bytes()},
                                       group_.position_of(signature.root));
        case Pattern::kAlltoall: return alltoall(*task.request);
        case Pattern::kAllreduce:
        case Pattern::kReducescatter:
        case Pattern::kNone: return;
      }
    });
    connection_.launch();
  }

  void alltoall(const Request& request) {
    connection_.launch();
    const PerRank<Piece> outgoing = outgoing_blocks(request), incoming = incoming_blocks(request);
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (rank == group_.rank()) {
        means_->memory.copy(outgoing[rank].in, outgoing[rank].bytes, incoming[rank].out);
      } else {
        connection_.send(outgoing[rank], rank);
        connection_.receive(incoming[rank], rank);
      }
    }
    connection_.launch();
  }

  Group& group_;
  std::unique_ptr<Means> means_;
  Connection connection_;
  Reducer reducer_;
  std::unique_ptr<Turn> turn_;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Group& group, Places places, std::span<const int> hosts)
      : group_(group), places_(std::move(places)), topology_(hosts, group.rank()) {}

  void run(std::span<const Task> tasks) override {
    std::string problem;
    if (!session_) {
      if (auto means = agree_on_terms(group_, places_, problem)) {
        session_ = std::make_unique<Session>(group_, topology_, std::move(means));
      }
    }
    if (session_) return session_->run(tasks);
    for (const Task& task : tasks) {
      Request& request = *task.request;
      request.error.emplace(ErrorKind::kLocal, label(request) + " with HVD_GPU=nccl: " + problem);
    }
  }

  bool abort() override { return !session_ || session_->abort(); }

 private:
  Group& group_;
  Places places_;
  Topology topology_;
  std::unique_ptr<Session> session_;
};

class NcclBackend final : public Backend {
 public:
  NcclBackend(Places places, std::vector<int> hosts)
      : places_(std::move(places)), hosts_(std::move(hosts)) {}

  bool supports(const Signature& signature) const override { return signature.uses_device(); }

  std::unique_ptr<Communicator> open(Group& group) override {
    std::vector<int> hosts;
    for (const int member : group.members()) hosts.push_back(hosts_[member]);
    return std::make_unique<NcclCommunicator>(group, places_, hosts);
  }

 private:
  Places places_;
  std::vector<int> hosts_;
};

}  // namespace
}  // namespace nccl

std::shared_ptr<Backend> nccl_backend(nccl::Places places, std::vector<int> hosts) {
  return std::make_shared<nccl::NcclBackend>(std::move(places), std::move(hosts));
}

}  // namespace hvd
