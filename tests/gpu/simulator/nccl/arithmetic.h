// Reductions as NCCL's ring does them: from a rank that varies, and rounded at every hop.
#pragma once

#include <algorithm>
#include <cstdint>

#include "call.h"
#include "reduce/element.h"

namespace simulator::nccl {

inline std::uint64_t mix(std::uint64_t seed, std::uint64_t value) {
  const std::uint64_t product = (seed + value + 1) * 0x9e3779b97f4a7c15;
  return product ^ (product >> 29);
}

template <class T>
T hop(Op op, T a, T b) {
  if constexpr (hvd::Half<T>) {
    return hvd::narrow<T>(hop(op, hvd::widen(a), hvd::widen(b)));
  } else {
    if (op == kSum) return hvd::add(a, b);
    if (op == kProd) return hvd::multiply(a, b);
    return a != a || (op == kMax ? b > a : b < a) ? b : a;  // a NaN loses, as in fmaxf
  }
}

// `parts` has `count` elements of each rank in turn.
template <class T>
void reduce_as(Op op, const void* parts, int size, std::size_t count, std::uint64_t seed,
               void* out) {
  constexpr std::size_t kChunk = 16;  // the elements that share an order
  const T* inputs = static_cast<const T*>(parts);
  T* results = static_cast<T*>(out);
  for (std::size_t begin = 0; begin < count; begin += kChunk) {
    const std::size_t end = std::min(begin + kChunk, count);
    const int first = mix(seed, begin) % size;
    std::copy(inputs + (first * count) + begin, inputs + (first * count) + end, results + begin);
    for (int step = 1; step < size; ++step) {
      const T* next = inputs + ((first + step) % size * count);
      for (std::size_t i = begin; i < end; ++i) results[i] = hop(op, results[i], next[i]);
    }
  }
}

inline constexpr std::array kReducers{reduce_as<std::int8_t>,  reduce_as<std::uint8_t>,
                                      reduce_as<std::int32_t>, reduce_as<std::uint32_t>,
                                      reduce_as<std::int64_t>, reduce_as<std::uint64_t>,
                                      reduce_as<hvd::Float16>, reduce_as<float>,
                                      reduce_as<double>,       reduce_as<hvd::BFloat16>};

}  // namespace simulator::nccl
