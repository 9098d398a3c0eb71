// Many ranks that abort, stall and leave. None but the asker of a stall report talks to all.
#include <algorithm>
#include <barrier>
#include <cmath>
#include <latch>
#include <numeric>
#include <set>
#include <thread>

#include "backends/native/native.h"
#include "engine/world.h"
#include "tests.h"
#include "threaded_transport.h"

namespace hvd::tests {
namespace {

using namespace std::chrono_literals;

// Notes the peers that a rank sends to, and fails on demand.
class Observed final : public Transport {
 public:
  explicit Observed(std::shared_ptr<Transport> inner)
      : Transport(inner->rank(), inner->size()), inner_(std::move(inner)) {}

  int highest_channel() const override { return inner_->highest_channel(); }
  Token send(int channel, int peer, ByteView data) override {
    peers.insert(peer);
    return working().send(channel, peer, data);
  }
  Token receive(int channel, int peer, ByteSpan data) override {
    return working().receive(channel, peer, data);
  }
  std::optional<Token> receive_from_any(int channel, ByteSpan data) override {
    return working().receive_from_any(channel, data);
  }
  bool test(Token& transfer) override { return working().test(transfer); }
  bool abandon(Token& transfer, bool may_cancel) override {
    return working().abandon(transfer, may_cancel);
  }
  void abort(int status) override { inner_->abort(status); }

  std::set<int> peers;
  bool failing = false;

 private:
  Transport& working() {
    if (failing) throw Failure(ErrorKind::kPeerLost, "the link is down");
    return *inner_;
  }

  std::shared_ptr<Transport> inner_;
};

std::vector<int> ranks_below(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

struct Rank {
  Rank(std::shared_ptr<Transport> inner, Seconds stall_shutdown)
      : transport(std::make_shared<Observed>(std::move(inner))),
        world(transport, {native_backend()},
              {.tuning = {}, .alarms = {stall_shutdown, stall_shutdown, false}}) {}

  std::shared_ptr<Engine> add(ContextId id, const std::vector<int>& members) {
    return world.add_engine(id, members, members, nullptr);
  }

  void leave() {
    world.stop();
    world.leave();
  }

  const std::shared_ptr<Observed> transport;
  World world;
};

std::optional<Failure> barrier(Engine& engine) {
  const auto request = std::make_shared<Request>();
  request->signature.kind = Kind::kBarrier;
  engine.submit(request);
  engine.wait(*request, [] {});
  return request->error;
}

// Runs `work` on each rank, has all leave, and returns how many peers each has sent to.
template <class Work>
std::vector<std::size_t> job(int size, Seconds stall_shutdown, Work work) {
  std::vector<std::size_t> peers(size);
  std::vector<std::jthread> threads;
  for (const auto& transport : threaded_transports(size)) {
    threads.emplace_back([&, transport] {
      Rank rank(transport, stall_shutdown);
      work(rank, transport->rank());
      rank.leave();
      Control& control = rank.world.health().control;
      while (!control.all_have_left()) std::this_thread::sleep_for(1ms);
      check(control.remaining() == std::vector{transport->rank()});
      check(!transport->receive_from_any(Courier::kChannel, {}));  // all has been received
      peers[transport->rank()] = rank.transport->peers.size();
    });
  }
  threads.clear();
  return peers;
}

void a_departure_reaches_all_over_few_links(int size) {
  const int early = size / 3;
  // With no stall time, nobody asks about a deadlock either.
  const auto peers = job(size, Seconds(INFINITY), [&](Rank& rank, int number) {
    const auto engine = rank.add(0, ranks_below(size));
    check(!barrier(*engine));
    if (number == early) return;
    const std::string why = barrier(*engine).value().what();
    check(why.find("shut down on rank " + std::to_string(early) + ",") != std::string::npos);
  });
  check(std::ranges::max(peers) <= Pairing(size).link_count());
}

// Between the members, the tree leads through ranks that do not poll.
void busy_outsiders_hold_up_no_departure() {
  const std::vector members{3, 4, 9, 14, 15};
  std::latch heard(std::ssize(members));
  job(16, Seconds(INFINITY), [&](Rank& rank, int number) {
    if (std::ranges::binary_search(members, number)) {
      const auto engine = rank.add(1, members);
      if (number == members.back()) {
        rank.leave();
      } else {
        check(barrier(*engine).value().kind() == ErrorKind::kPeerLost);
      }
      heard.count_down();
    }
    heard.wait();
  });
}

void only_the_lowest_waiting_rank_asks() {
  constexpr int kSize = 24;
  std::barrier together(kSize);
  const auto peers = job(kSize, 100ms, [&](Rank& rank, int number) {
    const auto engine = rank.add(0, ranks_below(kSize));
    together.arrive_and_wait();
    if (number != 2 && number != kSize - 1) check(barrier(*engine)->kind() == ErrorKind::kTimeout);
    together.arrive_and_wait();
  });
  // One, unless its thread was held up beyond the turn of the next.
  const auto many = [](std::size_t count) { return count > kSize / 2; };
  const auto askers = std::ranges::count_if(peers, many);
  check(1 <= askers && askers <= 3);
}

void a_failed_transport_throws_nowhere() {
  Rank rank(threaded_transports(2)[0], 1h);
  const auto engine = rank.add(0, {0, 1});
  rank.transport->failing = true;
  check(barrier(*engine).value().kind() == ErrorKind::kPeerLost);
  rank.leave();
  check(!rank.world.health().control.all_have_left() && rank.world.health().control.failure());
}

}  // namespace

void test_leaving() {
  for (const int size : {2, 3, 7, 16, 45}) a_departure_reaches_all_over_few_links(size);
  busy_outsiders_hold_up_no_departure();
  only_the_lowest_waiting_rank_asks();
  a_failed_transport_throws_nowhere();
}

}  // namespace hvd::tests
