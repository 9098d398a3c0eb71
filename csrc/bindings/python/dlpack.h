// The structures of DLPack 1.x that are needed to borrow a tensor, declared from its specification.
// Its header is in no package that a build may count on.
#pragma once

#include <cstdint>

namespace hvd::dlpack {

inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kPinnedCpu = 3;

enum class TypeCode : std::uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBFloat = 4,
  kComplex = 5,
  kBool = 6,
};

// A "dltensor" capsule points to a structure that starts with one of these.
struct Tensor {
  void* data;
  std::int32_t device_type, device_id;
  std::int32_t ndim;
  TypeCode code;
  std::uint8_t bits;
  std::uint16_t lanes;
  std::int64_t* shape;
  std::int64_t* strides;  // in elements; null if C-contiguous
  std::uint64_t byte_offset;
};

// What a tensor type's `__dlpack_c_exchange_api__` capsule points to.
struct ExchangeApi {
  std::uint32_t major, minor;
  ExchangeApi* previous;
  void* allocate;
  void* export_managed;
  void* import_managed;
  int (*borrow)(void* object, Tensor* out);  // may be null; sets a Python error if not 0
  void* current_stream;
};

}  // namespace hvd::dlpack
