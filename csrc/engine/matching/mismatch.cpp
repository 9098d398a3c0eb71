#include "engine/matching/mismatch.h"

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "common/text.h"
#include "request/request.h"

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
    mismatch_ = "Mismatched " + what + " in " + name() + ": " + values +
                ". Make the same call on every rank.";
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

std::string shape_text(const Signature& signature, std::size_t tensor) {
  const std::vector<std::int64_t>& shape = signature.tensors[tensor].shape;
  const bool ragged = signature.kind == Kind::kAllgather || signature.kind == Kind::kAlltoall;
  if (!ragged || shape.empty()) return list_text(shape);
  return (shape.size() > 1 ? "[*, " : "[*") + list_text(std::span(shape).subspan(1)).substr(1);
}

void compare_announcements(Comparison& comparison, std::size_t tensors) {
  comparison.require_equal("operations",
                           [](const Signature& t) { return std::string(name_of(t.kind)); });
  comparison.require_equal("ops", [](const Signature& t) { return std::string(name_of(t.op)); });
  comparison.require_equal("root ranks", [](const Signature& t) { return std::to_string(t.root); });
  comparison.require_equal("prescale factors",
                           [](const Signature& t) { return real_text(t.prescale); });
  comparison.require_equal("postscale factors",
                           [](const Signature& t) { return real_text(t.postscale); });
  comparison.require_equal("numbers of tensors",
                           [](const Signature& t) { return std::to_string(t.tensors.size()); });
  for (std::size_t i = 0; i < tensors; ++i) {
    const std::string which = tensors > 1 ? " of tensor " + std::to_string(i) : "";
    comparison.require_equal("data types" + which,
                             [&](const Signature& t) { return t.tensors[i].dtype_text(); });
    comparison.require_equal("shapes" + which,
                             [&](const Signature& t) { return shape_text(t, i); });
    comparison.require_equal("devices" + which, [&](const Signature& t) {
      return t.tensors[i].on_device ? "GPU" : "CPU";
    });
  }
}

bool runs_during_join(const Announcement& announcement) {
  const Kind kind = announcement.signature.kind;
  return kind == Kind::kAllreduce || kind == Kind::kBarrier || announcement.signature.joinable;
}

}  // namespace

std::string mismatch(const Match& match, std::span<const int> members) {
  for (const Announcement& announcement : match.announcements) {
    if (!announcement.signature.error.empty()) return announcement.signature.error;
  }
  const Signature& signature = match.announcements[0].signature;
  Comparison comparison(match, members);
  if (match.announcements.size() > 1) compare_announcements(comparison, signature.tensors.size());
  if (!std::ranges::all_of(match.announcements, runs_during_join)) comparison.require_no_join();
  return comparison.mismatch().empty() ? mismatch(match.name, signature) : comparison.mismatch();
}

std::string mismatch(std::string_view name, const Signature& signature) {
  if (!signature.error.empty()) return signature.error;
  const auto is_scalar = [](const Layout& tensor) { return tensor.shape.empty(); };
  if (signature.kind != Kind::kAllgather || std::ranges::none_of(signature.tensors, is_scalar))
    return {};
  return label(name, signature.kind) + ": a 0-d tensor has no rows to gather. Give it a dimension.";
}

}  // namespace hvd
