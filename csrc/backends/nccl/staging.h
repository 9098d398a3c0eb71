// A buffer on the GPU for the length of a turn, taken from the device's pool as it is needed.
#pragma once

#include <cstddef>

#include "backends/nccl/connection.h"

namespace hvd::nccl {

class Staging {
 public:
  Staging(DeviceMemory& memory, Connection& connection)
      : memory_(memory), connection_(connection) {}

  // For work that comes after all that has been asked for so far.
  Piece get(std::size_t bytes) {
    memory_.start();
    if (bytes > bytes_) {
      if (data_) connection_.finish();
      free();
      data_ = memory_.allocate(bytes);
      bytes_ = bytes;
    }
    return {data_.get(), data_.get(), bytes};
  }

  // The stream must be idle, since a GPU without pools would wait for it.
  void free() {
    // On the default stream, the memory would come back only after the caller's work.
    if (data_) data_.get_deleter().stream = memory_.lend_stream();
    data_ = {};
    bytes_ = 0;
  }

 private:
  DeviceMemory& memory_;
  Connection& connection_;
  DeviceAllocation data_;
  std::size_t bytes_ = 0;
};

}  // namespace hvd::nccl
