// What one thread of a kernel does. Threads share nothing and never wait, for each other or for a
// peer: ranks may be taking turns on one GPU.
//
// Cost: each source is read once, and each destination written once.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "cuda/pack.h"
#include "reduce/element.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace hvd::cuda {

template <Half T>
struct Conversion {
  HVD_DEVICE static float to_float(T x) { return widen(x); }
  HVD_DEVICE static T from_float(float x) { return narrow<T>(x); }
};

#ifdef __CUDACC__
// In software, these would take longer than the memory traffic.
template <>
struct Conversion<Float16> {
  HVD_DEVICE static float to_float(Float16 x) {
    return __half2float(__ushort_as_half(static_cast<std::uint16_t>(x)));
  }
  HVD_DEVICE static Float16 from_float(float x) {
    return static_cast<Float16>(__half_as_ushort(__float2half_rn(x)));
  }
};

template <>
struct Conversion<BFloat16> {
  HVD_DEVICE static float to_float(BFloat16 x) { return widen(x); }
  HVD_DEVICE static BFloat16 from_float(float x) {
    return static_cast<BFloat16>(__bfloat16_as_ushort(__float2bfloat16_rn(x)));
  }
};
#endif

struct Copy {
  HVD_DEVICE static void run(const Batch& batch, std::uint32_t tile, int thread) {
    const Share share(batch, tile, thread);
    Pack packs[kPacksPerThread] = {};
    HVD_UNROLL
    for (int i = 0; i < kPacksPerThread; ++i) {  // all the loads are in flight together
      const Window window = share.window(i);
      if (!window.empty()) packs[i] = load<std::uint8_t>(share.sources[0], window);
    }
    HVD_UNROLL
    for (int i = 0; i < kPacksPerThread; ++i) {
      const Window window = share.window(i);
      if (!window.empty()) store<std::uint8_t>(packs[i], share.entry->sink, window);
    }
  }
};

struct Search {
  HVD_DEVICE static void run(const Batch& batch, std::uint32_t tile, int thread) {
    const Share share(batch, tile, thread);
    const auto sought = static_cast<std::uint32_t>(batch.params.sought);
    bool found = false;
    HVD_UNROLL
    for (int i = 0; i < kPacksPerThread; ++i) {
      const Window window = share.window(i);
      const Pack pack = window.empty() ? Pack{} : load<std::uint16_t>(share.sources[0], window);
      HVD_UNROLL
      for (const std::uint32_t word : pack.words) {
        found |= (word & 0x7fffU) >= sought || (word >> 16 & 0x7fffU) >= sought;
      }
    }
    if (found) *share.entry->sink = std::byte{1};
  }
};

// The same steps as reduce/kernel.h takes, and so the same bits, except those within a NaN.
template <class T>
class Reduce {
  using W = Wide<T>;
  using Unit = std::conditional_t<sizeof(T) == 1, std::uint8_t,
                                  std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>>;
  static constexpr int kItems = kPackBytes / sizeof(T);

  template <class Item>
  struct Items {
    Item at[kItems];
  };

 public:
  HVD_DEVICE static void run(const Batch& batch, std::uint32_t tile, int thread) {
    const KernelParams& params = batch.params;
    const Share share(batch, tile, thread);
    HVD_NO_UNROLL
    for (int pack = 0; pack < kPacksPerThread; ++pack) {
      const Window window = share.window(pack);
      if (window.empty()) return;
      Items<W> total{};
      Pack next{};
      HVD_NO_UNROLL
      for (int i = 0; i < params.sources; ++i) {
        Pack current = next;
        if (i % 2 == 0) {  // two loads are in flight together; one would leave memory idle
          current = load<Unit>(share.sources[i], window);
          if (i + 1 < params.sources) next = load<Unit>(share.sources[i + 1], window);
        }
        const Items<W> values = unpack(params, current, i == 0 ? params.first : params.others);
        total = i == 0 ? values : combine(params.reduction, total, values);
      }
      const Pack result = finish(params, total);
      store<Unit>(result, share.entry->sink, window);
      if (share.entry->copy != nullptr) store<Unit>(result, share.entry->copy, window);
    }
  }

 private:
  HVD_DEVICE static Items<W> unpack(const KernelParams& params, Pack pack, Form form) {
    const auto items = std::bit_cast<Items<T>>(pack);
    Items<W> values = each<W>([&](int i) { return widened(items.at[i]); });
    if (form == Form::kTensor && params.reduction.prescale != 1) {
      return rounded(scaled(values, params.reduction.prescale, 1));
    }
    if constexpr (Half<T>) {
      if (form == Form::kPartial) return scaled(values, params.partial_unscale, 1);
    }
    return values;
  }

