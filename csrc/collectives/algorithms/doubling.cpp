#include "collectives/algorithms/doubling.h"

#include <algorithm>
#include <array>
#include <utility>

#include "collectives/algorithms/folding.h"
#include "common/errors.h"

namespace hvd {

void RunningSum::begin(std::byte* sum) const {
  if (!widens() && reduction.prescale == 1) return copy_bytes(tensor.in, tensor.bytes, sum);
  convert(reduction, {tensor.in, Form::kTensor}, {sum, Form::kWide}, count());
}

void RunningSum::merge(std::byte* sum, const std::byte* other, bool other_is_lower) const {
  // Both partners compute this, and the order of operands decides the sign of a zero.
  std::array sources{Source{sum, Form::kWide}, Source{other, Form::kWide}};
  if (other_is_lower) std::swap(sources[0], sources[1]);
  reduce(reduction, sources, {sum, Form::kWide}, count());
}

void RunningSum::end(const std::byte* sum) const {
  if (!widens() && reduction.postscale == 1 && reduction.divisor() == 1) {
    return copy_bytes(sum, tensor.bytes, tensor.out);
  }
  convert(reduction, {sum, Form::kWide}, {tensor.out, Form::kTensor}, count());
}

namespace {

// Calls visit(sum, where in `sums` it lies) for all of a range. A device's tensors pass through
// scratch, on their way in or, if `ending`, out.
template <class Visitor>
void for_each_sum(Memory& memory, const Pieces& data, Range range, const Reduction& reduction,
                  std::byte* sums, bool ending, Visitor visit) {
  const auto visit_at = [&](Piece piece, std::size_t at) {
    visit(RunningSum{reduction, piece}, sums + RunningSum{reduction, {{}, {}, at}}.bytes());
  };
  if (memory.is_host()) return data.for_each(range, visit_at);
  std::byte* staging = memory.scratch(0);
  for (std::size_t at = range.begin; at < range.end; at += memory.segment_bytes()) {
    const Range segment{at, std::min(range.end, at + memory.segment_bytes())};
    if (!ending) data.gather(memory, segment, staging);
    memory.finish();
    visit_at({staging, staging, segment.size()}, at - range.begin);
    if (ending) data.scatter(memory, segment, staging);
    memory.finish();
  }
}

void merge_in_butterfly(Group& group, const RunningSum& whole, Bytes& state) {
  const auto check_length = [&](std::size_t bytes) {
    if (bytes != whole.bytes()) throw Failure("received a partial sum of the wrong length");
  };
  const auto merge = [&](Bytes& own, Block own_block, ByteView other, Block other_block) {
    check_length(other.size());
    whole.merge(own.data(), other.data(), other_block.first < own_block.first);
  };
  Butterfly& butterfly = group.butterfly();
  group.waiter().until([&] { return butterfly.advance(state, merge); }, butterfly.awaited());
  check_length(state.size());
}

}  // namespace

void doubling_allreduce(Group& group, Memory& memory, std::span<const Piece> tensors,
                        const Reduction& reduction) {
  const Chunks fused = split_each(tensors, 1);
  const Pieces& data = fused[0];
  const bool folds = group.tuning().algorithm == Algorithm::kAuto &&
                     RunningSum{reduction, {{}, {}, data.size()}}.bytes() > group.small_bytes();
  // Within a host, a batch stays in cache. Between hosts, it outlasts the wait at each step.
  const std::size_t batch_bytes =
      group.tuning().segment_bytes * (folds && !group.topology().one_host() ? 32 : 1);
  Bytes state;
  for (std::size_t batch = 0; batch < segment_count(fused, batch_bytes); ++batch) {
    const Range range = data.segment(batch, batch_bytes);
    const RunningSum whole{reduction, {{}, {}, range.size()}};
    const std::size_t padded = round_up(whole.bytes(), kCacheLine);
    if (!folds) state.resize(whole.bytes());
    const ByteSpan room =
        folds ? group.workspace(padded + folding_spare_bytes(group, padded)) : ByteSpan(state);
    for_each_sum(memory, data, range, reduction, room.data(), false,
                 [](const RunningSum& sum, std::byte* at) { sum.begin(at); });
    if (folds) {
      fold_sums(group, reduction, room.first(whole.bytes()), room.subspan(padded));
    } else {
      merge_in_butterfly(group, whole, state);
    }
    for_each_sum(memory, data, range, reduction, folds ? room.data() : state.data(), true,
                 [](const RunningSum& sum, std::byte* at) { sum.end(at); });
  }
}

}  // namespace hvd
