// A long send completes only when it is received, and its memory is read only then. That is the
// least that a transport promises, so a buffer that is reused or freed too early shows.
#include "threaded_transport.h"

#include <algorithm>
#include <climits>
#include <list>
#include <mutex>

#include "tests.h"

namespace hvd::tests {
namespace {

constexpr std::size_t kEagerBytes = 256;

struct Envelope {
  int from, to, channel;
  bool operator==(const Envelope&) const = default;
};
struct Send {
  Envelope envelope;
  ByteView data;
  Bytes copy;
  bool* done;
};
struct Receive {
  Envelope envelope;
  ByteSpan data;
  bool* done;
};

struct Network {
  ~Network() { check(receives.empty()); }

  bool* new_flag(bool done) { return &flags.emplace_back(done); }

  void deliver(std::list<Send>::iterator send, ByteSpan into) {
    check(send->data.size() <= into.size());
    std::ranges::copy(send->data, into.begin());
    *send->done = true;
    sends.erase(send);
  }

  std::mutex mutex;
  std::list<Send> sends;
  std::list<Receive> receives;
  std::list<bool> flags;  // what tokens point to
};

class ThreadedTransport final : public Transport {
 public:
  ThreadedTransport(std::shared_ptr<Network> network, int rank, int size)
      : Transport(rank, size), net_(std::move(network)) {}

  int highest_channel() const override { return INT_MAX; }

  Token send(int channel, int peer, ByteView data) override {
    const std::scoped_lock lock(net_->mutex);
    const Envelope envelope{rank(), peer, channel};
    bool* const done = net_->new_flag(data.size() <= kEagerBytes);
    Send& sent = net_->sends.emplace_back(Send{envelope, data, {}, done});
    if (*done) sent.data = sent.copy = Bytes(data.begin(), data.end());
    const auto posted = std::ranges::find(net_->receives, envelope, &Receive::envelope);
    if (posted != net_->receives.end()) {
      net_->deliver(std::prev(net_->sends.end()), posted->data);
      *posted->done = true;
      net_->receives.erase(posted);
    }
    return reinterpret_cast<Token>(done);
  }

  Token receive(int channel, int peer, ByteSpan data) override {
    const std::scoped_lock lock(net_->mutex);
    const Envelope envelope{peer, rank(), channel};
    const auto sent = std::ranges::find(net_->sends, envelope, &Send::envelope);
    bool* const done = net_->new_flag(sent != net_->sends.end());
    if (*done) {
      net_->deliver(sent, data);
    } else {
      net_->receives.push_back({envelope, data, done});
    }
    return reinterpret_cast<Token>(done);
  }

  std::optional<Token> receive_from_any(int channel, ByteSpan data) override {
    const std::scoped_lock lock(net_->mutex);
    const auto sent = std::ranges::find_if(net_->sends, [&](const Send& candidate) {
      return candidate.envelope == Envelope{candidate.envelope.from, rank(), channel};
    });
    if (sent == net_->sends.end()) return std::nullopt;
    net_->deliver(sent, data);
    return reinterpret_cast<Token>(net_->new_flag(true));
  }

  bool test(Token& transfer) override {
    const std::scoped_lock lock(net_->mutex);
    return *reinterpret_cast<bool*>(transfer);
  }

  bool abandon(Token& token, bool may_cancel) override {
    if (!may_cancel) return test(token);
    const std::scoped_lock lock(net_->mutex);
    auto* const done = reinterpret_cast<bool*>(token);
    net_->receives.remove_if([&](const Receive& posted) { return posted.done == done; });
    return *done = true;
  }

  void abort(int) override { check(false); }

 private:
  std::shared_ptr<Network> net_;
};

}  // namespace

std::vector<std::shared_ptr<Transport>> threaded_transports(int size) {
  const auto network = std::make_shared<Network>();
  std::vector<std::shared_ptr<Transport>> transports;
  for (int rank = 0; rank < size; ++rank) {
    transports.push_back(std::make_shared<ThreadedTransport>(network, rank, size));
  }
  return transports;
}

}  // namespace hvd::tests
