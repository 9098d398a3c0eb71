// All that one `init` creates: the engines, and what they share.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/services.h"

namespace hvd {

class World {
 public:
  // That a rank may belong to: its departure lists them all in one message.
  static constexpr std::size_t kMostProcessSets = 2048;

  // The last of `backends` must support every request.
  World(std::shared_ptr<Transport> transport, std::vector<std::shared_ptr<Backend>> backends,
        const Settings& settings);
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  Health& health() { return services_->health; }
  Transport& transport() { return *services_->transport; }
  Timeline& timeline() { return services_->timeline; }
  Meter& meter() { return services_->meter; }

  // Rank 0 has the last events of all ranks once their parcels balance.
  void stop_timeline();

  // Answers the questions behind stall reports, for a rank that may be waiting for nothing.
  // `stacks` says where its threads are.
  void answer(std::string stacks);

  // How many context ids the transport has channels for.
  ContextId context_ids() const;

  // `members`, `hosts` and `memory` are as in Membership. The caller checks the two limits above,
  // since all ranks must refuse a set together.
  std::shared_ptr<Engine> add_engine(ContextId context_id, std::vector<int> members,
                                     std::vector<int> hosts, std::shared_ptr<SharedMemory> memory);
  // Other members may still be finishing what this rank has finished.
  void remove_engine(Engine& engine);

  // Engine::attend, in every set.
  void attend();

  void stop();
  // After `stop`: tells the others, which fails only the work that this rank had not finished.
  void leave();

 private:
  std::vector<std::shared_ptr<Engine>> engines();  // with those of their pairs
  Status status(ContextId set, std::string_view name);
  void open_parcel(int sender, Control::Parcel kind, ByteView contents);

  std::shared_ptr<Services> services_;
  std::mutex mutex_;
  std::map<ContextId, std::shared_ptr<Engine>> engines_;
  std::map<ContextId, std::uint64_t> finished_rounds_;  // of the engines that have ended
  std::deque<ContextId> removed_;                       // among those, the oldest first
  std::set<int> partners_;                              // in any of those
  std::string stacks_;
  bool has_stopped_ = false;
  std::map<int, Ledger> last_ledgers_;  // on rank 0, by rank. Guarded by the control's mutex
};

}  // namespace hvd
