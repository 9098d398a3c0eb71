// The arithmetic of an integer Average whose sum may not fit the tensor's dtype, as that of two
// uint8 values of 200 does not. An element is summed as an int64, or as two if it has 64 bits.
#pragma once

#include <cstddef>

#include "reduce/reduce.h"

namespace hvd {

// Lengths are those of the tensors, not of their sums.
struct IntegerSums {
  Reduction reduction;

  static bool are_needed(const Reduction& reduction) {
    return reduction.may_overflow && is_integer(reduction.dtype);
  }

  // Whether the sum fits the dtype if every rank's values lie within the range of this input's.
  bool fits_dtype(const std::byte* in, std::size_t bytes) const;

  std::size_t length(std::size_t bytes) const;
  void begin(const std::byte* in, std::size_t bytes, std::byte* sum) const;
  // Where the sum does fit the dtype, this gives the bits that `reduce` does.
  void end(const std::byte* sum, std::size_t bytes, std::byte* out) const;
};

}  // namespace hvd
