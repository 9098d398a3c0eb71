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
using Property = std::function<std::string(const Terms&)>;

class Comparison {
 public:
  Comparison(const Match& match, std::span<const int> members) : match_(match), members_(members) {}

  // Does nothing once a difference has been found, so a property may rely on the earlier ones.
  void require_equal(const std::string& what, const Property& property) {
    if (!objection_.empty()) return;
    std::map<std::string, RankSet> holders;
    for (const Offer& offer : match_.offers) holders[property(offer.terms)].add(offer.ranks);
    if (holders.size() == 1) return;

    std::map<std::vector<int>, std::string> by_rank;
    for (const auto& [value, ranks] : holders) by_rank[global(ranks.list())] = value;
    std::string values;
    for (const auto& [ranks, value] : by_rank) {
      values += (values.empty() ? "" : "; ") + value + " on " + ranks_text(ranks);
    }
    objection_ = "Mismatched " + what + " in " + name() + ": " + values +
                 ". Make the same call on every rank.";
  }

  void require_no_join() {
    if (!objection_.empty() || match_.submitters.count() == std::ssize(members_)) return;
    std::vector<int> joined;
    for (int rank = 0; rank < std::ssize(members_); ++rank) {
      if (!match_.submitters.contains(rank)) joined.push_back(rank);
    }
    objection_ = "Mismatched calls in " + name() + ": " + ranks_text(global(joined)) +
                 " called join, during which only allreduce can run. Call it after the join.";
  }

  const std::string& objection() const { return objection_; }

 private:
  std::string name() const { return label(match_.name, match_.offers[0].terms.kind); }

  std::vector<int> global(std::vector<int> ranks) const {
    for (int& rank : ranks) rank = members_[rank];
    return ranks;
  }

  const Match& match_;
  std::span<const int> members_;
  std::string objection_;
};

std::string shape_text(const Terms& terms, std::size_t tensor) {
  const std::vector<std::int64_t>& shape = terms.tensors[tensor].shape;
  const bool ragged = terms.kind == Kind::kAllgather || terms.kind == Kind::kAlltoall;
  if (!ragged || shape.empty()) return list_text(shape);
  return (shape.size() > 1 ? "[*, " : "[*") + list_text(std::span(shape).subspan(1)).substr(1);
}

void compare_offers(Comparison& comparison, std::size_t tensors) {
  comparison.require_equal("operations",
                           [](const Terms& t) { return std::string(name_of(t.kind)); });
  comparison.require_equal("ops", [](const Terms& t) { return std::string(name_of(t.op)); });
  comparison.require_equal("root ranks", [](const Terms& t) { return std::to_string(t.root); });
  comparison.require_equal("prescale factors",
                           [](const Terms& t) { return real_text(t.prescale); });
  comparison.require_equal("postscale factors",
                           [](const Terms& t) { return real_text(t.postscale); });
  comparison.require_equal("numbers of tensors",
                           [](const Terms& t) { return std::to_string(t.tensors.size()); });
  for (std::size_t i = 0; i < tensors; ++i) {
    const std::string which = tensors > 1 ? " of tensor " + std::to_string(i) : "";
    comparison.require_equal("data types" + which,
                             [&](const Terms& t) { return t.tensors[i].dtype_text(); });
    comparison.require_equal("shapes" + which, [&](const Terms& t) { return shape_text(t, i); });
    comparison.require_equal(
        "devices" + which, [&](const Terms& t) { return t.tensors[i].on_device ? "GPU" : "CPU"; });
  }
}

bool runs_during_join(const Offer& offer) {
  const Kind kind = offer.terms.kind;
  return kind == Kind::kAllreduce || kind == Kind::kBarrier || offer.terms.joinable;
}

}  // namespace

std::string objection(const Match& match, std::span<const int> members) {
  for (const Offer& offer : match.offers) {
    if (!offer.terms.refusal.empty()) return offer.terms.refusal;
  }
  const Terms& terms = match.offers[0].terms;
  Comparison comparison(match, members);
  if (match.offers.size() > 1) compare_offers(comparison, terms.tensors.size());
  if (!std::ranges::all_of(match.offers, runs_during_join)) comparison.require_no_join();
  return comparison.objection().empty() ? objection(match.name, terms) : comparison.objection();
}

std::string objection(std::string_view name, const Terms& terms) {
  if (!terms.refusal.empty()) return terms.refusal;
  const auto is_scalar = [](const Layout& tensor) { return tensor.shape.empty(); };
  if (terms.kind != Kind::kAllgather || std::ranges::none_of(terms.tensors, is_scalar)) return {};
  return label(name, terms.kind) + ": a 0-d tensor has no rows to gather. Give it a dimension.";
}

}  // namespace hvd
