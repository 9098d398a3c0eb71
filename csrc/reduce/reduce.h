// The arithmetic of a reduction: result = postscale * op(prescale * input...).
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reduce/dtype.h"

namespace hvd {

// The first six have the values of Horovod's constants.
enum class Op : std::uint8_t { kAverage, kSum, kAdasum, kMin, kMax, kProduct, kAnd, kOr, kXor };

inline constexpr auto kOpNames = std::to_array<std::string_view>(
    {"Average", "Sum", "Adasum", "Min", "Max", "Product", "BitwiseAnd", "BitwiseOr", "BitwiseXor"});

constexpr bool is_bitwise(Op op) { return op >= Op::kAnd; }

constexpr std::string_view name_of(Op op) { return kOpNames[static_cast<std::size_t>(op)]; }

struct Reduction {
  DType dtype = DType::kFloat32;
  Op op = Op::kSum;
  int ranks = 1;  // the inputs of the whole reduction, by which Average divides
  double prescale = 1;
  double postscale = 1;
  bool may_overflow = false;  // see Layout::may_overflow

  constexpr int divisor() const { return op == Op::kAverage ? ranks : 1; }
  constexpr bool scales_result() const { return postscale != 1 || divisor() != 1; }
  auto operator<=>(const Reduction&) const = default;
};

// What a buffer holds. A reduction usually takes several calls of `reduce`, on several ranks.
enum class Form : std::uint8_t {
  kTensor,   // an input, prescaled as it is read, or the result, postscaled as it is written
  kPartial,  // some inputs combined, in the tensor's dtype
  kWide,     // some inputs combined, in wide(dtype), and so without rounding to 16 bits
};

struct Source {
  const std::byte* data;
  Form form;
};

struct Sink {
  std::byte* data;
  Form form;
  std::byte* copy = nullptr;  // a second destination, written in the same pass
};

// Combines `count` elements of the sources, from first to last, in one pass. A destination may be
// one of the sources. The bits, but for those within a NaN, do not depend on the vector path or on
// the caller's float mode.
void reduce(const Reduction& reduction, std::span<const Source> sources, Sink sink,
            std::size_t count);

// `reduce` of one source: changes its form.
inline void convert(const Reduction& reduction, Source source, Sink sink, std::size_t count) {
  reduce(reduction, {&source, 1}, sink, count);
}

// memcpy, for pieces that stay in cache on their way between ranks.
void copy_bytes(const std::byte* from, std::size_t bytes, std::byte* to);
// For a destination that would not stay there: it is written past the caches, without being read.
void stream_bytes(const std::byte* from, std::size_t bytes, std::byte* to);

// The power of two by which kPartial values are scaled, so that a float16 sum cannot overflow on
// its way to an average that would not. It costs small values their low bits, so it is 1 unless
// `may_overflow`.
float partial_scale(const Reduction& reduction);

// The bits of the least magnitude with which a float16 sum might not stay finite. Magnitudes are
// ordered as their bits are.
int least_unsafe_float16(const Reduction& reduction);

// Whether the sum stays finite if no rank has a larger input than these `count` float16 values.
bool sum_fits_float16(const Reduction& reduction, const std::byte* input, std::size_t count);

// Whether an input is already its own kPartial form.
inline bool input_is_partial(const Reduction& reduction) {
  return reduction.prescale == 1 && partial_scale(reduction) == 1;
}

// The vector paths that this CPU runs, best first.
std::vector<std::string> vector_paths();

// Selects one of them for the whole process, or the best for "auto".
void use_vector_path(std::string_view name);

}  // namespace hvd
