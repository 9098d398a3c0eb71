// The rules that one rank can check on its own, for every front end.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>

#include "collectives/memory/pieces.h"
#include "request/request.h"

namespace hvd {

// Python's NotImplementedError.
class Unsupported : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// Where a request is being submitted.
struct RankContext {
  std::span<const int> members;  // the process set's global ranks
  int rank;                      // this process's global rank
  bool is_global;
  int adasum_hosts;  // see Settings

  bool has_member(int global) const { return std::ranges::find(members, global) != members.end(); }
  std::string explain(Kind kind, const std::string& problem) const;
};

// Throws what Horovod does: std::invalid_argument (ValueError), Unsupported or Failure.
void check_arguments(const Request& request, const RankContext& context);

// Gives this rank's verdicts for Layout::may_overflow, but for float16 on a GPU.
// Cost: for an Average, a pass over its integers, and across hosts over its float16 values.
void mark_overflow(Request& request, int ranks, bool spans_hosts);

// Why `rank`'s output of that index cannot take a result of `rows`, or nothing if it can.
std::string output_misfit(const Signature& signature, std::size_t index, std::size_t rows,
                          int rank);

// The rows that a reducescatter gives to `rank`: the first ranks get one more.
Range scattered_rows(std::size_t rows, std::size_t size, std::size_t rank);

}  // namespace hvd
