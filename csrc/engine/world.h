// All that one `init` creates: the engines, and what they share.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/engine.h"
#include "engine/services.h"

namespace hvd {

class World {
 public:
  static constexpr std::size_t kMostProcessSets = 2048;

  // All of hvd's messages travel on `comm`, told apart by tag. A process set therefore costs no
  // blocking MPI call to create, and none of MPI's limited supply of communicators.
  World(mpi::Handle comm, int rank, int size, const Settings& settings);
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  Services& services() { return *services_; }

  // `members` are ascending global ranks, and `hosts` and `memory` are as in Membership.
  std::shared_ptr<Engine> add_engine(ContextId context_id, std::vector<int> members,
                                     std::vector<int> hosts, std::shared_ptr<SharedMemory> memory);
  void remove_engine(Engine& engine);

  void stop();
  // After `stop`: tells the others, which fails only the work that this rank had not finished.
  void leave();

 private:
  std::vector<std::shared_ptr<Engine>> engines();
  Status status(ContextId set, std::string_view name);

  mpi::Handle comm_;
  std::shared_ptr<Services> services_;
  std::mutex mutex_;
  std::map<ContextId, std::shared_ptr<Engine>> engines_;
  std::map<ContextId, std::uint64_t> finished_rounds_;  // of the engines that `stop` ended
};

}  // namespace hvd
