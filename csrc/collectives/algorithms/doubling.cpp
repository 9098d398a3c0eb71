#include "collectives/algorithms/doubling.h"

#include <array>
#include <utility>

#include "common/errors.h"

namespace hvd {

void RunningSum::begin(std::byte* sum) const {
  convert(reduction, {tensor.in, Form::kTensor}, {sum, Form::kWide}, count());
}

void RunningSum::merge(std::byte* sum, const std::byte* other, bool other_is_lower) const {
  // Both partners compute this, and the order of operands decides the sign of a zero.
  std::array sources{Source{sum, Form::kWide}, Source{other, Form::kWide}};
  if (other_is_lower) std::swap(sources[0], sources[1]);
  reduce(reduction, sources, {sum, Form::kWide}, count());
}

void RunningSum::end(const std::byte* sum) const {
  convert(reduction, {sum, Form::kWide}, {tensor.out, Form::kTensor}, count());
}

void doubling_allreduce(Group& group, Memory& memory, std::span<const Piece> tensors,
                        const Reduction& reduction) {
  const Chunks fused = split_each(tensors, 1);
  const Pieces& data = fused[0];
  const std::size_t segment_bytes = memory.segment_bytes();
  const std::size_t growth = size_of(wide(reduction.dtype)) / size_of(reduction.dtype);
  std::byte* staging = memory.is_host() ? nullptr : memory.scratch(0);
  Bytes state;
  for (std::size_t segment = 0; segment < segment_count(fused, segment_bytes); ++segment) {
    const Range range = data.segment(segment, segment_bytes);
    const RunningSum whole{reduction, {nullptr, nullptr, range.size()}};
    const auto check_length = [&](std::size_t bytes) {
      if (bytes != whole.bytes()) throw Failure("received a partial sum of the wrong length");
    };
    const auto merge = [&](Bytes& own, Block own_block, ByteView other, Block other_block) {
      check_length(other.size());
      whole.merge(own.data(), other.data(), other_block.first < own_block.first);
    };
    state.resize(whole.bytes());
    const auto for_each_sum = [&](auto visit) {
      if (staging != nullptr)
        return visit({reduction, {staging, staging, range.size()}}, state.data());
      data.for_each(range, [&](Piece piece, std::size_t at) {
        visit({reduction, piece}, &state[at * growth]);
      });
    };
    if (staging != nullptr) data.gather(memory, range, staging);
    memory.finish();
    for_each_sum([](const RunningSum& sum, std::byte* at) { sum.begin(at); });
    Butterfly& butterfly = group.butterfly();
    group.waiter().until([&] { return butterfly.advance(state, merge); }, butterfly.awaited());
    check_length(state.size());
    for_each_sum([](const RunningSum& sum, std::byte* at) { sum.end(at); });
    if (staging != nullptr) data.scatter(memory, range, staging);
    memory.finish();
  }
}

}  // namespace hvd
