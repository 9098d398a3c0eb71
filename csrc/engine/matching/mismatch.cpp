#include "engine/matching/mismatch.h"

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "common/text.h"
#include "request/arguments.h"

namespace hvd {
namespace {

// Ranks must agree on a property exactly when they must agree on its text.
using Property = std::function<std::string(const Signature&)>;

class Comparison {
 public:
  Comparison(const Match& match, std::span<const int> members) : match_(match), members_(members) {}

  // Does nothing once a difference has been found, so a property may rely on the earlier ones.
  void require_equal(const std::string& what, const Property& property) {
    if (!mismatch_.empty()) return;
    std::map<std::string, RankSet> holders;
    for (const Announcement& announcement : match_.announcements)
      holders[property(announcement.signature)].add(announcement.ranks);
    if (holders.size() == 1) return;

    std::map<std::vector<int>, std::string> by_rank;
    for (const auto& [value, ranks] : holders) by_rank[global(ranks.list())] = value;
    std::string values;
    for (const auto& [ranks, value] : by_rank) {
      values += (values.empty() ? "" : "; ") + value + " on " + ranks_text(ranks);
    }
    const bool is_message = match_.announcements[0].signature.kind == Kind::kMessage;
    mismatch_ = "Mismatched " + what + " in " + name() + ": " + values +
                (is_message ? ". Receive into a tensor like the one that is sent."
                            : ". Make the same call on every rank.");
  }

  void require_no_join() {
    if (!mismatch_.empty() || match_.submitters.count() == std::ssize(members_)) return;
    std::vector<int> joined;
    for (int rank = 0; rank < std::ssize(members_); ++rank) {
      if (!match_.submitters.contains(rank)) joined.push_back(rank);
    }
    mismatch_ = "Mismatched calls in " + name() + ": " + ranks_text(global(joined)) +
                " called join, during which only allreduce can run. Call it after the join.";
  }

  const std::string& mismatch() const { return mismatch_; }

 private:
  std::string name() const { return label(match_.name, match_.announcements[0].signature.kind); }

  std::vector<int> global(std::vector<int> ranks) const {
    for (int& rank : ranks) rank = members_[rank];
    return ranks;
  }

  const Match& match_;
  std::span<const int> members_;
  std::string mismatch_;
};

void compare_announcements(Comparison& comparison, std::size_t tensors) {
  comparison.require_equal("operations",
                           [](const Signature& s) { return std::string(name_of(s.kind)); });
  comparison.require_equal("ops", [](const Signature& s) { return std::string(name_of(s.op)); });
  comparison.require_equal("root ranks", [](const Signature& s) { return std::to_string(s.root); });
  comparison.require_equal("prescale factors",
                           [](const Signature& s) { return real_text(s.prescale); });
  comparison.require_equal("postscale factors",
                           [](const Signature& s) { return real_text(s.postscale); });
  comparison.require_equal("numbers of tensors",
                           [](const Signature& s) { return std::to_string(s.tensors.size()); });
  for (std::size_t i = 0; i < tensors; ++i) {
    const std::string which = tensors > 1 ? " of tensor " + std::to_string(i) : "";
    comparison.require_equal("data types" + which,
                             [&](const Signature& s) { return s.tensors[i].dtype_text(); });
    comparison.require_equal("shapes" + which, [&](const Signature& s) {
      return s.tensors[i].shape_text(gathers(s.kind));
    });
    comparison.require_equal("devices" + which, [&](const Signature& s) {
      return s.tensors[i].on_device ? "GPU" : "CPU";
    });
  }
}

bool runs_during_join(const Announcement& announcement) {
  const Kind kind = announcement.signature.kind;
  return kind == Kind::kAllreduce || kind == Kind::kBarrier || announcement.signature.joinable;
}

Failure local_error(const Signature& signature) {
  return {ErrorKind::kLocal, signature.error, signature.error_cause};
}

std::optional<Failure> check_rows(std::string_view name, const Signature& signature) {
  const auto is_scalar = [](const Layout& tensor) { return tensor.shape.empty(); };
  if (signature.kind != Kind::kAllgather || std::ranges::none_of(signature.tensors, is_scalar)) {
    return std::nullopt;
  }
  return Failure(
      ErrorKind::kMismatch,
      label(name, signature.kind) + ": a 0-d tensor has no rows to gather. Give it a dimension.");
}

// Whether `rank`'s outputs fit, given the rows of each tensor summed over the set. What an alltoall
// with splits brings is known only once it runs.
template <class TotalRows>
std::optional<Failure> check_outputs(const Signature& signature, int rank, std::size_t size,
                                     TotalRows total_rows) {
  for (std::size_t i = 0; i < signature.output_rows.size(); ++i) {
    const std::size_t rows = total_rows(i) / (signature.kind == Kind::kAlltoall ? size : 1);
    const std::string misfit = output_misfit(signature, i, rows, rank);
    if (!misfit.empty()) return Failure(ErrorKind::kLocal, misfit);
  }
  return std::nullopt;
}

}  // namespace

std::optional<Failure> check_match(const Match& match, std::span<const int> members) {
  const std::vector<Announcement>& all = match.announcements;
  for (const Announcement& some : all) {
    if (!some.signature.error.empty()) return local_error(some.signature);
  }
  Comparison comparison(match, members);
  if (all.size() > 1) compare_announcements(comparison, all[0].signature.tensors.size());
  if (!std::ranges::all_of(all, runs_during_join)) comparison.require_no_join();
  if (!comparison.mismatch().empty()) return Failure(ErrorKind::kMismatch, comparison.mismatch());
  if (auto failure = check_rows(match.name, all[0].signature)) return failure;

  if (std::ranges::any_of(all, &Signature::has_splits, &Announcement::signature))
    return std::nullopt;
  const auto total_rows = [&](std::size_t i) {
    std::size_t rows = 0;
    for (const auto& [signature, ranks] : all) rows += ranks.count() * signature.tensors[i].rows();
    return rows;
  };
  for (const auto& [signature, ranks] : all) {
    if (!signature.has_outputs()) continue;
    const int rank = members[ranks.last()];
    if (auto failure = check_outputs(signature, rank, members.size(), total_rows)) return failure;
  }
  return std::nullopt;
}

std::optional<Failure> check_match(std::string_view name, const Signature& signature,
                                   std::span<const int> members) {
  if (!signature.error.empty()) return local_error(signature);
  if (auto failure = check_rows(name, signature)) return failure;
  if (signature.has_splits()) return std::nullopt;
  return check_outputs(signature, members.back(), members.size(),
                       [&](std::size_t i) { return members.size() * signature.tensors[i].rows(); });
}

}  // namespace hvd
