#include "transport/tcp/switchboard.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <span>
#include <system_error>
#include <utility>

#include "common/fork.h"

namespace hvd::tcp {
namespace {

using namespace std::chrono_literals;

// A rank shows its pass at once, and calls again if it is dropped. So strangers can take no more
// than this many descriptors, and only for this long. With less of either, a crowd of callers or a
// slow network would keep ranks redialling.
constexpr std::size_t kMostStrangers = 64;
constexpr auto kProofTime = 5s;
// Sooner, and a refused rank floods its peer; later, and a first exchange waits for it.
constexpr auto kRedialDelay = 20ms;

// In a time that does not tell how much of a guess was right.
bool same(const Pass& one, const Pass& other) {
  std::byte difference{};
  for (std::size_t i = 0; i < one.size(); ++i) difference |= one[i] ^ other[i];
  return difference == std::byte{};
}

}  // namespace

Switchboard::Switchboard(int rank, Socket listener, std::vector<Line> lines, Seconds silence,
                         Watch& watch, Handover handover)
    : rank_(rank),
      size_(static_cast<int>(lines.size()) - 2),
      lines_(std::move(lines)),
      silence_(silence),
      watch_(watch),
      handover_(std::move(handover)),
      listener_(std::move(listener)),
      states_(lines_.size()) {
  is_forked_child();  // starts watching
  if (size_ == 1) return;
  request(size_);
  thread_ = std::thread([this] { serve(); });
}

void Switchboard::request(int peer) {
  const std::scoped_lock lock(mutex_);
  requests_.push_back(peer);
  eventfd_write(wakeup_.descriptor(), 1);
}

void Switchboard::close() {
  if (closing_.exchange(true)) return;
  if (thread_.joinable() && is_forked_child()) {
    thread_.detach();
  } else if (thread_.joinable()) {
    eventfd_write(wakeup_.descriptor(), 1);
    thread_.join();
  }
  listener_ = {};
  outgoing_.clear();
  incoming_.clear();
}

void Switchboard::serve() {
  while (!closing_) {
    watch_.listen();
    start_calls();
    accept_calls();
    incoming_.remove_if([&](Call& call) { return advance_incoming(call); });
    outgoing_.remove_if([&](Call& call) { return advance_outgoing(call); });
    await_events();
  }
}

void Switchboard::await_events() {
  std::vector<pollfd> descriptors{{wakeup_.descriptor(), POLLIN, 0},
                                  {listener_.descriptor(), POLLIN, 0}};
  watch_.add_descriptors(descriptors);
  Clock::time_point due = Clock::time_point::max();
  for (const Call& call : incoming_) {
    descriptors.push_back({call.socket.descriptor(), POLLIN, 0});
    due = std::min(due, call.due);
  }
  for (const Call& call : outgoing_) {
    const short awaited = call.has_greeted ? POLLIN : POLLOUT;
    descriptors.push_back({call.socket.descriptor(), awaited, 0});
    if (!call.socket) due = std::min(due, call.due);
  }
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(due - Clock::now());
  const int timeout =
      due == Clock::time_point::max() ? -1 : static_cast<int>(std::max(left, 0ms).count());
  poll(descriptors.data(), descriptors.size(), timeout);
  eventfd_t count = 0;
  eventfd_read(wakeup_.descriptor(), &count);
}

void Switchboard::start_calls() {
  const std::scoped_lock lock(mutex_);
  for (const int line : std::exchange(requests_, {})) {
    if (states_[line] != State::kIdle) continue;
    states_[line] = State::kCalling;
    outgoing_.push_back({line, Clock::now()});
  }
}

void Switchboard::accept_calls() {
  try {
    // No more at a time, so that each is heard once before it can be dropped.
    for (std::size_t count = 0; count < kMostStrangers; ++count) {
      Socket socket = listener_.accept(silence_);
      if (!socket) return;
      if (incoming_.size() == kMostStrangers) incoming_.pop_front();
      incoming_.push_back({-1, Clock::now() + kProofTime, 0, std::move(socket)});
    }
  } catch (const std::system_error&) {  // out of descriptors, for the moment
    std::this_thread::sleep_for(kRedialDelay);
  }
}

bool Switchboard::advance_outgoing(Call& call) {
  if (states_[call.line] == State::kOpen) return true;
  if (!call.socket && Clock::now() < call.due) return false;
  try {
    if (!call.socket) call.socket = Socket::dial(lines_[call.line].endpoint, silence_);
    call.has_greeted = call.has_greeted || greet(call, call.line);
    if (!call.has_greeted || !hear(call)) return false;
    if (same(call.heard.pass, lines_[call.line].expected)) {
      open(call.line, std::move(call.socket));
      return true;
    }
  } catch (const std::system_error& error) {
    if (const int code = error.code().value(); code != ECONNRESET && code != EPIPE) {
      watch_.suspect({peer_of(call.line), code});
      return true;
    }
  }
  // The peer prefers its own call, or has too many strangers. If that lasts, it is not the peer.
  if (call.refusals * kRedialDelay > silence_) {
    watch_.suspect({peer_of(call.line), EACCES});
    return true;
  }
  call = {call.line, Clock::now() + kRedialDelay, call.refusals + 1};
  return false;
}

bool Switchboard::advance_incoming(Call& call) {
  try {
    if (!hear(call)) return Clock::now() >= call.due;
    if (call.heard.line >= lines_.size()) return true;
    const auto line = static_cast<int>(call.heard.line);
    const bool is_free =
        states_[line] == State::kIdle || (states_[line] == State::kCalling && line < rank_);
    if (is_free && same(call.heard.pass, lines_[line].expected) && greet(call, line))
      open(line, std::move(call.socket));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): a rank would call again
  }
  return true;
}

// Whether the whole greeting is here.
bool Switchboard::hear(Call& call) {
  const ByteSpan greeting = std::as_writable_bytes(std::span(&call.heard, 1));
  call.bytes_heard += call.socket.read(greeting.subspan(call.bytes_heard));
  return call.bytes_heard == greeting.size();
}

// False while the socket is connecting. Once it has, it has room for all of a greeting.
bool Switchboard::greet(const Call& call, int line) const {
  const Greeting greeting{static_cast<std::uint32_t>(line < size_ ? rank_ : size_ + 1),
                          lines_[line].shown};
  return call.socket.write(std::as_bytes(std::span(&greeting, 1))) != 0;
}

void Switchboard::open(int line, Socket socket) {
  states_[line] = State::kOpen;
  if (line < size_) {
    socket.tolerate_slow_reader();
    handover_(line, std::move(socket));
  } else {
    watch_.add(peer_of(line), std::move(socket));
  }
}

int Switchboard::peer_of(int line) const {
  if (line < size_) return line;
  return (rank_ + (line == size_ ? 1 : size_ - 1)) % size_;
}

}  // namespace hvd::tcp
