#include "engine/world.h"

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <utility>

#include "common/fork.h"
#include "common/text.h"

namespace hvd {

using namespace std::chrono_literals;

World::World(mpi::Handle comm, int rank, int size, const Settings& settings)
    : comm_(comm),
      // NOLINTNEXTLINE(modernize-make-shared): an aggregate whose members cannot be moved
      services_(new Services{settings, rank,
                             Control(comm, rank, size, [this](Serial set, std::string_view name) {
                               return answer(set, name);
                             })}) {
  is_forked_child();  // starts watching
}

std::shared_ptr<Engine> World::add_engine(Serial serial, std::vector<int> members,
                                          std::vector<int> hosts,
                                          std::shared_ptr<SharedMemory> memory) {
  const std::scoped_lock lock(mutex_);
  const Serial first_tag = Control::kTag + 1 + (serial * Membership::kTags);
  if (engines_.size() >= kMostProcessSets ||
      std::cmp_greater(first_tag + Membership::kTags, mpi::highest_tag())) {
    throw std::invalid_argument(explain("add_process_set", services_->rank,
                                        std::to_string(engines_.size()) + " sets exist and " +
                                            std::to_string(serial) + " have existed. Reuse them."));
  }
  const auto rank = static_cast<int>(std::ranges::find(members, services_->rank) - members.begin());
  const Membership membership{comm_,
                              static_cast<int>(first_tag),
                              std::move(members),
                              rank,
                              std::move(hosts),
                              std::move(memory)};
  return engines_[serial] = std::make_shared<Engine>(serial, membership, services_);
}

void World::remove_engine(Engine& engine) {
  engine.stop("its process set was removed.");
  const std::scoped_lock lock(mutex_);
  engines_.erase(engine.serial());
}

void World::stop() {
  for (const auto& engine : engines()) {
    engine->stop("Horovod has been shut down on this rank.");
    const std::scoped_lock lock(mutex_);
    finished_rounds_[engine->serial()] = engine->protocol().finished_rounds();
    engines_.erase(engine->serial());
  }
  services_->timeline.stop();
}

void World::say_goodbye() {
  Control& control = services_->control;
  control.say_goodbye(finished_rounds_);
  // A message may need its sender to call MPI again, and this rank may not for a long time. But
  // it may also need a receiver that is busy, and that one will hear at our exit.
  for (Backoff backoff; !control.delivered() && backoff.waited() < 1s;) backoff.pause({});
}

std::vector<std::shared_ptr<Engine>> World::engines() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Engine>> all;
  all.reserve(engines_.size());
  for (const auto& [serial, engine] : engines_) all.push_back(engine);
  return all;
}

Answer World::answer(Serial set, std::string_view name) {
  constexpr std::size_t kShown = Ledger::kRemembered;
  constexpr std::size_t kLongestLabel = 1000;
  Answer answer;
  answer.blocked = services_->deadlock.blocked();
  std::multimap<Clock::time_point, std::string> pending, finished;
  for (const auto& engine : engines()) {
    const Ledger& ledger = engine->ledger();
    if (engine->serial() == set) {
      answer.has_it = ledger.find(name) || ledger.find(kJoinName);
      answer.stalled = engine->stalls().will_report();
    }
    const Seat seat = engine->seat();
    const std::string among =
        seat.is_global ? "" : " (among " + ranks_text(seat.members).substr(0, kLongestLabel) + ")";
    for (const RequestPtr& request : ledger.oldest(kShown)) {
      pending.emplace(request->submitted, label(*request).substr(0, kLongestLabel) + among);
    }
    for (const Ledger::Trace& trace : ledger.last_finished()) {
      finished.emplace(trace.submitted,
                       label(trace.name, trace.kind).substr(0, kLongestLabel) + among);
    }
  }
  while (pending.size() > kShown) pending.erase(std::prev(pending.end()));
  while (finished.size() > kShown) finished.erase(finished.begin());
  for (const auto& [submitted, text] : pending) answer.pending.push_back(text);
  for (const auto& [submitted, text] : finished) answer.finished.push_back(text);
  return answer;
}

}  // namespace hvd
