#include "transport/tcp/connection.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <span>
#include <system_error>
#include <utility>

namespace hvd::tcp {
namespace {

using namespace std::chrono_literals;

// A probe cannot know whether anything is behind a large message, so it leaves that this long for
// its receive. Sooner, and it would copy aside all that a faster sender has; later, and news of a
// departure waits behind it.
constexpr auto kPatience = 10ms;

void require(bool is_well_formed) {
  if (!is_well_formed) throw std::system_error(EPROTO, std::generic_category());
}

// `find` need not give the oldest.
template <class Map>
auto first_of(Map& map, int channel) {
  const auto found = map.lower_bound(channel);
  return found != map.end() && found->first == channel ? found : map.end();
}

}  // namespace

template <class Work>
void Connection::attempt(Work work) {
  if (error_ != 0) return;
  try {
    work();
  } catch (const std::system_error& error) {
    error_ = error.code().value();
    socket_ = {};
  }
}

void Connection::attach(Socket socket) {
  socket_ = std::move(socket);
  attempt([&] { write(); });
}

void Connection::start(Operation& operation) {
  if (!operation.receives) {
    const Header header{operation.channel, static_cast<std::int32_t>(operation.data.size())};
    outbox_.push_back({header, &operation, operation.data});
    if (outbox_.size() == 1) attempt([&] { write(); });
  } else if (const auto early = first_of(early_, operation.channel); early != early_.end()) {
    take_early(operation, early);
  } else {
    receives_.emplace(operation.channel, &operation);
  }
}

void Connection::take_early(Operation& receive, std::multimap<int, Bytes>::iterator early) {
  const Bytes& message = early->second;
  if (message.size() > receive.data.size()) return attempt([] { require(false); });
  const bool is_arriving = !rest_.empty() && &rest_.back() == &message.back();
  const std::size_t arrived = message.size() - (is_arriving ? rest_.size() : 0);
  std::memcpy(receive.data.data(), message.data(), arrived);
  if (is_arriving) {
    rest_ = receive.data.subspan(arrived, rest_.size());
    filling_ = &receive;
  }
  receive.done = !is_arriving;
  early_.erase(early);
}

void Connection::abandon(Operation& operation) {
  if (filling_ == &operation) {
    unwanted_.resize(rest_.size());
    rest_ = unwanted_;
    filling_ = nullptr;
  }
  std::erase_if(receives_, [&](const auto& entry) { return entry.second == &operation; });
  const auto sent = std::ranges::find(outbox_, &operation, &Outgoing::operation);
  if (sent == outbox_.end()) return;
  if (sent->header_sent == 0) {
    outbox_.erase(sent);
  } else {
    sent->kept.assign(sent->rest.begin(), sent->rest.end());
    sent->rest = sent->kept;
    sent->operation = nullptr;
  }
}

void Connection::advance(const Operation* awaited) {
  const auto is_waiting = [&] { return awaited != nullptr && awaited->receives && !awaited->done; };
  attempt([&] { read(false, [&](const Header&) { return is_waiting(); }); });
  attempt([&] { write(); });
}

bool Connection::probe(int channel) {
  const auto may_set_aside = [&](const Header& header) {
    if (header.channel == channel || std::cmp_less(header.length, staged().size())) return true;
    if (!parked_since_) parked_since_ = Clock::now();
    return Clock::now() - *parked_since_ > kPatience;
  };
  attempt([&] { read(true, may_set_aside); });
  attempt([&] { write(); });
  return early_.contains(channel);
}

void Connection::say_goodbye() { outbox_.push_back({{0, 0}, nullptr, {}}); }

void Connection::write() {
  while (has_unsent()) {
    Outgoing& next = outbox_.front();
    const ByteView header = std::as_bytes(std::span(&next.header, 1)).subspan(next.header_sent);
    const std::size_t sent = socket_.write(header, next.rest);
    const std::size_t of_header = std::min(sent, header.size());
    next.header_sent += of_header;
    next.rest = next.rest.subspan(sent - of_header);
    if (of_header < header.size() || !next.rest.empty()) return;
    if (next.operation != nullptr) next.operation->done = true;
    outbox_.pop_front();
  }
}

template <class MaySetAside>
void Connection::read(bool probes, const MaySetAside& may_set_aside) {
  while (socket_ && finish_message() && (probes || !receives_.empty())) {
    const std::optional<Header> header = next_header();
    if (!header) return;
    if (const auto receive = first_of(receives_, header->channel); receive != receives_.end()) {
      begin_message(*header, receive->second);
      receives_.erase(receive);
    } else if (may_set_aside(*header)) {
      begin_message(*header, nullptr);
    } else {
      return;
    }
  }
}

// It stays the next until its message begins.
std::optional<Connection::Header> Connection::next_header() {
  if (staged().size() < sizeof(Header)) {
    std::memmove(staging_.data(), staged().data(), staged().size());
    filled_ -= std::exchange(consumed_, 0);
    filled_ += socket_.read(ByteSpan(staging_).subspan(filled_));
    if (filled_ < sizeof(Header)) return std::nullopt;
  }
  Header header{};
  std::memcpy(&header, staged().data(), sizeof header);
  require(header.channel >= 0 && header.length >= 0);
  if (header.length != 0) return header;
  has_heard_goodbye_ = true;
  throw std::system_error(ECONNRESET, std::generic_category());
}

void Connection::begin_message(const Header& header, Operation* receive) {
  if (receive != nullptr) {
    require(std::cmp_less_equal(header.length, receive->data.size()));
    rest_ = receive->data.first(header.length);
  } else {
    rest_ = early_.emplace(header.channel, Bytes(header.length))->second;
  }
  filling_ = receive;
  consumed_ += sizeof header;
  parked_since_.reset();
}

// Whether all of the message that has begun is here.
bool Connection::finish_message() {
  if (rest_.empty()) return true;
  const std::size_t copied = std::min(rest_.size(), staged().size());
  std::memcpy(rest_.data(), staged().data(), copied);
  consumed_ += copied;
  rest_ = rest_.subspan(copied);
  if (!rest_.empty()) rest_ = rest_.subspan(socket_.read(rest_));
  if (!rest_.empty()) return false;
  if (filling_ != nullptr) std::exchange(filling_, nullptr)->done = true;
  unwanted_ = Bytes();
  return true;
}

}  // namespace hvd::tcp
