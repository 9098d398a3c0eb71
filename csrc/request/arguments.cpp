#include "request/arguments.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <map>
#include <utility>

#include "common/text.h"
#include "reduce/integer_sums.h"

namespace hvd {
namespace {

// A question about a stalled request carries its name, and must fit one control message.
constexpr std::size_t kLongestName = 16 << 10;

class Checker {
 public:
  Checker(const Request& request, const RankContext& context)
      : request_(request), signature_(request.signature), context_(context) {}

  void run() const {
    if (request_.name.size() > kLongestName) {
      refuse("the name is " + std::to_string(request_.name.size()) + " bytes long. Keep it to " +
             std::to_string(kLongestName) + ".");
    }
    if (!signature_.error.empty()) return;
    for (const Layout& tensor : signature_.tensors) {
      if (tensor.shape.size() > Layout::kMostDimensions) {
        refuse("the tensor has " + std::to_string(tensor.shape.size()) +
               " dimensions. Reshape it to at most " + std::to_string(Layout::kMostDimensions) +
               ".");
      }
    }
    switch (signature_.kind) {
      case Kind::kAllreduce: check_apart(); return check_reduction();
      case Kind::kReducescatter: check_rows(); return check_reduction();
      case Kind::kBroadcast: return check_root();
      case Kind::kReduce:
        check_root();
        check_apart();
        return check_reduction();
      case Kind::kGather:
      case Kind::kScatter: check_root(); return check_rows();
      case Kind::kAlltoall: check_rows(); return check_splits();
      case Kind::kAllgather:
      case Kind::kMessage:  // its peer was checked as the pair was made
      case Kind::kBarrier:
      case Kind::kJoin: return;
    }
  }

 private:
  template <class Error = std::invalid_argument>
  [[noreturn]] void refuse(const std::string& problem) const {
    throw Error(context_.explain(signature_.kind, problem));
  }

  void check_reduction() const {
    for (const double factor : {signature_.prescale, signature_.postscale}) {
      if (!std::isfinite(factor))
        refuse("a scale factor is " + real_text(factor) + ". Pass a number.");
    }
    const bool orders = signature_.op == Op::kMin || signature_.op == Op::kMax;
    const bool scales =
        signature_.op == Op::kAverage || signature_.prescale != 1 || signature_.postscale != 1;
    for (const Layout& tensor : signature_.tensors) {
      if (tensor.dtype == DType::kOpaque) {
        refuse("there is no arithmetic for " + tensor.dtype_text() +
               ". Convert the tensor to a float, complex, integer or bool type.");
      }
      if (is_complex(tensor.dtype) && orders) {
        refuse(tensor.dtype_text() + " has no " + std::string(name_of(signature_.op)) +
               ". Reduce its real parts or its magnitudes.");
      }
      if (is_bitwise(signature_.op) && (is_real_float(tensor.dtype) || is_complex(tensor.dtype))) {
        refuse(tensor.dtype_text() + " has no " + std::string(name_of(signature_.op)) +
               ". View the tensor as integers.");
      }
      if (tensor.dtype == DType::kBool && scales) {
        refuse("bool cannot be averaged or scaled. Pass op=Sum for 'any' or op=Product for 'all'.");
      }
    }
    if (is_bitwise(signature_.op) && scales) refuse("bits cannot be scaled. Drop the factors.");
    if (signature_.op == Op::kAdasum) check_adasum();
  }

  // Memory that two tensors share would be reduced twice. O(k log k) for a group of k.
  void check_apart() const {
    if (request_.operands.size() < 2) return;
    std::map<const std::byte*, std::size_t> by_address;
    const auto refuse_pair = [&](std::size_t first, std::size_t second) {
      refuse("tensors " + std::to_string(first) + " and " + std::to_string(second) +
             " of the group overlap in memory. Reduce them out of place.");
    };
    for (std::size_t i = 0; i < request_.operands.size(); ++i) {
      if (signature_.tensors[i].bytes() == 0) continue;
      const auto [position, is_new] = by_address.emplace(request_.operands[i].out, i);
      if (!is_new) refuse_pair(position->second, i);
    }
    const std::byte* end = nullptr;
    std::size_t previous = 0;
    for (const auto& [address, i] : by_address) {
      if (std::less()(address, end)) refuse_pair(previous, i);
      end = address + signature_.tensors[i].bytes();
      previous = i;
    }
  }

