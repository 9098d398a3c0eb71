// A message is a broadcast in the *pair* of its sender and its receiver: a set of two with an
// engine of its own, and so with all the checks, reports and back ends of any other. Each end makes
// that engine at its first message, without a word to the other. So a pair has no shared memory.
//
// A protocol for messages alone would need its own matching, errors, stall reports and GPU paths.
// The price is a round for each message, and a thread for each peer of an asynchronous one.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/services.h"

namespace hvd {

class Engine;

// This rank's pairs within one process set. Thread-safe.
class Pairs {
 public:
  // In a whole world: a rank's departure lists them all in one message.
  static constexpr std::size_t kMost = 1024;

  Pairs(const Engine& set, int first_channel, std::shared_ptr<Services> services)
      : set_(set), first_channel_(first_channel), services_(std::move(services)) {}

  // `peer` is a global rank. Throws unless it is another member's.
  std::shared_ptr<Engine> with(int peer);
  std::vector<std::shared_ptr<Engine>> all() const;

  // Refuses later pairs too.
  void stop(const std::string& reason);

 private:
  const Engine& set_;
  const int first_channel_;  // the same for all, since no two have the same peer
  const std::shared_ptr<Services> services_;
  mutable std::mutex mutex_;
  std::map<int, std::shared_ptr<Engine>> engines_;
  std::optional<std::string> stop_reason_;
};

}  // namespace hvd
