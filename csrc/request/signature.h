// What a rank asks for in a request, as the other ranks are told it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "common/small_vector.h"
#include "common/wire.h"
#include "reduce/reduce.h"

namespace hvd {

enum class Kind : std::uint8_t {
  kAllreduce,
  kReducescatter,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReduce,
  kGather,
  kScatter,
  kMessage,  // from the root of a pair to its other member
  kBarrier,
  kJoin,  // stays last
};

constexpr std::string_view name_of(Kind kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"allreduce", "reducescatter", "allgather", "broadcast", "alltoall", "reduce", "gather",
       "scatter", "message", "barrier", "join"});
  static_assert(kNames.size() == static_cast<std::size_t>(Kind::kJoin) + 1);
  return kNames[static_cast<std::size_t>(kind)];
}

// How data moves, which is all that a back end knows of a kind. A reduce moves as an allreduce: a
// reducescatter and a gather would put as many bytes through the root's link.
enum class Pattern : std::uint8_t {
  kAllreduce,
  kReducescatter,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kNone
};

constexpr Pattern pattern_of(Kind kind) {
  switch (kind) {
    case Kind::kAllreduce:
    case Kind::kReduce: return Pattern::kAllreduce;
    case Kind::kReducescatter: return Pattern::kReducescatter;
    case Kind::kAllgather: return Pattern::kAllgather;
    case Kind::kBroadcast:
    case Kind::kMessage: return Pattern::kBroadcast;
    case Kind::kAlltoall:
    case Kind::kGather:
    case Kind::kScatter: return Pattern::kAlltoall;
    case Kind::kBarrier:
    case Kind::kJoin: break;
  }
  return Pattern::kNone;
}

// Whether the ranks' tensors may differ in their rows, so that the result's are known only later.
constexpr bool gathers(Kind kind) {
  return pattern_of(kind) == Pattern::kAllgather || pattern_of(kind) == Pattern::kAlltoall;
}

using Extents = SmallVector<std::int64_t, 4>;

// A C-contiguous tensor, less its data.
struct Layout {
  static constexpr std::size_t kMostDimensions = 64;

  DType dtype = DType::kOpaque;
  std::size_t item_bytes = 0;
  Extents shape;
  bool on_device = false;
  std::string opaque_name{};  // tells apart the types that have no arithmetic
  // In an Average, that its sum might not fit its dtype. One rank's saying so decides it for all.
  // The remedies cost float16 its smallest values and integers time, so each tensor is looked at.
  bool may_overflow = false;

  std::size_t rows() const { return shape.empty() ? 1 : shape[0]; }
  std::size_t row_bytes() const;
  std::size_t bytes() const { return rows() * row_bytes(); }
  void flatten();
  // Whether the two differ at most in how many rows they have.
  bool has_rows_like(const Layout& other) const;
  std::string dtype_text() const;
  std::string shape_text(bool any_rows) const;  // "[2, 3]", or "[*, 3]"

  bool operator==(const Layout&) const = default;
};

struct Signature {
  Kind kind = Kind::kBarrier;
  Op op = Op::kSum;
  double prescale = 1, postscale = 1;
  int root = 0;           // a global rank
  bool joinable = false;  // an allgather to which a joined rank contributes no rows
  bool uneven = false;    // an alltoall with explicit splits
  // Its caller waits for it, and ranks that wait for that caller should submit it meanwhile.
  bool summons = false;
  SmallVector<Layout, 1> tensors;
  // If it `gathers` and the caller gave it outputs, the rows of each.
  SmallVector<std::size_t, 1> output_rows{};
  // Why this rank cannot do its part, if so. The request then fails on every rank, in these words.
  std::string error{};
  std::string error_cause{};  // see Failure::cause

  Reduction reduction(const Layout& tensor, int ranks) const {
    return {tensor.dtype, op, ranks, prescale, postscale, tensor.may_overflow};
  }
  Pattern pattern() const { return pattern_of(kind); }
  // Whether it is an alltoall whose splits differ from one receiver to the next.
  bool has_splits() const { return uneven || kind == Kind::kGather || kind == Kind::kScatter; }
  std::size_t bytes() const;
  bool has_outputs() const { return !output_rows.empty(); }
  bool uses_device() const { return std::ranges::any_of(tensors, &Layout::on_device); }

  bool operator==(const Signature&) const = default;

  void write(Writer& out) const;
  static Signature read(Reader& in);
};

}  // namespace hvd