  void check_adasum() const {
    if (signature_.pattern() != Pattern::kAllreduce)
      refuse<Failure>("Adasum needs whole tensors. Use allreduce.");
    if (!context_.is_global) refuse<Unsupported>("Adasum needs the global process set.");
    for (const Layout& tensor : signature_.tensors) {
      const bool by_host = tensor.on_device && context_.adasum_hosts > 0;
      const std::size_t terms = by_host ? context_.adasum_hosts : context_.members.size();
      if (!std::has_single_bit(terms)) {
        refuse<Unsupported>(std::string("Adasum needs a power of two of ") +
                            (by_host ? "hosts" : "ranks") + ", and there are " +
                            std::to_string(terms) + ". Use Average.");
      }
      if (!is_real_float(tensor.dtype)) {
        refuse<Failure>("Adasum is not defined for " + tensor.dtype_text() + ". Use a float type.");
      }
    }
  }

  void check_rows() const {
    const std::string verb = signature_.kind == Kind::kGather ? "gather" : "split";
    for (const Layout& tensor : signature_.tensors) {
      if (tensor.shape.empty())
        refuse("a 0-d tensor has no rows to " + verb + ". Give it a dimension.");
    }
  }

  void check_root() const {
    if (!context_.has_member(signature_.root)) {
      refuse("root_rank is " + std::to_string(signature_.root) +
             ". Pass one of the process set's " + ranks_text(context_.members) + ".");
    }
  }

  void check_splits() const {
    const std::size_t size = context_.members.size();
    const std::size_t rows = signature_.tensors[0].rows();
    const auto& splits = request_.splits;
    if (splits.empty()) {
      if (rows % size == 0) return;
      refuse(std::to_string(rows) + " rows do not divide among " + std::to_string(size) +
             " ranks. Pass splits.");
    }
    std::size_t left = rows;
    const auto fits = [&](std::int64_t split) {
      const auto count = static_cast<std::size_t>(split);
      return split >= 0 && count <= std::exchange(left, left - count);
    };
    if (splits.size() != size || !std::ranges::all_of(splits, fits)) {
      refuse("splits is " + list_text(splits) + ". Pass " + std::to_string(size) +
             " counts, none negative, that add up to at most the tensor's " + std::to_string(rows) +
             " rows.");
    }
  }

  const Request& request_;
  const Signature& signature_;
  const RankContext& context_;
};

}  // namespace

std::string RankContext::explain(Kind kind, const std::string& problem) const {
  return hvd::explain(name_of(kind), rank, problem);
}

void check_arguments(const Request& request, const RankContext& context) {
  Checker(request, context).run();
}

void mark_overflow(Request& request, int ranks, bool spans_hosts) {
  Signature& signature = request.signature;
  if (signature.op != Op::kAverage || ranks == 1) return;
  for (std::size_t i = 0; i < signature.tensors.size(); ++i) {
    Layout& tensor = signature.tensors[i];
    const std::byte* input = request.operands[i].in;
    if (is_integer(tensor.dtype)) {  // a GPU's are not looked at, since their remedy loses nothing
      const IntegerSums sums{signature.reduction(tensor, ranks)};
      tensor.may_overflow = tensor.on_device || !sums.fits_dtype(input, tensor.bytes());
    } else if (tensor.dtype == DType::kFloat16 && !tensor.on_device && spans_hosts) {
      // Within a host, it is summed in float32.
      tensor.may_overflow = !sum_fits_float16(signature.reduction(tensor, ranks), input,
                                              tensor.bytes() / tensor.item_bytes);
    }
  }
}

std::string output_misfit(const Signature& signature, std::size_t index, std::size_t rows,
                          int rank) {
  if (!signature.has_outputs() || signature.output_rows[index] == rows) return {};
  return explain(name_of(signature.kind), rank,
                 "out has " + std::to_string(signature.output_rows[index]) +
                     " rows, and the result " + std::to_string(rows) +
                     ". Pass one that fits, or none.");
}

Range scattered_rows(std::size_t rows, std::size_t size, std::size_t rank) {
  const auto edge = [&](std::size_t i) { return (i * (rows / size)) + std::min(i, rows % size); };
  return {edge(rank), edge(rank + 1)};
}

}  // namespace hvd
