// Element types.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace hvd {

enum class DType : std::uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kOpaque,  // any other fixed-width type: it can be moved, but not reduced
};

struct DTypeInfo {
  std::string_view name;
  std::size_t bytes;
};

inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"bool", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
    {"opaque", 1},
});
static_assert(kDTypes.size() == static_cast<std::size_t>(DType::kOpaque) + 1);

constexpr std::string_view name_of(DType dtype) {
  return kDTypes[static_cast<std::size_t>(dtype)].name;
}

constexpr std::size_t size_of(DType dtype) {
  return kDTypes[static_cast<std::size_t>(dtype)].bytes;
}

constexpr bool is_integer(DType dtype) { return DType::kInt8 <= dtype && dtype <= DType::kUInt64; }

constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr bool is_real_float(DType dtype) {
  return is_half(dtype) || dtype == DType::kFloat32 || dtype == DType::kFloat64;
}

constexpr bool is_complex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

// The type in which arithmetic on `dtype` is done.
constexpr DType wide(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

}  // namespace hvd
