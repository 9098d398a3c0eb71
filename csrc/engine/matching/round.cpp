#include "engine/matching/round.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <unordered_map>

namespace hvd {
namespace {

// A message is one of
//   kUnanimous,     count, (name, signature)..., padding, payloads
//   kAnnouncements, count, (name, signature, places)...
enum class Style : std::uint8_t { kUnanimous, kAnnouncements };

// `senders` are the places for which the message speaks.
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

  payloads_.choose(news);
  const int place = group_.topology().by_host.position;
  payloads_at_ = round_up(message_.size(), Payloads::kAlignment);
  message_.resize(payloads_at_ + payloads_.length({place, place + 1}));
  payloads_.begin(message_.data() + payloads_at_);
  open_ = true;
}

bool Round::advance() {
  open_ = !group_.butterfly().advance(
      message_,
      [this](Bytes&, Block own, ByteView other, Block others) { merge(own, other, others); });
  Reader::expect(open_ || !unanimous() ||
                 message_.size() == payloads_at_ + payloads_.length({0, group_.size()}));
  return !open_;
}

void Round::merge(Block own, ByteView other, Block others) {
  if (unanimous() && other.size() == payloads_at_ + payloads_.length(others) &&
      std::memcmp(other.data(), message_.data(), payloads_at_) == 0) {
    return merge_payloads({message_.data() + payloads_at_, own},
                          {other.data() + payloads_at_, others});
  }
  std::vector<EncodedAnnouncement> lower = read_announcements(message_, own, group_.size());
  std::vector<EncodedAnnouncement> upper = read_announcements(other, others, group_.size());
  if (others.first < own.first) lower.swap(upper);
  message_ = merged(std::move(lower), upper);
}

void Round::merge_payloads(Payloads::Half lower, Payloads::Half upper) {
  if (upper.block.first < lower.block.first) std::swap(lower, upper);
  next_message_.resize(payloads_at_ + payloads_.length({lower.block.first, upper.block.end}));
  std::copy_n(message_.begin(), payloads_at_, next_message_.begin());
  payloads_.merge(lower, upper, next_message_.data() + payloads_at_);
  message_.swap(next_message_);
}

bool Round::unanimous() const {
  return !message_.empty() && message_[0] == static_cast<std::byte>(Style::kUnanimous);
}

std::vector<EncodedAnnouncement> Round::announcements() const {
  std::vector<EncodedAnnouncement> all =
      read_announcements(message_, {0, group_.size()}, group_.size());
  if (const std::vector<int>& ranks = group_.topology().by_host.ranks;
      !std::ranges::is_sorted(ranks)) {
    for (EncodedAnnouncement& encoded : all) encoded.ranks = encoded.ranks.renumbered(ranks);
  }
  return all;
}

bool Round::deliver(std::size_t index) const {
  if (index >= payloads_.requests()) return false;
  payloads_.deliver(index, message_.data() + payloads_at_);
  return true;
}

}  // namespace hvd