  HVD_DEVICE static Items<W> combine(const Reduction& how, Items<W> a, Items<W> b) {
    if constexpr (std::integral<W>) {
      if (how.op == Op::kAnd) return each<W>([&](int i) { return bit_and(a.at[i], b.at[i]); });
      if (how.op == Op::kOr) return each<W>([&](int i) { return bit_or(a.at[i], b.at[i]); });
      if (how.op == Op::kXor) return each<W>([&](int i) { return bit_xor(a.at[i], b.at[i]); });
    }
    if constexpr (std::is_arithmetic_v<W>) {
      // NumPy's rule: the sum of bools is their "or", and the product their "and".
      const bool bools = sizeof(T) == 1 && how.dtype == DType::kBool;
      if (how.op == Op::kMin) return each<W>([&](int i) { return lesser(a.at[i], b.at[i]); });
      if (how.op == Op::kMax || (bools && how.op == Op::kSum)) {
        return each<W>([&](int i) { return greater(a.at[i], b.at[i]); });
      }
      if (how.op != Op::kProduct) return each<W>([&](int i) { return add(a.at[i], b.at[i]); });
    }
    return each<W>([&](int i) { return multiply(a.at[i], b.at[i]); });
  }

  HVD_DEVICE static Pack finish(const KernelParams& params, Items<W> values) {
    const double postscale = params.reduction.postscale;
    if (params.result == Form::kTensor && (postscale != 1 || params.divisor != 1)) {
      values = std::integral<T> ? scaled(values, postscale, params.divisor)
                                : scaled(rounded(values), params.result_scale, 1);
    }
    if constexpr (Half<T>) {
      if (params.result == Form::kPartial) values = scaled(values, params.partial_scale, 1);
    }
    return std::bit_cast<Pack>(each<T>([&](int i) { return narrowed(values.at[i]); }));
  }

  HVD_DEVICE static Items<W> scaled(Items<W> values, double factor, int divisor) {
    return each<W>([&](int i) { return scale(values.at[i], factor, divisor); });
  }

  // Rounds to T where Horovod does, except that a sum too large for T may yet average to one.
  HVD_DEVICE static Items<W> rounded(Items<W> values) {
    if constexpr (Half<T>) {
      values = each<W>([&](int i) {
        const float near = widened(narrowed(values.at[i]));
        const bool infinite = std::bit_cast<std::uint32_t>(near) << 1 == 0xff000000U;
        return infinite ? values.at[i] : near;
      });
    }
    return values;
  }

  HVD_DEVICE static W widened(T x) {
    if constexpr (Half<T>) {
      return Conversion<T>::to_float(x);
    } else {
      return x;
    }
  }

  HVD_DEVICE static T narrowed(W x) {
    if constexpr (Half<T>) {
      return Conversion<T>::from_float(x);
    } else {
      return x;
    }
  }

  template <class Item, class Make>
  HVD_DEVICE static Items<Item> each(Make make) {
    Items<Item> items;
    HVD_UNROLL
    for (int i = 0; i < kItems; ++i) items.at[i] = make(i);
    return items;
  }
};

// Calls `visitor` with an object of the class that these parameters select.
template <class Visitor>
void visit_kernel(const KernelParams& params, Visitor visitor) {
  if (params.sought >= 0) return visitor(Search{});
  // All but the product treat a complex number as two real ones.
  const bool product = params.reduction.op == Op::kProduct;
  switch (params.reduction.dtype) {
    case DType::kInt8: return visitor(Reduce<std::int8_t>{});
    case DType::kInt16: return visitor(Reduce<std::int16_t>{});
    case DType::kInt32: return visitor(Reduce<std::int32_t>{});
    case DType::kInt64: return visitor(Reduce<std::int64_t>{});
    case DType::kBool:
    case DType::kUInt8: return visitor(Reduce<std::uint8_t>{});
    case DType::kUInt16: return visitor(Reduce<std::uint16_t>{});
    case DType::kUInt32: return visitor(Reduce<std::uint32_t>{});
    case DType::kUInt64: return visitor(Reduce<std::uint64_t>{});
    case DType::kFloat16: return visitor(Reduce<Float16>{});
    case DType::kBFloat16: return visitor(Reduce<BFloat16>{});
    case DType::kFloat32: return visitor(Reduce<float>{});
    case DType::kFloat64: return visitor(Reduce<double>{});
    case DType::kComplex64:
      return product ? visitor(Reduce<Complex<float>>{}) : visitor(Reduce<float>{});
    case DType::kComplex128:
      return product ? visitor(Reduce<Complex<double>>{}) : visitor(Reduce<double>{});
    case DType::kOpaque: return visitor(Copy{});
  }
}

}  // namespace hvd::cuda
