// The reduction loop, written once. Every function is inlined into a caller for each vector path,
// and so compiled and vectorised for that path's instructions.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>

#include "reduce/element.h"
#include "reduce/prefetch.h"
#include "reduce/reduce.h"

#define HVD_INLINE [[gnu::always_inline]] inline

namespace hvd {

// Works through the elements a tile at a time: load, combine and store are separate simple loops,
// yet memory is crossed once. `Path` converts runs of Float16, for which CPUs have instructions.
template <class T, class Path>
class Kernel {
  using W = Wide<T>;

  // A smaller tile spends its time on the choices between loops; a larger one touches each stream
  // in bursts, which the prefetcher follows less well.
  static constexpr std::size_t kTile = 512 / sizeof(T);
  // A block is read whole before any of it is written. Otherwise, where a tensor and a slot start
  // at nearly the same place in their pages, each load waits for the store before it.
  static constexpr std::size_t kBlock = 256 / sizeof(T);

 public:
  HVD_INLINE explicit Kernel(const Reduction& reduction)
      : reduction_(reduction),
        divisor_(reduction.divisor()),
        scales_result_(reduction.scales_result()),
        partial_scale_(Half<T> ? partial_scale(reduction) : 1) {}

  HVD_INLINE void run(std::span<const Source> sources, Sink sink, std::size_t count) {
    std::size_t at = 0;
    if constexpr (std::floating_point<T> || Half<T>) {
      if (is_plain_sum_of_two(sources, sink)) at = add_two(sources[0], sources[1], sink, count);
    }
    for (; at + kTile <= count; at += kTile) tile(sources, sink, at, kTile);  // a constant length
    if (at < count) tile(sources, sink, at, count - at);
  }

 private:
  HVD_INLINE bool is_plain_sum_of_two(std::span<const Source> sources, Sink sink) const {
    const bool sums = reduction_.op == Op::kSum || reduction_.op == Op::kAverage;
    if (!sums || sources.size() != 2 || reduction_.prescale != 1) return false;
    return !Half<T> || (partial_scale_ == 1 && sink.form != Form::kWide &&
                        sources[0].form != Form::kWide && sources[1].form != Form::kWide);
  }

  // The same arithmetic as the tiles', kept in registers, for every hop of a ring and for two
  // ranks. Returns how many elements it has done.
  HVD_INLINE std::size_t add_two(Source first, Source second, Sink sink, std::size_t count) {
    const bool scales = sink.form == Form::kTensor && scales_result_;
    const W factor = scales ? scale(W{1}, reduction_.postscale, divisor_) : 1;
    const T* a = reinterpret_cast<const T*>(first.data);
    const T* b = reinterpret_cast<const T*>(second.data);
    T* out = reinterpret_cast<T*>(sink.data);
    T* copy = reinterpret_cast<T*>(sink.copy);
    std::size_t at = 0;
    for (; at + kBlock <= count; at += kBlock) {
      alignas(64) T sum[kBlock];
      prefetch_ahead<Access::kWrite>(out + at, sizeof(sum));
      if (copy != nullptr) prefetch_ahead<Access::kWrite>(copy + at, sizeof(sum));
      prefetch_ahead<Access::kRead>(a + at, sizeof(sum));
      prefetch_ahead<Access::kRead>(b + at, sizeof(sum));
      add_block(a + at, b + at, scales, factor, sum);
      put(sum, out + at, kBlock);
      if (copy != nullptr) put(sum, copy + at, kBlock);
    }
    return at;
  }

  HVD_INLINE static void add_block(const T* a, const T* b, [[maybe_unused]] bool scales, W factor,
                                   T* result) {
    if constexpr (Half<T>) {
      alignas(64) float sum[kBlock];
      alignas(64) float other[kBlock];
      widen_all(a, sum, kBlock);
      widen_all(b, other, kBlock);
      each<add<float>>(sum, other, sum, kBlock);
      if (scales) {
        round_all<kBlock>(sum, sum, kBlock);
#pragma omp simd
        for (std::size_t i = 0; i < kBlock; ++i) sum[i] *= factor;
      }
      narrow_all(sum, result, kBlock);
    } else {
#pragma omp simd
      for (std::size_t i = 0; i < kBlock; ++i) result[i] = (a[i] + b[i]) * factor;
    }
  }

  HVD_INLINE void tile(std::span<const Source> sources, Sink sink, std::size_t at, std::size_t n) {
    alignas(64) W total[kTile];
    alignas(64) W next[kTile];
    prefetch<Access::kWrite>(sink.data, sink.form, at, n);
    if (sink.copy != nullptr) prefetch<Access::kWrite>(sink.copy, sink.form, at, n);
    for (const Source& source : sources) prefetch<Access::kRead>(source.data, source.form, at, n);
    const W* values = load(sources[0], at, n, total);
    for (const Source& source : sources.subspan(1)) {
      combine(values, load(source, at, n, next), total, n);
      values = total;
    }
    store(values, sink, at, n, total);
  }

