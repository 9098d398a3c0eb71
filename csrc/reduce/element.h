// Arithmetic on single elements.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace hvd {

// C++20 has no 16-bit floats, and the compilers' own are missing from some that must build this.
// Enumerations, because loops over those vectorise and loops over structures do not.
enum class Float16 : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

template <class Real>
struct Complex {
  Real re, im;
};

template <class T>
concept Half = std::same_as<T, Float16> || std::same_as<T, BFloat16>;

template <class T>
using Wide = std::conditional_t<Half<T>, float, T>;

// Conversions round to nearest even and keep a NaN's leading bits, as the CPUs' instructions do.

constexpr float widen(BFloat16 x) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(x) << 16);
}

constexpr float widen(Float16 x) {
  const std::uint32_t sign = (static_cast<std::uint32_t>(x) & 0x8000U) << 16;
  const std::uint32_t magnitude = static_cast<std::uint32_t>(x) & 0x7fffU;
  std::uint32_t bits = (magnitude << 13) + ((127 - 15) << 23);
  if (magnitude < 0x0400) {
    bits = std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  }
  if (magnitude >= 0x7c00) bits = (magnitude << 13) | 0x7f800000U;
  if (magnitude > 0x7c00) bits |= 0x00400000U;
  return std::bit_cast<float>(sign | bits);
}

template <std::same_as<BFloat16> T>
constexpr T narrow(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  const std::uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1);
  return static_cast<T>((x != x ? bits | 0x00400000U : rounded) >> 16);
}

template <std::same_as<Float16> T>
constexpr T narrow(float x) {
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(x) >> 16) & 0x8000U;
  const std::uint32_t magnitude = std::bit_cast<std::uint32_t>(x) & 0x7fffffffU;
  std::uint32_t bits = (magnitude - ((127 - 15) << 23) + 0xfffU + ((magnitude >> 13) & 1)) >> 13;
  if (magnitude < 0x38800000U) {
    // Beside 0.5, a float's last place is 2^-24, so the addition rounds to a subnormal's.
    bits = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  }
  if (magnitude >= 0x47800000U) bits = 0x7c00;
  if (magnitude > 0x7f800000U) bits = 0x7e00U | ((magnitude >> 13) & 0x3ffU);
  return static_cast<T>(sign | bits);
}

// Integers wrap, which only unsigned types of at least an int's width are defined to do.
template <std::integral T>
using Wrapping = std::common_type_t<unsigned, std::make_unsigned_t<T>>;

template <class T>
constexpr T add(T a, T b) {
  if constexpr (std::integral<T>) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
  } else {
    return a + b;
  }
}

template <class T>
constexpr T multiply(T a, T b) {
  if constexpr (std::integral<T>) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
  } else if constexpr (std::floating_point<T>) {
    return a * b;
  } else {
    return {(a.re * b.re) - (a.im * b.im), (a.re * b.im) + (a.im * b.re)};
  }
}

// A NaN on either side wins, as in NumPy.
template <class T>
constexpr T lesser(T a, T b) {
  return a <= b || a != a ? a : b;
}

template <class T>
constexpr T greater(T a, T b) {
  return a >= b || a != a ? a : b;
}

template <std::integral T>
constexpr T bit_and(T a, T b) {
  return static_cast<T>(a & b);
}

template <std::integral T>
constexpr T bit_or(T a, T b) {
  return static_cast<T>(a | b);
}

template <std::integral T>
constexpr T bit_xor(T a, T b) {
  return static_cast<T>(a ^ b);
}

template <std::integral T>
constexpr T saturate(double x) {
  using Limits = std::numeric_limits<T>;
  if (x >= static_cast<double>(Limits::max())) return Limits::max();
  return x <= static_cast<double>(Limits::min()) ? Limits::min() : static_cast<T>(x);
}

// x * factor / divisor. Integers are truncated toward zero and saturate, and are divided rather
// than multiplied by a reciprocal: 49 * (1.0 / 49) is below 1.
template <class T>
constexpr T scale(T x, double factor, int divisor) {
  if constexpr (std::integral<T>) {
    using Longest = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
    if (factor == 1) return static_cast<T>(Longest{x} / static_cast<Longest>(divisor));
    return saturate<T>(static_cast<double>(x) * factor / divisor);
  } else if constexpr (std::floating_point<T>) {
    return x * static_cast<T>(factor / divisor);
  } else {
    return {scale(x.re, factor, divisor), scale(x.im, factor, divisor)};
  }
}

}  // namespace hvd
