#include "reduce/integer_sums.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <type_traits>

#include "reduce/element.h"
#include "reduce/float_mode.h"

namespace hvd {
namespace {

using Total = __int128;

// A 64-bit element is cut into its upper and lower halves, each of which leaves room for the sum.
template <class T>
constexpr std::size_t kParts = sizeof(T) == 8 ? 2 : 1;

template <class Visitor>
auto visit_integer(DType dtype, Visitor visitor) {
  const DefaultFloatMode mode;
  switch (dtype) {
    case DType::kInt8: return visitor(std::int8_t{});
    case DType::kInt16: return visitor(std::int16_t{});
    case DType::kInt32: return visitor(std::int32_t{});
    case DType::kInt64: return visitor(std::int64_t{});
    case DType::kUInt8: return visitor(std::uint8_t{});
    case DType::kUInt16: return visitor(std::uint16_t{});
    case DType::kUInt32: return visitor(std::uint32_t{});
    case DType::kUInt64: return visitor(std::uint64_t{});
    default: throw std::logic_error("an integer sum of a dtype that is no integer");
  }
}

template <class T>
T prescaled(T x, const Reduction& reduction) {
  return reduction.prescale == 1 ? x : scale(x, reduction.prescale, 1);
}

}  // namespace

bool IntegerSums::fits_dtype(const std::byte* in, std::size_t bytes) const {
  return visit_integer(reduction.dtype, [&]<class T>(T) {
    T least = 0, most = 0;
    for (const T x : std::span(reinterpret_cast<const T*>(in), bytes / sizeof(T))) {
      least = std::min(least, x);
      most = std::max(most, x);
    }
    const auto fits = [&](T x) {
      const Total sum = Total{prescaled(x, reduction)} * reduction.ranks;
      return std::numeric_limits<T>::min() <= sum && sum <= std::numeric_limits<T>::max();
    };
    return fits(least) && fits(most);
  });
}

std::size_t IntegerSums::length(std::size_t bytes) const {
  return visit_integer(reduction.dtype, [&]<class T>(T) {
    return bytes / sizeof(T) * kParts<T> * sizeof(std::int64_t);
  });
}

void IntegerSums::begin(const std::byte* in, std::size_t bytes, std::byte* sum) const {
  visit_integer(reduction.dtype, [&]<class T>(T) {
    auto* part = reinterpret_cast<std::int64_t*>(sum);
    for (const T x : std::span(reinterpret_cast<const T*>(in), bytes / sizeof(T))) {
      const Total term{prescaled(x, reduction)};
      if constexpr (kParts<T> == 2) *part++ = static_cast<std::int64_t>(term >> 32);
      *part++ = static_cast<std::int64_t>(kParts<T> == 2 ? term & 0xffff'ffff : term);
    }
  });
}

void IntegerSums::end(const std::byte* sum, std::size_t bytes, std::byte* out) const {
  visit_integer(reduction.dtype, [&]<class T>(T) {
    const auto* part = reinterpret_cast<const std::int64_t*>(sum);
    for (T& result : std::span(reinterpret_cast<T*>(out), bytes / sizeof(T))) {
      std::conditional_t<kParts<T> == 2, Total, std::int64_t> total = *part++;  // quicker to divide
      if constexpr (kParts<T> == 2) total = (total << 32) + *part++;
      result =
          reduction.postscale == 1
              ? static_cast<T>(total / reduction.ranks)
              : saturate<T>(static_cast<double>(total) * reduction.postscale / reduction.ranks);
    }
  });
}

}  // namespace hvd
