// Noticing that a rank is lost, even one that this rank never talks to.
//
// Each rank keeps an idle connection to the next, which makes a ring. The kernel closes it when a
// process dies, and probes it for a host that falls silent. Whoever sees it fail tells both
// neighbours, who pass the news on. A rank that is busy or stopped still has a kernel that answers.
// The data connections would not do: ranks of one host may have none, and a time limit there would
// take a slow reader for a dead one. Heartbeats would cost CPU, and do the same to a stopped rank.
//
// Cost: two sockets a rank, and up to n/2 hops for the news.
#pragma once

#include <poll.h>

#include <atomic>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <vector>

#include "common/waiter.h"
#include "transport/tcp/socket.h"

namespace hvd::tcp {

// Thread-safe.
class Watch {
 public:
  struct Loss {
    std::int32_t rank;
    std::int32_t error;  // an errno
  };

  void add(int neighbour, Socket socket);
  void add_descriptors(std::vector<pollfd>& descriptors);
  // Takes in what the neighbours have to say.
  void listen();

  // Some other connection has failed. That may be because its rank gave up on a third.
  void suspect(Loss loss);
  // The first loss, from a moment after it was noticed.
  std::optional<Loss> loss();

  // This rank's end is no loss.
  void say_goodbye();
  void close();

 private:
  struct Neighbour {
    int rank;
    Socket socket;
    Loss news{};
    std::size_t bytes_read = 0;
  };

  bool hear(Neighbour& neighbour);
  void note(Loss loss);
  void confirm(Loss loss);

  std::mutex mutex_;
  std::list<Neighbour> neighbours_;
  std::atomic<bool> has_noticed_ = false;
  Clock::time_point noticed_;
  Loss loss_{};
  bool is_confirmed_ = false;
};

}  // namespace hvd::tcp
