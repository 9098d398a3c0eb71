#include "engine/matching/round.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <unordered_map>

#include "collectives/collectives.h"

namespace hvd {
namespace {

// A message is one of
//   kUnanimous, count, (name, terms)..., padding, sums
//   kNotices,   count, (name, terms, ranks)...
enum class Style : std::uint8_t { kUnanimous, kNotices };

// Sums that a disagreement would waste. Beyond this, a second exchange costs little beside them.
constexpr std::size_t kMostRidingBytes = std::size_t{64} << 10;
constexpr std::size_t kSumAlignment = 8;

// `senders` are the ranks for which the message speaks.
std::vector<Notice> read_notices(ByteView message, Block senders, int size) {
  Reader in(message);
  const Style style = in.choice(Style::kNotices);
  std::vector<Notice> notices(in.count());
  for (Notice& notice : notices) {
    notice.name = in.text();
    notice.terms = in.bytes();
    notice.ranks = style == Style::kUnanimous ? RankSet(senders) : RankSet::read(in, size);
  }
  return notices;
}

// The same bytes on both partners, given the same lower and upper halves.
Bytes merged(std::vector<Notice> lower, const std::vector<Notice>& upper) {
  const auto key = [](const Notice& notice) {
    // The terms follow the name in a message, so one view covers both.
    const auto* end = reinterpret_cast<const char*>(notice.terms.data() + notice.terms.size());
    return std::string_view(std::to_address(notice.name.begin()), end);
  };
  std::unordered_map<std::string_view, std::size_t> positions;
  for (std::size_t i = 0; i < lower.size(); ++i) positions.emplace(key(lower[i]), i);
  for (const Notice& notice : upper) {
    const auto found = positions.find(key(notice));
    if (found != positions.end() && lower[found->second].name == notice.name) {
      lower[found->second].ranks.add(notice.ranks);
    } else {
      lower.push_back(notice);
    }
  }
  Bytes message;
  Writer out(message);
  out.number(static_cast<std::uint64_t>(Style::kNotices));
  out.number(lower.size());
  for (const Notice& notice : lower) {
    out.text(notice.name);
    out.bytes(notice.terms);
    notice.ranks.write(out);
  }
  return message;
}

}  // namespace

void Round::open(std::span<const RequestPtr> news) {
  message_.clear();
  Writer out(message_);
  out.number(static_cast<std::uint64_t>(Style::kUnanimous));
  out.number(news.size());
  for (const RequestPtr& request : news) {
    terms_.clear();
    Writer terms(terms_);
    request->terms.write(terms);
    out.text(request->name);
    out.bytes(terms_);
  }

  riders_.clear();
  sums_bytes_ = riding_requests_ = 0;
  while (riding_requests_ < news.size() && board(*news[riding_requests_])) ++riding_requests_;
  sums_at_ = round_up(message_.size(), kSumAlignment);
  message_.resize(sums_at_ + sums_bytes_);
  for (const Rider& rider : riders_) rider.sum.begin(message_.data() + sums_at_ + rider.offset);
  open_ = true;
}

// Takes all of the request's tensors or none.
bool Round::board(const Request& request) {
  if (request.terms.kind != Kind::kAllreduce || !request.terms.refusal.empty()) return false;
  const std::size_t earlier = riders_.size();
  std::size_t end = sums_bytes_;
  for (std::size_t i = 0; i < request.operands.size(); ++i) {
    const Layout& tensor = request.terms.tensors[i];
    const RunningSum sum{request.terms.reduction(tensor, group_.size()),
                         {request.operands[i].in, request.operands[i].out, tensor.bytes()}};
    riders_.push_back({sum, end});
    end += round_up(sum.bytes(), kSumAlignment);
    // A device's tensor may not be ready yet, and a round waits for nothing.
    if (tensor.on_device || end > kMostRidingBytes ||
        !is_small(group_, sum.reduction, sum.tensor.bytes)) {
      riders_.resize(earlier);
      return false;
    }
  }
  sums_bytes_ = end;
  return true;
}

bool Round::advance() {
  open_ = !group_.butterfly().advance(
      message_,
      [this](Bytes&, Block own, ByteView other, Block others) { merge(own, other, others); });
  return !open_;
}

void Round::merge(Block own, ByteView other, Block others) {
  const bool other_is_lower = others.first < own.first;
  if (unanimous() && other.size() == message_.size() &&
      std::memcmp(other.data(), message_.data(), sums_at_) == 0) {
    for (const Rider& rider : riders_) {
      const std::size_t at = sums_at_ + rider.offset;
      rider.sum.merge(message_.data() + at, other.data() + at, other_is_lower);
    }
    return;
  }
  std::vector<Notice> lower = read_notices(message_, own, group_.size());
  std::vector<Notice> upper = read_notices(other, others, group_.size());
  if (other_is_lower) lower.swap(upper);
  message_ = merged(std::move(lower), upper);
}

bool Round::unanimous() const {
  return !message_.empty() && message_[0] == static_cast<std::byte>(Style::kUnanimous);
}

std::vector<Notice> Round::notices() const {
  return read_notices(message_, {0, group_.size()}, group_.size());
}

std::size_t Round::deliver() const {
  Reader::expect(message_.size() == sums_at_ + sums_bytes_);
  for (const Rider& rider : riders_) rider.sum.end(message_.data() + sums_at_ + rider.offset);
  return riding_requests_;
}

}  // namespace hvd
