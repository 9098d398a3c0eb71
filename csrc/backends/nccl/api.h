// The part of NCCL's C interface that hvd calls, as it has stood since 2.14. A test holds every
// size, value and signature here to NVIDIA's header.
#pragma once

#include <array>
#include <cstddef>

namespace hvd::nccl {

inline constexpr int kOldestVersion = 21901;  // the first that another thread can abort

// NOLINTBEGIN(performance-enum-size): C's are ints
enum class Result : int { kSuccess = 0, kInProgress = 7 };
enum class RedOp : int { kSum, kProduct, kMax, kMin };
enum class Type : int {
  kInt8,
  kUInt8,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBFloat16,
};
// NOLINTEND(performance-enum-size)

constexpr bool is_error(Result result) {
  return result != Result::kSuccess && result != Result::kInProgress;
}

struct Comm;
struct CudaStream;

struct UniqueId {
  std::array<char, 128> bytes;
};

// NCCL gives its defaults to the fields that are newer than `version`. With the library's own
// version here, it would take the padding for one of them.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
};

// Each is the function of that name, after "nccl".
struct Api {
  Result (*GetVersion)(int* version);
  const char* (*GetErrorString)(Result result);
  const char* (*GetLastError)(Comm* comm);
  Result (*GetUniqueId)(UniqueId* id);
  Result (*CommInitRankConfig)(Comm** comm, int size, UniqueId id, int rank, Config* config);
  Result (*CommGetAsyncError)(Comm* comm, Result* state);
  Result (*CommCount)(Comm* comm, int* size);
  Result (*CommAbort)(Comm* comm);
  Result (*GroupStart)();
  Result (*GroupEnd)();
  Result (*AllReduce)(const void* in, void* out, std::size_t count, Type, RedOp, Comm*,
                      CudaStream*);
  Result (*ReduceScatter)(const void* in, void* out, std::size_t out_count, Type, RedOp, Comm*,
                          CudaStream*);
  Result (*Reduce)(const void* in, void* out, std::size_t count, Type, RedOp, int root, Comm*,
                   CudaStream*);
  Result (*AllGather)(const void* in, void* out, std::size_t in_count, Type, Comm*, CudaStream*);
  Result (*Broadcast)(const void* in, void* out, std::size_t count, Type, int root, Comm*,
                      CudaStream*);
  Result (*Send)(const void* in, std::size_t count, Type, int peer, Comm*, CudaStream*);
  Result (*Recv)(void* out, std::size_t count, Type, int peer, Comm*, CudaStream*);
};

}  // namespace hvd::nccl
