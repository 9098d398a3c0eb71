#include "engine/matching/round.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <unordered_map>

namespace hvd {
namespace {

// A message is one of
//   header, count, (name, signature)..., padding, payloads     if it is unanimous
//   header, count, (name, signature, places)...
using Header = Round::Header;
using HeaderWord = std::uint32_t;
constexpr std::size_t kHeaderBytes = sizeof(HeaderWord);

Header header_of(ByteView message) {
  HeaderWord word = 0;
  Reader::expect(message.size() >= kHeaderBytes);
  std::memcpy(&word, message.data(), kHeaderBytes);
  return {(word & 1) != 0, (word & 2) != 0, static_cast<int>(word >> 2) - 1};
}

void set_header(Bytes& message, Header header) {
  const HeaderWord word = (header.unanimous ? 1 : 0) | (header.is_traced ? 2 : 0) |
                          (static_cast<HeaderWord>(header.last_to_arrive + 1) << 2);
  std::memcpy(message.data(), &word, kHeaderBytes);
}

// `senders` are the places for which the message speaks.
std::vector<EncodedAnnouncement> read_announcements(ByteView message, Block senders, int size) {
  const bool unanimous = header_of(message).unanimous;
  Reader in(message.subspan(kHeaderBytes));
  std::vector<EncodedAnnouncement> announcements(in.count());
  for (EncodedAnnouncement& encoded : announcements) {
    encoded.name = in.text();
    encoded.signature = in.bytes();
    encoded.ranks = unanimous ? RankSet(senders) : RankSet::read(in, size);
  }
  return announcements;
}

// The same bytes on both partners, given the same lower and upper halves. The header is left blank.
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
  Bytes message(kHeaderBytes);
  Writer out(message);
  out.number(lower.size());
  for (const EncodedAnnouncement& encoded : lower) {
    out.text(encoded.name);
    out.bytes(encoded.signature);
    encoded.ranks.write(out);
  }
  return message;
}

}  // namespace

void Round::open(std::span<const RequestPtr> news, bool traces) {
  message_.resize(kHeaderBytes);
  set_header(message_, {true, traces, news.empty() ? -1 : group_.rank()});
  Writer out(message_);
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
  Reader::expect(open_ || !header_of(message_).unanimous ||
                 message_.size() == payloads_at_ + payloads_.length({0, group_.size()}));
  return !open_;
}

void Round::merge(Block own, ByteView other, Block others) {
  const Header ours = header_of(message_), theirs = header_of(other);
  const bool unanimous = ours.unanimous && theirs.unanimous &&
                         other.size() == payloads_at_ + payloads_.length(others) &&
                         std::memcmp(other.data() + kHeaderBytes, message_.data() + kHeaderBytes,
                                     payloads_at_ - kHeaderBytes) == 0;
  if (unanimous) {
    merge_payloads({message_.data() + payloads_at_, own}, {other.data() + payloads_at_, others});
  } else {
    std::vector<EncodedAnnouncement> lower = read_announcements(message_, own, group_.size());
    std::vector<EncodedAnnouncement> upper = read_announcements(other, others, group_.size());
    if (others.first < own.first) lower.swap(upper);
    message_ = merged(std::move(lower), upper);
  }
  const bool they_were_later =
      theirs.last_to_arrive >= 0 && (ours.last_to_arrive < 0 || group_.butterfly().has_waited());
  set_header(message_, {unanimous, ours.is_traced || theirs.is_traced,
                        (they_were_later ? theirs : ours).last_to_arrive});
}

void Round::merge_payloads(Payloads::Half lower, Payloads::Half upper) {
  if (upper.block.first < lower.block.first) std::swap(lower, upper);
  next_message_.resize(payloads_at_ + payloads_.length({lower.block.first, upper.block.end}));
  std::copy_n(message_.begin(), payloads_at_, next_message_.begin());
  payloads_.merge(lower, upper, next_message_.data() + payloads_at_);
  message_.swap(next_message_);
}

Header Round::outcome() const {
  const Header header = header_of(message_);
  Reader::expect(header.last_to_arrive < group_.size());
  return header;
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
