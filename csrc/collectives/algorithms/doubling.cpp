#include "collectives/algorithms/doubling.h"

#include "collectives/algorithms/sums.h"
#include "common/errors.h"

namespace hvd {

void doubling_allreduce(Group& group, Memory& memory, const Pieces& data,
                        const Reduction& reduction) {
  const Sums sums{reduction};
  Bytes state;
  for (std::size_t index = 0; index < ceil_div(data.size(), memory.segment_bytes()); ++index) {
    const Range range = data.segment(index, memory.segment_bytes());
    const auto check_length = [&](ByteView sum) {
      if (sum.size() != sums.length(range.size())) {
        throw Failure("received a partial sum of the wrong length");
      }
    };
    const auto merge = [&](Bytes& own, Block own_block, ByteView other, Block other_block) {
      check_length(other);
      const bool is_lower = own_block.first < other_block.first;
      sums.merge(is_lower ? own.data() : other.data(), is_lower ? other.data() : own.data(),
                 range.size(), own.data());
    };
    state.resize(sums.length(range.size()));
    for_each_on_host<Access::kRead>(memory, data, range, [&](Piece piece, std::size_t at) {
      sums.begin(piece.in, piece.bytes, &state[sums.length(at)]);
    });
    group.merge(state, merge);
    check_length(state);
    for_each_on_host<Access::kWrite>(memory, data, range, [&](Piece piece, std::size_t at) {
      sums.end(&state[sums.length(at)], piece.bytes, piece.out);
    });
  }
}

}  // namespace hvd
