// Compiles only if hvd's declarations of NCCL agree with NVIDIA's header.
#include <nccl.h>

#include <cstddef>
#include <type_traits>

#include "backends/nccl/api.h"

namespace hvd::nccl {

// NCCL's name for one of hvd's types. A type that is not mapped must be the same on both sides.
template <class T>
struct Mapped : std::type_identity<T> {};

template <class T>
using Theirs = typename Mapped<T>::type;

template <class T>
struct Mapped<T*> : std::type_identity<Theirs<T>*> {};

template <class Returned, class... Parameters>
struct Mapped<Returned(Parameters...)>
    : std::type_identity<Theirs<Returned>(Theirs<Parameters>...)> {};

#define MAP(Ours, Real) \
  template <>           \
  struct Mapped<Ours> : std::type_identity<Real> {}

MAP(Result, ncclResult_t);
MAP(RedOp, ncclRedOp_t);
MAP(Type, ncclDataType_t);
MAP(UniqueId, ncclUniqueId);
MAP(Config, ncclConfig_t);
MAP(Comm, std::remove_pointer_t<ncclComm_t>);
MAP(CudaStream, std::remove_pointer_t<cudaStream_t>);

template <class T>
constexpr bool kPassedAlike = sizeof(T) == sizeof(Theirs<T>) && alignof(T) == alignof(Theirs<T>) &&
                              std::is_trivially_copyable_v<T>;

static_assert(kPassedAlike<Result> && kPassedAlike<RedOp> && kPassedAlike<Type>);
static_assert(kPassedAlike<UniqueId>);
static_assert(kOldestVersion == NCCL_VERSION(2, 19, 1));

// With -Werror=switch, an enumerator that has no line here is an error.
#define VALUE(ours, real) \
  case ours: static_assert(static_cast<int>(ours) == real); break

void check(Result result, RedOp op, Type type) {
  switch (result) {
    VALUE(Result::kSuccess, ncclSuccess);
    VALUE(Result::kInProgress, ncclInProgress);
  }
  switch (op) {
    VALUE(RedOp::kSum, ncclSum);
    VALUE(RedOp::kProduct, ncclProd);
    VALUE(RedOp::kMax, ncclMax);
    VALUE(RedOp::kMin, ncclMin);
  }
  switch (type) {
    VALUE(Type::kInt8, ncclInt8);
    VALUE(Type::kUInt8, ncclUint8);
    VALUE(Type::kInt32, ncclInt32);
    VALUE(Type::kUInt32, ncclUint32);
    VALUE(Type::kInt64, ncclInt64);
    VALUE(Type::kUInt64, ncclUint64);
    VALUE(Type::kFloat16, ncclFloat16);
    VALUE(Type::kFloat32, ncclFloat32);
    VALUE(Type::kFloat64, ncclFloat64);
    VALUE(Type::kBFloat16, ncclBfloat16);
  }
}

// Config is the beginning of NCCL's, which only grows at its end.
#define FIELD(name)                                                       \
  static_assert(offsetof(Config, name) == offsetof(ncclConfig_t, name) && \
                std::is_same_v<decltype(Config::name), decltype(ncclConfig_t::name)>)

FIELD(size);
FIELD(magic);
FIELD(version);
FIELD(blocking);

void check(Config config) {
  [[maybe_unused]] auto [size, magic, version, blocking] = config;  // and no other field
}

constexpr ncclConfig_t kInitial = NCCL_CONFIG_INITIALIZER;
static_assert(sizeof(Config) <= sizeof(ncclConfig_t) && alignof(Config) == alignof(ncclConfig_t));
static_assert(NCCL_MINOR > 14 || sizeof(Config) == sizeof(ncclConfig_t));
static_assert(Config{}.size == sizeof(Config) && Config{}.magic == kInitial.magic);
static_assert(Config{}.version == NCCL_VERSION(2, 14, 0) && Config{}.blocking == 0);

template <class Ours, class Real, std::size_t offset>
constexpr std::size_t checked_member() {
  static_assert(std::is_same_v<Theirs<Ours>, Real>);
  return std::size_t{1} << (offset / sizeof(Ours));
}

#define FUNCTION(name) \
  checked_member<decltype(Api::name), decltype(&nccl##name), offsetof(Api, name)>()

// One bit for each member of Api.
constexpr std::size_t kChecked =
    FUNCTION(GetVersion) | FUNCTION(GetErrorString) | FUNCTION(GetLastError) |
    FUNCTION(GetUniqueId) | FUNCTION(CommInitRankConfig) | FUNCTION(CommGetAsyncError) |
    FUNCTION(CommCount) | FUNCTION(CommAbort) | FUNCTION(GroupStart) | FUNCTION(GroupEnd) |
    FUNCTION(AllReduce) | FUNCTION(ReduceScatter) | FUNCTION(Reduce) | FUNCTION(AllGather) |
    FUNCTION(Broadcast) | FUNCTION(Send) | FUNCTION(Recv);
static_assert(kChecked + 1 == std::size_t{1} << (sizeof(Api) / sizeof(void (*)())),
              "a member of Api is not checked");

}  // namespace hvd::nccl
