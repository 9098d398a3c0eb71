#include "collectives/algorithms/sums.h"

#include <array>

namespace hvd {

void Sums::begin(const std::byte* in, std::size_t bytes, std::byte* sum) const {
  if (!widen() && reduction.prescale == 1) return copy_bytes(in, bytes, sum);
  convert(reduction, {in, Form::kTensor}, {sum, Form::kWide}, bytes / size_of(reduction.dtype));
}

void Sums::merge(const std::byte* lower, const std::byte* upper, std::size_t bytes,
                 std::byte* sum) const {
  const std::array sources{Source{lower, Form::kWide}, Source{upper, Form::kWide}};
  reduce(reduction, sources, {sum, Form::kWide}, bytes / size_of(reduction.dtype));
}

void Sums::end(const std::byte* sum, std::size_t bytes, std::byte* out) const {
  if (!widen() && !reduction.scales_result()) return copy_bytes(sum, bytes, out);
  convert(reduction, {sum, Form::kWide}, {out, Form::kTensor}, bytes / size_of(reduction.dtype));
}

}  // namespace hvd
