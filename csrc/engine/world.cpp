#include "engine/world.h"

#include <algorithm>
#include <cstdio>
#include <functional>
#include <iterator>
#include <utility>

#include "common/fork.h"
#include "common/text.h"
#include "trace/report.h"

namespace hvd {

using namespace std::chrono_literals;

constexpr int kFirstChannel = Courier::kChannel + 1;       // of the process sets'
constexpr int kChannelsOfSet = 2 * Membership::kChannels;  // its own, and then its pairs'
// How many removed engines a departure still speaks for. Its message has room for no more.
constexpr std::size_t kRememberedRemovals = 512;

World::World(std::shared_ptr<Transport> transport, std::vector<std::shared_ptr<Backend>> backends,
             const Settings& settings) {
  Transport& network = *transport;
  const auto report = [this](ContextId set, std::string_view name) { return status(set, name); };
  const auto open = std::bind_front(&World::open_parcel, this);
  // NOLINTNEXTLINE(modernize-make-shared): an aggregate whose members cannot be moved
  services_.reset(new Services{settings,
                               std::move(transport),
                               std::move(backends),
                               {settings.alarms, network.rank(), Control(network, report, open)}});
  is_forked_child();  // starts watching
  // Should this rank fail to add the global set, it has no partners to tell. Those that it would
  // have on one host stand in, and pass the news on.
  for (const Pairing::Step& step : Pairing(network.size()).steps(network.rank())) {
    partners_.insert(step.peer);
  }
}

ContextId World::context_ids() const {
  return (services_->transport->highest_channel() - kFirstChannel) / kChannelsOfSet;
}

std::shared_ptr<Engine> World::add_engine(ContextId context_id, std::vector<int> members,
                                          std::vector<int> hosts,
                                          std::shared_ptr<SharedMemory> memory) {
  const std::scoped_lock lock(mutex_);
  const ContextId first_channel = kFirstChannel + (context_id * kChannelsOfSet);
  const auto rank =
      static_cast<int>(std::ranges::find(members, services_->health.rank) - members.begin());
  const Membership membership{*services_->transport, static_cast<int>(first_channel),
                              std::move(members),    rank,
                              std::move(hosts),      std::move(memory)};
  return engines_[context_id] = std::make_shared<Engine>(context_id, membership, services_);
}

void World::remove_engine(Engine& engine) {
  engine.stop("its process set was removed.");
  const std::scoped_lock lock(mutex_);
  const auto remember = [&](const Engine& ended) {
    finished_rounds_[removed_.emplace_back(ended.context_id())] =
        ended.protocol().finished_rounds();
  };
  remember(engine);
  for (const auto& pair : engine.pairs().all()) remember(*pair);
  for (; removed_.size() > kRememberedRemovals; removed_.pop_front()) {
    finished_rounds_.erase(removed_.front());
  }
  engines_.erase(engine.context_id());
}

void World::attend() {
  for (const auto& engine : engines()) engine->attend();
}

void World::stop_timeline() {
  services_->timeline.stop();
  services_->forward_events();
}

void World::answer(std::string stacks) {
  std::unique_lock lock(mutex_);
  stacks_ = std::move(stacks);
  lock.unlock();
  services_->health.control.poll();
}

void World::stop() {
  for (const auto& engine : engines()) {
    engine->stop("Horovod has been shut down on this rank.");
    const std::scoped_lock lock(mutex_);
    finished_rounds_[engine->context_id()] = engine->protocol().finished_rounds();
    partners_.insert(engine->partners().begin(), engine->partners().end());
    engines_.erase(engine->context_id());
  }
  stop_timeline();
  // The report travels with the departures, and nobody waits for it. A collective in an exit
  // handler would wait for ever on a rank that is ending with sys.exit(1).
  if (!std::exchange(has_stopped_, true) && services_->settings.reports_at_end) {
    services_->health.control.post(Control::Parcel::kLedger, services_->meter.ledger().write());
  }
}

void World::leave() {
  Control& control = services_->health.control;
  control.leave(finished_rounds_, partners_);
  // A message may need its sender to call the transport again, and this rank may not for a long
  // time. But it may also need a receiver that is busy, and that one will hear at our exit.
  for (Backoff backoff; !control.delivered() && !control.failure() && backoff.waited() < 1s;)
    backoff.pause({});
}

std::vector<std::shared_ptr<Engine>> World::engines() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Engine>> all;
  for (const auto& [context_id, engine] : engines_) {
    all.push_back(engine);
    std::ranges::move(engine->pairs().all(), std::back_inserter(all));
  }
  return all;
}

Status World::status(ContextId set, std::string_view name) {
  constexpr std::size_t kShown = RequestQueue::kRemembered;
  constexpr std::size_t kLongestLabel = 1000;
  constexpr auto kTimeToAnnounce = 2s;  // a request may linger for one
  Status status;
  status.blocked = services_->health.deadlock.blocked();
  std::multimap<Clock::time_point, std::string> pending, finished;
  for (const auto& engine : engines()) {
    const RequestQueue& queue = engine->queue();
    for (const std::string_view sought : {name, kJoinName}) {
      const RequestPtr request = engine->context_id() == set ? queue.find(sought) : nullptr;
      if (!request) continue;
      status.has_it = true;
      status.is_new = Clock::now() - request->submitted < kTimeToAnnounce;
    }
    const RankContext context = engine->rank_context();
    const std::string among =
        context.is_global ? ""
                          : " (among " + ranks_text(context.members).substr(0, kLongestLabel) + ")";
    for (const RequestPtr& request : queue.oldest(kShown)) {
      pending.emplace(request->submitted, label(*request).substr(0, kLongestLabel) + among);
    }
    for (const RequestQueue::Trace& trace : queue.last_finished()) {
      finished.emplace(trace.submitted,
                       label(trace.name, trace.kind).substr(0, kLongestLabel) + among);
    }
  }
  while (pending.size() > kShown) pending.erase(std::prev(pending.end()));
  while (finished.size() > kShown) finished.erase(finished.begin());
  for (const auto& [submitted, text] : pending) status.pending.push_back(text);
  for (const auto& [submitted, text] : finished) status.finished.push_back(text);
  const std::scoped_lock lock(mutex_);
  if (!status.has_it) status.stacks = stacks_.substr(0, Courier::kLongestMessage / 4);
  return status;
}

void World::open_parcel(int sender, Control::Parcel kind, ByteView contents) {
  if (kind == Control::Parcel::kEvents) {
    return timeline().add_events({reinterpret_cast<const char*>(contents.data()), contents.size()});
  }
  last_ledgers_[sender] = Ledger::read(contents, transport().size());
  if (std::ssize(last_ledgers_) < transport().size()) return;
  std::vector<Ledger> ledgers;
  ledgers.reserve(last_ledgers_.size());
  for (auto& [rank, ledger] : last_ledgers_) ledgers.push_back(std::move(ledger));
  const Report report = Report::of(ledgers);
  // A script may call `init`, and then do all its work in torch.distributed's world.
  if (!report.tensors.empty()) std::fprintf(stderr, "%s\n", report.text().c_str());
}

}  // namespace hvd
