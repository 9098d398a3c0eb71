#include "reduce/reduce.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <stdexcept>
#include <tuple>

#include "reduce/float_mode.h"
#include "reduce/vector_paths.h"

namespace hvd {
namespace {

// NumPy's rule: the sum of bools is their "or", and the product their "and".
Reduction as_bytes(Reduction of_bools) {
  if (is_bitwise(of_bools.op)) return of_bools;
  of_bools.op = of_bools.op == Op::kSum || of_bools.op == Op::kMax ? Op::kMax : Op::kMin;
  return of_bools;
}

template <class Path, class Real>
void run_complex(const Reduction& how, std::span<const Source> sources, Sink sink, std::size_t n) {
  // Vectorisers turn a complex product into fused instructions whatever they are told.
  if (how.op == Op::kProduct) return Portable::run<Complex<Real>>(how, sources, sink, n);
  Path::template run<Real>(how, sources, sink, 2 * n);
}

template <class Path>
void dispatch(const Reduction& how, std::span<const Source> from, Sink to, std::size_t n) {
  switch (how.dtype) {
    case DType::kBool: return Path::template run<std::uint8_t>(as_bytes(how), from, to, n);
    case DType::kInt8: return Path::template run<std::int8_t>(how, from, to, n);
    case DType::kInt16: return Path::template run<std::int16_t>(how, from, to, n);
    case DType::kInt32: return Path::template run<std::int32_t>(how, from, to, n);
    case DType::kInt64: return Path::template run<std::int64_t>(how, from, to, n);
    case DType::kUInt8: return Path::template run<std::uint8_t>(how, from, to, n);
    case DType::kUInt16: return Path::template run<std::uint16_t>(how, from, to, n);
    case DType::kUInt32: return Path::template run<std::uint32_t>(how, from, to, n);
    case DType::kUInt64: return Path::template run<std::uint64_t>(how, from, to, n);
    case DType::kFloat16: return Path::template run<Float16>(how, from, to, n);
    case DType::kBFloat16: return Path::template run<BFloat16>(how, from, to, n);
    case DType::kFloat32: return Path::template run<float>(how, from, to, n);
    case DType::kFloat64: return Path::template run<double>(how, from, to, n);
    case DType::kComplex64: return run_complex<Path, float>(how, from, to, n);
    case DType::kComplex128: return run_complex<Path, double>(how, from, to, n);
    case DType::kOpaque: break;
  }
  throw std::logic_error("reduce: an opaque dtype has no arithmetic");
}

struct PathEntry {
  std::string_view name;
  bool (*supported)();
  decltype(hvd::reduce)* reduce;
  decltype(hvd::copy_bytes)* copy;
  decltype(hvd::stream_bytes)* stream;
};

constexpr auto kPaths = std::apply(
    []<class... Path>(Path...) {
      return std::array{
          PathEntry{Path::kName, Path::supported, dispatch<Path>, Path::copy, Path::stream}...};
    },
    VectorPaths{});

std::atomic<const PathEntry*> chosen = &kPaths.back();

}  // namespace

void reduce(const Reduction& reduction, std::span<const Source> sources, Sink sink,
            std::size_t count) {
  const DefaultFloatMode mode;
  chosen.load(std::memory_order_relaxed)->reduce(reduction, sources, sink, count);
}

void copy_bytes(const std::byte* from, std::size_t bytes, std::byte* to) {
  chosen.load(std::memory_order_relaxed)->copy(from, bytes, to);
}

void stream_bytes(const std::byte* from, std::size_t bytes, std::byte* to) {
  chosen.load(std::memory_order_relaxed)->stream(from, bytes, to);
}

float partial_scale(const Reduction& reduction) {
  if (reduction.dtype != DType::kFloat16 || !reduction.may_overflow) return 1;
  return 1 / static_cast<float>(std::bit_ceil(static_cast<unsigned>(reduction.ranks)));
}

int least_unsafe_float16(const Reduction& reduction) {
  constexpr double kLimit = 32768;  // half the range, which leaves room for rounding
  // By bisection. Infinity and the NaNs come last, and fail the comparison.
  int least = 0;
  for (int step = 1 << 14; step > 0; step /= 2) {
    const double magnitude = widen(static_cast<Float16>(least + step - 1));
    if (magnitude * std::abs(reduction.prescale) * reduction.ranks <= kLimit) least += step;
  }
  return least;
}

bool sum_fits_float16(const Reduction& reduction, const std::byte* input, std::size_t count) {
  const auto* bits = reinterpret_cast<const std::int16_t*>(input);
  std::int16_t largest = 0;
  for (std::size_t i = 0; i < count; ++i) {
    largest = std::max(largest, static_cast<std::int16_t>(bits[i] & 0x7fff));
  }
  return largest < least_unsafe_float16(reduction);
}

std::vector<std::string> vector_paths() {
  std::vector<std::string> names;
  for (const PathEntry& path : kPaths) {
    if (path.supported()) names.emplace_back(path.name);
  }
  return names;
}

void use_vector_path(std::string_view name) {
  const auto* path = std::ranges::find_if(kPaths, [&](const PathEntry& entry) {
    return entry.supported() && (name == "auto" || name == entry.name);
  });
  if (path != kPaths.end()) chosen = path;
}

}  // namespace hvd
