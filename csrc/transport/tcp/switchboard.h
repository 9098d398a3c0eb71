// Making connections, and letting in only the job's own.
//
// The caller shows a pass, and the answerer another. Each is derived from the job's secret, and
// opens one line once. Until then a connection gets nothing but room for its pass. If two ranks
// call each other at once, the lower one's call stands.
// Python makes the passes. A challenge and a response would need cryptography here, and add nothing
// while the traffic is not encrypted.
//
// It has a thread, so that a busy rank still answers and passes on the watch's news. That thread
// sleeps in `poll`.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "transport/tcp/socket.h"
#include "transport/tcp/watch.h"

namespace hvd::tcp {

using Pass = std::array<std::byte, 32>;

// A connection that may be made. A world of n ranks has n + 2: one for the data of each peer, and
// the watch's to the next rank and from the previous.
struct Line {
  Endpoint endpoint;
  Pass shown, expected;
};

class Switchboard {
 public:
  // Called on the switchboard's thread.
  using Handover = std::function<void(int peer, Socket socket)>;

  Switchboard(int rank, Socket listener, std::vector<Line> lines, Seconds silence, Watch& watch,
              Handover handover);
  Switchboard(const Switchboard&) = delete;
  Switchboard& operator=(const Switchboard&) = delete;
  ~Switchboard() { close(); }

  // Has the line to `peer` opened, unless it is. If it cannot be, the watch is told.
  void request(int peer);
  void close();

  const Endpoint& endpoint(int peer) const { return lines_[peer].endpoint; }

 private:
  enum class State : std::uint8_t { kIdle, kCalling, kOpen };

  struct Greeting {
    std::uint32_t line;  // as its receiver numbers it
    Pass pass;
  };

  struct Call {
    int line = -1;          // unknown for one that has come in
    Clock::time_point due;  // when to drop one that has come in, or to dial one with no socket
    int refusals = 0;
    Socket socket{};
    bool has_greeted = false;
    Greeting heard{};
    std::size_t bytes_heard = 0;
  };

  void serve();
  void await_events();
  void start_calls();
  void accept_calls();
  // These return whether the call is over.
  bool advance_outgoing(Call& call);
  bool advance_incoming(Call& call);
  static bool hear(Call& call);
  bool greet(const Call& call, int line) const;
  void open(int line, Socket socket);
  int peer_of(int line) const;

  const int rank_, size_;
  const std::vector<Line> lines_;
  const Seconds silence_;
  Watch& watch_;
  const Handover handover_;

  // The thread's own:
  Socket listener_;
  std::vector<State> states_;
  std::list<Call> outgoing_, incoming_;

  std::mutex mutex_;
  std::vector<int> requests_;
  Socket wakeup_ = Socket::event();
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace hvd::tcp
