// What runs collectives once they are matched. An implementation is a folder beside this file.
#pragma once

#include <memory>
#include <span>

#include "collectives/group/group.h"
#include "request/task.h"

namespace hvd {

// A back end's part in one process set. For one thread at a time.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Returns when the results are there.
  // All members run the same tasks in the same order, and wait only through the group's waiter.
  // A request's own failure goes in its `error`, on all members alike. An exception closes the set.
  virtual void run(std::span<const Task> tasks) = 0;

  // Ends all work, in a bounded time whatever the peers do. False if some memory may still be
  // touched.
  virtual bool abort() = 0;
};

// One for the whole world. Thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  // Must answer alike on all ranks. A task goes to the first back end that supports it.
  virtual bool supports(const Signature& signature) const = 0;

  // Called on every member as a set is made. Set-up that waits for them belongs in the first `run`,
  // where waits are watched and can be interrupted.
  virtual std::unique_ptr<Communicator> open(Group& group) = 0;
};

}  // namespace hvd
