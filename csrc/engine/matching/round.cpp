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
//   kUnanimous,     count, (name, signature)..., padding, sums
//   kAnnouncements, count, (name, signature, ranks)...
enum class Style : std::uint8_t { kUnanimous, kAnnouncements };

// Sums that a disagreement would waste. Beyond this, a second exchange costs little beside them.
constexpr std::size_t kMostInlineBytes = std::size_t{64} << 10;
constexpr std::size_t kSumAlignment = 8;

// `senders` are the ranks for which the message speaks.
std::vector<EncodedAnnouncement> read_announcements(ByteView message, Block senders, int size) {
  Reader in(message);
  const Style style = in.choice(Style::kAnnouncements);
  std::vector<EncodedAnnouncement> announcements(in.count());
  for (EncodedAnnouncement& encoded : announcements) {
    encoded.name = in.text();
    encoded.signature = in.bytes();
    encoded.ranks = style == Style::kUnanimous ? RankSet(senders) : RankSet::read(in, size);
  }
  return announcements;
}

// The same bytes on both partners, given the same lower and upper halves.
Bytes merged(std::vector<EncodedAnnouncement> lower,
             const std::vector<EncodedAnnouncement>& upper) {
  const auto key = [](const EncodedAnnouncement& encoded) {
    // The signature follows the name in a message, so one view covers both.
    const auto* end =
        reinterpret_cast<const char*>(encoded.signature.data() + encoded.signature.size());
    return std::string_view(std::to_address(encoded.name.begin()), end);
  };
  std::unordered_map<std::string_view, std::size_t> positions;
  for (std::size_t i = 0; i < lower.size(); ++i) positions.emplace(key(lower[i]), i);
  for (const EncodedAnnouncement& encoded : upper) {
    const auto found = positions.find(key(encoded));
    if (found != positions.end() && lower[found->second].name == encoded.name) {
      lower[found->second].ranks.add(encoded.ranks);
    } else {
      lower.push_back(encoded);
    }
  }
  Bytes message;
  Writer out(message);
  out.number(static_cast<std::uint64_t>(Style::kAnnouncements));
  out.number(lower.size());
  for (const EncodedAnnouncement& encoded : lower) {
    out.text(encoded.name);
    out.bytes(encoded.signature);
    encoded.ranks.write(out);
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
    signature_.clear();
    Writer signature(signature_);
    request->signature.write(signature);
    out.text(request->name);
    out.bytes(signature_);
  }

  payloads_.clear();
  sums_bytes_ = inline_requests_ = 0;
  while (inline_requests_ < news.size() && try_inline(*news[inline_requests_])) ++inline_requests_;
  sums_at_ = round_up(message_.size(), kSumAlignment);
  message_.resize(sums_at_ + sums_bytes_);
  for (const InlinePayload& payload : payloads_)
    payload.sum.begin(message_.data() + sums_at_ + payload.offset);
  open_ = true;
}

// Takes all of the request's tensors or none.
bool Round::try_inline(const Request& request) {
  if (request.signature.kind != Kind::kAllreduce || !request.signature.error.empty()) return false;
  const std::size_t earlier = payloads_.size();
  std::size_t end = sums_bytes_;
  for (std::size_t i = 0; i < request.operands.size(); ++i) {
    const Layout& tensor = request.signature.tensors[i];
    const RunningSum sum{request.signature.reduction(tensor, group_.size()),
                         {request.operands[i].in, request.operands[i].out, tensor.bytes()}};
    payloads_.push_back({sum, end});
    end += round_up(sum.bytes(), kSumAlignment);
    // A device's tensor may not be ready yet, and a round waits for nothing.
    if (tensor.on_device || end > kMostInlineBytes ||
        !is_small(group_, sum.reduction, sum.tensor.bytes)) {
      payloads_.resize(earlier);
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
    for (const InlinePayload& payload : payloads_) {
      const std::size_t at = sums_at_ + payload.offset;
      payload.sum.merge(message_.data() + at, other.data() + at, other_is_lower);
    }
    return;
  }
  std::vector<EncodedAnnouncement> lower = read_announcements(message_, own, group_.size());
  std::vector<EncodedAnnouncement> upper = read_announcements(other, others, group_.size());
  if (other_is_lower) lower.swap(upper);
  message_ = merged(std::move(lower), upper);
}

bool Round::unanimous() const {
  return !message_.empty() && message_[0] == static_cast<std::byte>(Style::kUnanimous);
}

std::vector<EncodedAnnouncement> Round::announcements() const {
  return read_announcements(message_, {0, group_.size()}, group_.size());
}

std::size_t Round::deliver() const {
  Reader::expect(message_.size() == sums_at_ + sums_bytes_);
  for (const InlinePayload& payload : payloads_)
    payload.sum.end(message_.data() + sums_at_ + payload.offset);
  return inline_requests_;
}

}  // namespace hvd
