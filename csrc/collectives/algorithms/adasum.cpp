#include "collectives/algorithms/adasum.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "reduce/adasum.h"

namespace hvd {
namespace {

// The sum over this rank's block of `width` ranks.
DotProducts sum_over_block(Group& group, const RingOrder& order, DotProducts sums, int width) {
  for (int distance = 1; distance < width; distance *= 2) {
    const int partner = order.ranks[order.position ^ distance];
    auto* own = reinterpret_cast<DotProducts*>(group.host().scratch(0));
    auto* other = reinterpret_cast<DotProducts*>(group.host().scratch(1));
    *own = sums;
    group.exchange(partner, std::as_bytes(std::span(own, 1)), partner,
                   std::as_writable_bytes(std::span(other, 1)));
    sums = {sums.aa + other->aa, sums.bb + other->bb, sums.ab + other->ab};
  }
  return sums;
}

struct Halving {
  int partner;
  ByteSpan kept, given;
};

void merge_on_host(Group& group, const RingOrder& order, Piece tensor, const Reduction& reduction,
                   ByteSpan spare) {
  const std::size_t item = size_of(reduction.dtype);
  convert(reduction, {tensor.in, Form::kTensor}, {tensor.out, Form::kPartial}, tensor.bytes / item);

  std::vector<Halving> halvings;
  ByteSpan part{tensor.out, tensor.bytes};
  for (int distance = 1; distance < order.size(); distance *= 2) {
    const int partner = order.ranks[order.position ^ distance];
    const bool lower = (order.position & distance) == 0;
    const std::size_t middle = part.size() / item / 2 * item;
    ByteSpan kept = part.first(middle);
    ByteSpan given = part.subspan(middle);
    if (!lower) std::swap(kept, given);
    group.exchange(partner, given, partner, spare.first(kept.size()));

    const std::byte* a = lower ? kept.data() : spare.data();
    const std::byte* b = lower ? spare.data() : kept.data();
    const std::size_t count = kept.size() / item;
    const DotProducts own = dot_products(reduction.dtype, a, b, count);
    adasum(reduction.dtype, sum_over_block(group, order, own, 2 * distance), a, b, kept.data(),
           count);
    halvings.push_back({partner, kept, given});
    part = kept;
  }

  convert(reduction, {part.data(), Form::kPartial}, {part.data(), Form::kTensor},
          part.size() / item);
  for (; !halvings.empty(); halvings.pop_back()) {
    const Halving& halving = halvings.back();
    group.exchange(halving.partner, halving.kept, halving.partner, halving.given);
  }
}

}  // namespace

void adasum_allreduce(Group& group, Memory& memory, const RingOrder& order, Piece tensor,
                      const Reduction& reduction) {
  const std::size_t half = round_up((tensor.bytes / 2) + size_of(reduction.dtype), kCacheLine);
  if (memory.is_host())
    return merge_on_host(group, order, tensor, reduction, group.workspace(half));

  const ByteSpan workspace = group.workspace(half + tensor.bytes);
  std::byte* copy = workspace.data() + half;
  const auto for_each_segment = [&](auto visit) {
    for (std::size_t at = 0; at < tensor.bytes; at += memory.segment_bytes()) {
      visit(at, std::min(memory.segment_bytes(), tensor.bytes - at));
    }
  };
  for_each_segment([&](std::size_t at, std::size_t bytes) {
    memory.copy(tensor.in + at, bytes, memory.scratch(0));
    memory.finish();
    copy_bytes(memory.scratch(0), bytes, copy + at);
  });
  merge_on_host(group, order, {copy, copy, tensor.bytes}, reduction, workspace.first(half));
  for_each_segment([&](std::size_t at, std::size_t bytes) {
    copy_bytes(copy + at, bytes, memory.scratch(0));
    memory.copy(memory.scratch(0), bytes, tensor.out + at);
    memory.finish();
  });
}

}  // namespace hvd
