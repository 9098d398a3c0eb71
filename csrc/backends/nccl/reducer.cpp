#include "backends/nccl/reducer.h"

#include <algorithm>
#include <optional>

#include "collectives/algorithms/adasum.h"

namespace hvd::nccl {
namespace {

// How many of the host's segments make one here. With fewer, a bucket of gradients takes several
// launches; with more, packing takes memory from the model.
constexpr std::size_t kLongerSegments = 256;
// A tensor of this part of a segment is worth a launch of its own. With a larger part, long tensors
// are copied for nothing; with a smaller one, launches add up.
constexpr std::size_t kLongTensorsInSegment = 4;

bool orders(Op op) { return op == Op::kMin || op == Op::kMax; }

// Nothing, where NCCL would not give our result.
std::optional<Arithmetic> arithmetic_of(const Reduction& reduction) {
  if (is_bitwise(reduction.op)) return {};
  const RedOp op = reduction.op == Op::kMin       ? RedOp::kMin
                   : reduction.op == Op::kMax     ? RedOp::kMax
                   : reduction.op == Op::kProduct ? RedOp::kProduct
                                                  : RedOp::kSum;
  const std::size_t bytes = size_of(reduction.dtype);
  if (is_real_float(reduction.dtype) && orders(reduction.op)) return {};  // it would drop a NaN
  if (is_complex(reduction.dtype) && op != RedOp::kSum) return {};
  switch (reduction.dtype) {
    case DType::kBool:
      return {
          {Type::kUInt8, 1, op == RedOp::kSum || op == RedOp::kMax ? RedOp::kMax : RedOp::kMin}};
    case DType::kInt8: return {{Type::kInt8, bytes, op}};
    case DType::kUInt8: return {{Type::kUInt8, bytes, op}};
    case DType::kInt32: return {{Type::kInt32, bytes, op}};
    case DType::kUInt32: return {{Type::kUInt32, bytes, op}};
    case DType::kInt64: return {{Type::kInt64, bytes, op}};
    case DType::kUInt64: return {{Type::kUInt64, bytes, op}};
    case DType::kFloat16: return {{Type::kFloat16, bytes, op}};
    case DType::kBFloat16: return {{Type::kBFloat16, bytes, op}};
    case DType::kFloat32: return {{Type::kFloat32, bytes, op}};
    case DType::kFloat64: return {{Type::kFloat64, bytes, op}};
    case DType::kComplex64: return {{Type::kFloat32, bytes / 2, op}};
    case DType::kComplex128: return {{Type::kFloat64, bytes / 2, op}};
    case DType::kInt16:
    case DType::kUInt16:
    case DType::kOpaque: break;
  }
  return {};
}

}  // namespace

bool is_exact(const Reduction& reduction) {
  return orders(reduction.op) || !(is_real_float(reduction.dtype) || is_complex(reduction.dtype));
}

Reducer::Reducer(Group& group, const Topology& topology, DeviceMemory& memory,
                 Connection& connection)
    : group_(group),
      topology_(topology),
      memory_(memory),
      connection_(connection),
      segment_bytes_(kLongerSegments * group.tuning().segment_bytes),
      packed_(memory, connection),
      inbox_(memory, connection),
      fallback_(topology, memory, connection, inbox_) {}

void Reducer::allreduce(std::span<const Piece> tensors, Reduction reduction) {
  if (reduction.op == Op::kAdasum && !topology_.one_host()) {
    for (const Piece& tensor : tensors) adasum(tensor, reduction);
    return;
  }
  if (reduction.op == Op::kAdasum) reduction = host_mean(reduction, reduction.postscale);
  const std::optional<Arithmetic> arithmetic = arithmetic_of(reduction);
  Pieces packed;
  for (const Piece& tensor : tensors) {
    if (arithmetic &&
        (tensors.size() == 1 || tensor.bytes >= segment_bytes_ / kLongTensorsInSegment)) {
      allreduce_unpacked(tensor, reduction, *arithmetic);
    } else {
      packed.append(tensor);
    }
  }
  in_segments(packed, reduction, [&](Piece segment) {
    if (!arithmetic) return fallback_.allreduce(segment, reduction);
    connection_.allreduce(segment, *arithmetic);
    connection_.launch();
  });
}

void Reducer::allreduce_unpacked(Piece tensor, const Reduction& reduction, Arithmetic arithmetic) {
  if (!input_is_partial(reduction)) {
    memory_.convert(reduction, {tensor.in, Form::kTensor}, {tensor.out, Form::kPartial},
                    tensor.bytes / size_of(reduction.dtype));
    tensor.in = tensor.out;
  }
  connection_.allreduce(tensor, arithmetic);
  connection_.launch();
  scale_result(tensor, reduction);
}

void Reducer::reducescatter(const Chunks& chunks, const Reduction& reduction) {
  const std::optional<Arithmetic> arithmetic = arithmetic_of(reduction);
  const int me = group_.rank();
  PerRank<Piece> blocks(chunks.size());

  // The first chunk has rows of every tensor, so this is one tensor that NCCL can read as it lies.
  if (arithmetic && input_is_partial(reduction) && !chunks[0].is_fused()) {
    for (std::size_t rank = 0; rank < chunks.size(); ++rank) {
      chunks[rank].for_each(chunks[rank].all(),
                            [&](Piece rows, std::size_t) { blocks[rank] = rows; });
    }
    connection_.reducescatter(blocks, *arithmetic);
    connection_.launch();
    return scale_result(blocks[me], reduction);
  }

  const std::size_t cell_bytes = round_up(segment_bytes_ / chunks.size() + 1, kCacheLine);
  for (std::size_t segment = 0; segment < segment_count(chunks, cell_bytes); ++segment) {
    const auto range = [&](std::size_t rank) { return chunks[rank].segment(segment, cell_bytes); };
    std::size_t bytes = 0;
    for (std::size_t rank = 0; rank < chunks.size(); ++rank) bytes += range(rank).size();
    const Piece whole = packed_.get(bytes);
    for (std::size_t rank = 0, at = 0; rank < chunks.size(); at += blocks[rank++].bytes) {
      blocks[rank] = whole.slice({at, at + range(rank).size()});
      pack(chunks[rank], range(rank), reduction, blocks[rank].out);
    }
    if (arithmetic) {
      connection_.reducescatter(blocks, *arithmetic);
      connection_.launch();
    } else {
      fallback_.allreduce(whole, reduction);
    }
    unpack(chunks[me], range(me), reduction, blocks[me].in);
  }
}

// What Adasum does among the ranks of one host.
Reduction Reducer::host_mean(const Reduction& adasum, double postscale) const {
  return {.dtype = adasum.dtype,
          .op = Op::kAverage,
          .ranks = static_cast<int>(topology_.neighbours().size()),
          .prescale = adasum.prescale,
          .postscale = postscale,
          .may_overflow = adasum.may_overflow};
}

// Two levels, as in Horovod with NCCL: each host takes the mean, and the hosts' first ranks combine
// those on the CPU.
void Reducer::adasum(Piece tensor, const Reduction& reduction) {
  const Reduction mean = host_mean(reduction, 1);
  Pieces data;
  data.append(tensor);
  in_segments(data, mean, [&](Piece segment) { fallback_.allreduce_within_host(segment, mean); });
  tensor.in = tensor.out;
  if (topology_.local_rank() == 0) {
    connection_.finish();
    adasum_allreduce(group_, memory_, topology_.rail, tensor,
                     {reduction.dtype, Op::kAdasum, topology_.rail.size(), 1, reduction.postscale});
  }
  fallback_.broadcast_within_host(tensor);
}

void Reducer::finish() {
  connection_.finish();
  packed_.free();
  inbox_.free();
}

// reduce(segment) combines all ranks' segments in place, as partial results.
template <class Reduce>
void Reducer::in_segments(const Pieces& data, const Reduction& reduction, Reduce reduce) {
  for (std::size_t index = 0; index < ceil_div(data.size(), segment_bytes_); ++index) {
    const Range range = data.segment(index, segment_bytes_);
    const Piece segment = packed_.get(range.size());
    pack(data, range, reduction, segment.out);
    reduce(segment);
    unpack(data, range, reduction, segment.in);
  }
}

void Reducer::pack(const Pieces& data, Range range, const Reduction& reduction, std::byte* to) {
  data.for_each(range, [&](Piece piece, std::size_t at) {
    memory_.convert(reduction, {piece.in, Form::kTensor}, {to + at, Form::kPartial},
                    piece.bytes / size_of(reduction.dtype));
  });
}

void Reducer::unpack(const Pieces& data, Range range, const Reduction& reduction,
                     const std::byte* from) {
  data.for_each(range, [&](Piece piece, std::size_t at) {
    memory_.convert(reduction, {from + at, Form::kPartial}, {piece.out, Form::kTensor},
                    piece.bytes / size_of(reduction.dtype));
  });
}

void Reducer::scale_result(Piece result, const Reduction& reduction) {
  if (!reduction.scales_result()) return;
  memory_.convert(reduction, {result.out, Form::kPartial}, {result.out, Form::kTensor},
                  result.bytes / size_of(reduction.dtype));
}

}  // namespace hvd::nccl
