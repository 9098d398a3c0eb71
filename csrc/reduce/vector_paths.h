// The instruction sets that the kernel is compiled for. Each path can say whether this CPU runs
// it, and convert as many leading elements of a Float16 run as its instructions take.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <tuple>

#include "reduce/kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace hvd {

struct Portable {
  static constexpr std::string_view kName = "portable";
  static bool supported() { return true; }

  static std::size_t widen_leading(const Float16* /*in*/, float* /*out*/, std::size_t /*n*/) {
    return 0;
  }
  static std::size_t narrow_leading(const float* /*in*/, Float16* /*out*/, std::size_t /*n*/) {
    return 0;
  }

  template <class T>
  static void run(const Reduction& how, std::span<const Source> sources, Sink sink, std::size_t n) {
    Kernel<T, Portable>(how).run(sources, sink, n);
  }

  static void copy(const std::byte* from, std::size_t n, std::byte* to) {
    std::copy_n(from, n, to);
  }
  static void stream(const std::byte* from, std::size_t n, std::byte* to) { copy(from, n, to); }
};

#if defined(__x86_64__)

#define HVD_AVX2 [[gnu::target("avx2,f16c,prfchw")]]
#define HVD_AVX512 [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,f16c,prfchw")]]

struct Avx2 {
  static constexpr std::string_view kName = "avx2";
  static bool supported() { return __builtin_cpu_supports("avx2") != 0; }  // F16C came earlier

  HVD_AVX2 static std::size_t widen_leading(const Float16* in, float* out, std::size_t n) {
    for (std::size_t i = 0; i + 8 <= n; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + i));
      _mm256_storeu_ps(out + i, _mm256_cvtph_ps(halves));
    }
    return n / 8 * 8;
  }

  HVD_AVX2 static std::size_t narrow_leading(const float* in, Float16* out, std::size_t n) {
    for (std::size_t i = 0; i + 8 <= n; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i), halves);
    }
    return n / 8 * 8;
  }

  template <class T>
  HVD_AVX2 static void run(const Reduction& how, std::span<const Source> sources, Sink sink,
                           std::size_t n) {
    Kernel<T, Avx2>(how).run(sources, sink, n);
  }

  // glibc copies a segment's worth with `rep movsb`, which AMD's Zen 3 runs at a fraction of this
  // speed when the two addresses are aligned differently, as a tensor and a slot usually are.
  HVD_AVX2 static void copy(const std::byte* from, std::size_t n, std::byte* to) {
    std::size_t at = 0;
    for (; at + 64 <= n; at += 64) {
      prefetch_ahead<Access::kRead>(from + at);
      prefetch_ahead<Access::kWrite>(to + at);
      const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at));
      const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at + 32));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + at), low);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + at + 32), high);
      asm volatile("");  // or the compiler makes a memcpy of the loop
    }
    std::copy_n(from + at, n - at, to + at);
  }

  HVD_AVX2 static void stream(const std::byte* from, std::size_t n, std::byte* to) {
    if (n < 4096) return copy(from, n, to);  // the fence would cost more than it saves
    std::size_t at = -reinterpret_cast<std::uintptr_t>(to) % 64;
    std::copy_n(from, at, to);
    for (; at + 64 <= n; at += 64) {
      prefetch_ahead<Access::kRead>(from + at);
      for (const std::size_t half : {at, at + 32}) {
        _mm256_stream_si256(reinterpret_cast<__m256i*>(to + half),
                            _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + half)));
      }
    }
    _mm_sfence();
    std::copy_n(from + at, n - at, to + at);
  }
};

struct Avx512 : Avx2 {
  static constexpr std::string_view kName = "avx512";
  static constexpr __mmask16 kAllLanes = 0xffff;  // GCC 12 warns of the unmasked conversions
  static bool supported() {
    return __builtin_cpu_supports("avx512bw") != 0 && __builtin_cpu_supports("avx512dq") != 0 &&
           __builtin_cpu_supports("avx512vl") != 0;
  }

  HVD_AVX512 static std::size_t widen_leading(const Float16* in, float* out, std::size_t n) {
    for (std::size_t i = 0; i + 16 <= n; i += 16) {
      const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in + i));
      _mm512_storeu_ps(out + i, _mm512_maskz_cvtph_ps(kAllLanes, halves));
    }
    return n / 16 * 16;
  }

  HVD_AVX512 static std::size_t narrow_leading(const float* in, Float16* out, std::size_t n) {
    for (std::size_t i = 0; i + 16 <= n; i += 16) {
      const __m256i halves =
          _mm512_maskz_cvtps_ph(kAllLanes, _mm512_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i), halves);
    }
    return n / 16 * 16;
  }

  // Only 16-bit floats have enough arithmetic to gain from wide vectors. The other types wait for
  // memory, and are a tenth slower where such vectors lower the clock.
  template <class T>
  static void run(const Reduction& how, std::span<const Source> sources, Sink sink, std::size_t n) {
    Avx2::run<T>(how, sources, sink, n);
  }

  template <Half T>
  HVD_AVX512 static void run(const Reduction& how, std::span<const Source> sources, Sink sink,
                             std::size_t n) {
    Kernel<T, Avx512>(how).run(sources, sink, n);
  }

  // `rep movsb` overwrites a line without first fetching it from the core that last read it, which
  // fills a slot up to three times as fast. It is slow to start, and on Zen 4 it crawls if the
  // destination lies just further into its page than the source (glibc's bug 30994).
  static void copy(const std::byte* from, std::size_t n, std::byte* to) {
    const std::uintptr_t lead =
        (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from)) % 4096;
    if (n < 1024 || (0 < lead && lead < 64)) return Avx2::copy(from, n, to);
    const std::size_t ragged = -reinterpret_cast<std::uintptr_t>(to) % 64;
    std::copy_n(from, 64, to);
    from += ragged;
    to += ragged;
    n -= ragged;
    asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(n) : : "memory");
  }
};

using VectorPaths = std::tuple<Avx512, Avx2, Portable>;

#else

using VectorPaths = std::tuple<Portable>;

#endif

}  // namespace hvd
