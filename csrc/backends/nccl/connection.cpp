#include "backends/nccl/connection.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "collectives/collectives.h"

namespace hvd::nccl {
namespace {

constexpr std::string_view kObstacle =
    "NCCL, though every rank has made the call. NCCL_DEBUG=INFO shows how it connects them, and "
    "NCCL_SOCKET_IFNAME names a network that all reach.";

bool are_equal(std::span<const Piece> blocks) {
  return std::ranges::all_of(blocks, [&](Piece block) { return block.bytes == blocks[0].bytes; });
}

}  // namespace

void Connection::open() {
  UniqueId id{};
  if (group_.rank() == 0) library_.check("ncclGetUniqueId", library_.GetUniqueId(&id));
  std::byte* bytes = group_.workspace(sizeof(id)).data();
  std::memcpy(bytes, &id, sizeof(id));
  Pieces data;
  data.append({bytes, bytes, sizeof(id)});
  hvd::broadcast(group_, group_.host(), data, 0);
  std::memcpy(&id, bytes, sizeof(id));

  Config config;
  constexpr const char* kWhat = "ncclCommInitRankConfig";
  library_.check(kWhat,
                 library_.CommInitRankConfig(&comm_, group_.size(), id, group_.rank(), &config));
  await_return(kWhat);
}

void Connection::allreduce(Piece data, Arithmetic arithmetic) {
  if (data.bytes == 0) return;
  calls_.emplace_back([=, this](CudaStream* stream) {
    return library_.AllReduce(data.in, data.out, data.bytes / arithmetic.item_bytes,
                              arithmetic.type, arithmetic.op, comm_, stream);
  });
}

// NCCL's own takes only equal blocks. Others go as a reduction to each rank.
void Connection::reducescatter(std::span<const Piece> blocks, Arithmetic arithmetic) {
  const Piece own = blocks[group_.rank()];
  if (own.bytes > 0 && are_equal(blocks)) {
    calls_.emplace_back([=, this, in = blocks[0].in](CudaStream* stream) {
      return library_.ReduceScatter(in, own.out, own.bytes / arithmetic.item_bytes, arithmetic.type,
                                    arithmetic.op, comm_, stream);
    });
    return;
  }
  for (int root = 0; root < group_.size(); ++root) {
    if (blocks[root].bytes == 0) continue;
    calls_.emplace_back([=, this, block = blocks[root]](CudaStream* stream) {
      return library_.Reduce(block.in, block.out, block.bytes / arithmetic.item_bytes,
                             arithmetic.type, arithmetic.op, root, comm_, stream);
    });
  }
}

// Likewise: others go as a broadcast from each rank.
void Connection::allgather(std::span<const Piece> blocks) {
  const Piece own = blocks[group_.rank()];
  if (own.bytes > 0 && are_equal(blocks)) {
    calls_.emplace_back([=, this, out = blocks[0].out](CudaStream* stream) {
      return library_.AllGather(own.in, out, own.bytes, Type::kUInt8, comm_, stream);
    });
    return;
  }
  for (int root = 0; root < group_.size(); ++root) broadcast(blocks[root], root);
}

void Connection::broadcast(Piece data, int root) {
  if (data.bytes == 0) return;
  if (root != group_.rank()) data.in = data.out;
  calls_.emplace_back([=, this](CudaStream* stream) {
    return library_.Broadcast(data.in, data.out, data.bytes, Type::kUInt8, root, comm_, stream);
  });
}

void Connection::send(Piece data, int to) {
  if (data.bytes == 0) return;
  calls_.emplace_back([=, this](CudaStream* stream) {
    return library_.Send(data.in, data.bytes, Type::kUInt8, to, comm_, stream);
  });
}

void Connection::receive(Piece data, int from) {
  if (data.bytes == 0) return;
  calls_.emplace_back([=, this](CudaStream* stream) {
    return library_.Recv(data.out, data.bytes, Type::kUInt8, from, comm_, stream);
  });
}

void Connection::launch() {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a Stream is CUDA's pointer
  auto* stream = reinterpret_cast<CudaStream*>(memory_.lend_stream());
  if (calls_.empty()) return;
  constexpr const char* kWhat = "a launch";
  library_.check(kWhat, library_.GroupStart());
  // The group must end whatever happens, or this thread could never use NCCL again.
  Result refusal = Result::kSuccess;
  for (const auto& call : std::exchange(calls_, {})) {
    if (!is_error(refusal)) refusal = call(stream);
  }
  const Result end = library_.GroupEnd();
  library_.check(kWhat, is_error(refusal) ? refusal : end);
  await_return(kWhat);
}

// After a fault of the network, the kernel never ends.
void Connection::finish() {
  const auto has_ended = [&] {
    const bool idle = memory_.is_idle();
    return !is_in_progress("a collective") && idle;
  };
  group_.waiter().until(has_ended, kObstacle);
}

std::function<void()> Connection::release() {
  return [abort = library_.CommAbort, comm = std::exchange(comm_, nullptr),
          &device = memory_.device()] {
    Device::Selection selection;
    try {
      selection = device.select();
      // NOLINTNEXTLINE(bugprone-empty-catch): the GPU has failed, but NCCL's threads must still end
    } catch (const std::runtime_error&) {
    }
    abort(comm);
  };
}

// Until the call is no longer in progress, a thread of NCCL's has yet to put its kernel in the
// stream. Up to 2.25, that thread's job also stays in this thread's storage, where a call on
// another communicator would crash on it, until something like ncclCommCount collects it.
void Connection::await_return(const char* what) const {
  group_.waiter().until([&] { return !is_in_progress(what); }, kObstacle);
  int size = 0;
  library_.check(what, library_.CommCount(comm_, &size));
}

bool Connection::is_in_progress(const char* what) const {
  Result state = Result::kSuccess;
  library_.check(what, library_.CommGetAsyncError(comm_, &state));
  library_.check(what, state);
  return state == Result::kInProgress;
}

}  // namespace hvd::nccl
