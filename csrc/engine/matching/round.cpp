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
struct Header {
  std::uint32_t unanimous : 1, traced : 1;
  std::uint32_t last : 30;  // the last member to bring news, plus 1; or 0 if none has any

  static Header of(ByteView message) {
    Reader::expect(message.size() >= sizeof(Header));
    Header header{};
    std::memcpy(&header, message.data(), sizeof header);
    return header;
  }

  void put_in(Bytes& message) const { std::memcpy(message.data(), this, sizeof *this); }
};

// `senders` are the places for which the message speaks.
std::vector<EncodedAnnouncement> read_announcements(ByteView message, Block senders, int size) {
  const bool unanimous = Header::of(message).unanimous;
  Reader in(message.subspan(sizeof(Header)));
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
  Bytes message(sizeof(Header));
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
  message_.resize(sizeof(Header));
  const std::uint32_t last = news.empty() ? 0 : group_.rank() + 1;
  Header{true, traces, last}.put_in(message_);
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
  Reader::expect(open_ || !unanimous() ||
                 message_.size() == payloads_at_ + payloads_.length({0, group_.size()}));
  return !open_;
}

void Round::merge(Block own, ByteView other, Block others) {
  const Header ours = Header::of(message_), theirs = Header::of(other);
  const bool unanimous =
      ours.unanimous && theirs.unanimous &&
      other.size() == payloads_at_ + payloads_.length(others) &&
      std::memcmp(other.data() + sizeof(Header), message_.data() + sizeof(Header),
                  payloads_at_ - sizeof(Header)) == 0;
  if (unanimous) {
    merge_payloads({message_.data() + payloads_at_, own}, {other.data() + payloads_at_, others});
  } else {
    std::vector<EncodedAnnouncement> lower = read_announcements(message_, own, group_.size());
    std::vector<EncodedAnnouncement> upper = read_announcements(other, others, group_.size());
    if (others.first < own.first) lower.swap(upper);
    message_ = merged(std::move(lower), upper);
  }
  const bool they_were_later =
      theirs.last != 0 && (ours.last == 0 || group_.butterfly().has_waited());
  Header{unanimous, ours.traced || theirs.traced, they_were_later ? theirs.last : ours.last}.put_in(
      message_);
}

void Round::merge_payloads(Payloads::Half lower, Payloads::Half upper) {
  if (upper.block.first < lower.block.first) std::swap(lower, upper);
  next_message_.resize(payloads_at_ + payloads_.length({lower.block.first, upper.block.end}));
  std::copy_n(message_.begin(), payloads_at_, next_message_.begin());
  payloads_.merge(lower, upper, next_message_.data() + payloads_at_);
  message_.swap(next_message_);
}

bool Round::unanimous() const { return Header::of(message_).unanimous; }

bool Round::is_traced() const { return Header::of(message_).traced; }

std::optional<int> Round::last_to_arrive() const {
  const int last = Header::of(message_).last;
  if (last == 0 || last > group_.size()) return std::nullopt;
  return last - 1;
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
