#include "engine/pairs.h"

#include <algorithm>
#include <stdexcept>

#include "common/text.h"
#include "engine/engine.h"

namespace hvd {

std::shared_ptr<Engine> Pairs::with(int peer) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = engines_.find(peer); found != engines_.end()) return found->second;
  const RankContext context = set_.rank_context();
  if (stop_reason_) {
    throw Failure(ErrorKind::kShutDown, context.explain(Kind::kMessage, *stop_reason_));
  }
  if (peer == context.rank || !context.has_member(peer)) {
    throw std::invalid_argument(
        context.explain(Kind::kMessage, "the peer is " + std::to_string(peer) +
                                            ". Pass another of the process set's " +
                                            ranks_text(context.members) + "."));
  }
  if (services_->pairs >= kMost) {
    throw std::invalid_argument(context.explain(
        Kind::kMessage,
        "it has " + std::to_string(kMost) +
            " peers in all its process sets together, which is the most. Use collectives."));
  }
  // Equal on both ends, and unlike that of any other engine on either.
  const ContextId id = set_.context_id() + (static_cast<ContextId>(context.rank + peer) << 32);
  const Membership membership{
      .transport = *services_->transport,
      .first_channel = first_channel_,
      .members = {std::min(context.rank, peer), std::max(context.rank, peer)},
      .rank = context.rank < peer ? 0 : 1,
      .hosts = {0, 1},
      .memory = nullptr,
      .is_pair = true};
  const auto engine = std::make_shared<Engine>(id, membership, services_);
  engine->set_timeout(set_.timeout());
  ++services_->pairs;
  return engines_[peer] = engine;
}

std::vector<std::shared_ptr<Engine>> Pairs::all() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Engine>> engines;
  engines.reserve(engines_.size());
  for (const auto& [peer, engine] : engines_) engines.push_back(engine);
  return engines;
}

void Pairs::stop(const std::string& reason) {
  if (const std::scoped_lock lock(mutex_); !stop_reason_) {
    stop_reason_ = reason;
    services_->pairs -= engines_.size();
  }
  for (const auto& engine : all()) engine->stop(reason);
}

}  // namespace hvd