  template <Access kAccess>
  HVD_INLINE static void prefetch(const std::byte* data, Form form, std::size_t at, std::size_t n) {
    if (form != Form::kWide) prefetch_ahead<kAccess>(data + (at * sizeof(T)), n * sizeof(T));
  }

  // The source's values, ready to combine: where they lie if possible, otherwise in `spare`.
  HVD_INLINE const W* load(Source source, std::size_t at, std::size_t n, W* spare) {
    const bool prescaled = source.form == Form::kTensor && reduction_.prescale != 1;
    const W* values = reinterpret_cast<const W*>(source.data) + at;
    if constexpr (Half<T>) {
      if (source.form == Form::kWide) return values;
      widen_all(reinterpret_cast<const T*>(source.data) + at, spare, n);
      values = spare;
      if (source.form == Form::kPartial && partial_scale_ != 1) {
        scale_all(spare, 1 / partial_scale_, 1, spare, n);
      }
    }
    if (!prescaled) return values;
    scale_all(values, reduction_.prescale, 1, spare, n);
    if constexpr (Half<T>) round_all(spare, spare, n);
    return spare;
  }

  HVD_INLINE void combine(const W* a, const W* b, W* out, std::size_t n) {
    if constexpr (std::integral<W>) {
      if (reduction_.op == Op::kAnd) return each<bit_and<W>>(a, b, out, n);
      if (reduction_.op == Op::kOr) return each<bit_or<W>>(a, b, out, n);
      if (reduction_.op == Op::kXor) return each<bit_xor<W>>(a, b, out, n);
    }
    if constexpr (std::is_arithmetic_v<W>) {
      switch (reduction_.op) {
        case Op::kMin: return each<lesser<W>>(a, b, out, n);
        case Op::kMax: return each<greater<W>>(a, b, out, n);
        case Op::kProduct: break;
        default: return each<add<W>>(a, b, out, n);
      }
    }
    each<multiply<W>>(a, b, out, n);
  }

  HVD_INLINE void store(const W* values, Sink sink, std::size_t at, std::size_t n, W* spare) {
    if (sink.form == Form::kTensor && scales_result_) {
      if constexpr (Half<T>) {
        round_all(values, spare, n);
        values = spare;
      }
      scale_all(values, reduction_.postscale, divisor_, spare, n);
      values = spare;
    }
    if constexpr (Half<T>) {
      if (sink.form == Form::kPartial && partial_scale_ != 1) {
        scale_all(values, partial_scale_, 1, spare, n);
        values = spare;
      }
      if (sink.form != Form::kWide) {
        for (std::byte* out : {sink.data, sink.copy}) {
          if (out != nullptr) narrow_all(values, reinterpret_cast<T*>(out) + at, n);
        }
        return;
      }
    }
    put(values, reinterpret_cast<W*>(sink.data) + at, n);
    if (sink.copy != nullptr) put(values, reinterpret_cast<W*>(sink.copy) + at, n);
  }

  // One destination a loop: with two that may be the same, GCC stores an element at a time.
  template <class Value>
  HVD_INLINE static void put(const Value* values, Value* out, std::size_t n) {
#pragma omp simd
    for (std::size_t i = 0; i < n; ++i) out[i] = values[i];
  }

  // Rounds to T where Horovod does, except that a sum too large for T may yet average to one.
  template <std::size_t kMost = kTile>
  HVD_INLINE static void round_all(const float* in, float* out, std::size_t n) {
    alignas(64) T narrowed[kMost];
    alignas(64) float rounded[kMost];
    narrow_all(in, narrowed, n);
    widen_all(narrowed, rounded, n);
#pragma omp simd
    for (std::size_t i = 0; i < n; ++i) {
      const float exact = in[i];
      out[i] = std::abs(rounded[i]) == INFINITY ? exact : rounded[i];
    }
  }

  template <auto kCombine>
  HVD_INLINE static void each(const W* a, const W* b, W* out, std::size_t n) {
#pragma omp simd
    for (std::size_t i = 0; i < n; ++i) out[i] = kCombine(a[i], b[i]);
  }

  HVD_INLINE static void scale_all(const W* in, double factor, int divisor, W* out, std::size_t n) {
    for (std::size_t i = 0; i < n; ++i) out[i] = scale(in[i], factor, divisor);
  }

  HVD_INLINE static void widen_all(const T* in, float* out, std::size_t n) {
    std::size_t done = 0;
    if constexpr (std::same_as<T, Float16>) done = Path::widen_leading(in, out, n);
#pragma omp simd
    for (std::size_t i = done; i < n; ++i) out[i] = widen(in[i]);
  }

  HVD_INLINE static void narrow_all(const float* in, T* out, std::size_t n) {
    std::size_t done = 0;
    if constexpr (std::same_as<T, Float16>) done = Path::narrow_leading(in, out, n);
#pragma omp simd
    for (std::size_t i = done; i < n; ++i) out[i] = narrow<T>(in[i]);
  }

  const Reduction reduction_;
  const int divisor_;
  const bool scales_result_;
  const float partial_scale_;
};

}  // namespace hvd
