// One NCCL communicator, on the stream of a process set's DeviceMemory. No call of NCCL's blocks:
// all waiting is the waiter's, and ends if NCCL reports an error. Only for the holder of the turn.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "backends/common/device_memory.h"
#include "backends/nccl/library.h"
#include "collectives/memory/pieces.h"

namespace hvd::nccl {

// A reduction in NCCL's terms.
struct Arithmetic {
  Type type;
  std::size_t item_bytes;
  RedOp op;
};

class Connection {
 public:
  Connection(const Library& library, Group& group, DeviceMemory& memory)
      : library_(library), group_(group), memory_(memory) {}

  bool is_open() const { return comm_ != nullptr; }
  // Collective.
  void open();

  // These only note a call, for the next `launch`. Blocks are one for each rank, end to end.
  void allreduce(Piece data, Arithmetic arithmetic);
  void reducescatter(std::span<const Piece> blocks, Arithmetic arithmetic);
  void allgather(std::span<const Piece> blocks);
  void broadcast(Piece data, int root);
  void send(Piece data, int to);
  void receive(Piece data, int from);

  // Puts the calls in the stream as one group, between the memory's earlier work and its later.
  void launch();
  // Waits for the stream.
  void finish();

  // Hands over what stops the kernels and frees the communicator. It needs nothing of this object.
  std::function<void()> release();

 private:
  // These throw if NCCL has failed.
  void await_return(const char* what) const;
  bool is_in_progress(const char* what) const;

  const Library& library_;
  Group& group_;
  DeviceMemory& memory_;
  Comm* comm_ = nullptr;
  std::vector<std::function<Result(CudaStream*)>> calls_;
};

}  // namespace hvd::nccl
