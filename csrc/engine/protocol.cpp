#include "engine/protocol.h"

#include <algorithm>
#include <utility>

#include "engine/matching/mismatch.h"
#include "engine/matching/roll_call.h"

namespace hvd {
namespace {

// A joined rank's part in the others' request: zeros for an allreduce, no rows for an allgather.
RequestPtr zero_contribution(const Match& match) {
  auto request = std::make_shared<Request>();
  request->name = match.name;
  request->signature = match.announcements[0].signature;
  request->signature.output_rows.clear();
  request->operands.resize(request->signature.tensors.size());
  request->for_joined_rank = true;
  return request;
}

void share_overflow(const Match& match, Signature& own) {
  if (own.op != Op::kAverage) return;
  for (const Announcement& other : match.announcements) {
    for (std::size_t i = 0; i < own.tensors.size(); ++i) {
      own.tensors[i].may_overflow |= other.signature.tensors[i].may_overflow;
    }
  }
}

}  // namespace

Protocol::Protocol(ContextId context_id, const Membership& membership, Services& services,
                   RequestQueue& queue, Waiter& waiter)
    : members_(membership.members),
      services_(services),
      queue_(queue),
      metered_(
          services.meter.add_set({context_id, members_[0]}, static_cast<int>(members_.size()))),
      group_(membership, services.settings.tuning, waiter,
             [&services](const std::string& message) { services.health.warn(message); }),
      round_(group_),
      matcher_(group_.size()) {
  for (const auto& backend : services.backends) communicators_.push_back(backend->open(group_));
}

bool Protocol::advance(bool may_open) {
  if (!round_.is_open()) {
    const bool opens = may_open && queue_.has_unsent();
    if (!opens && (queue_.empty() || !group_.butterfly().invited())) return false;
    open_round();
  }
  if (!round_.advance()) return false;
  has_met_.store(true, std::memory_order_relaxed);
  const Round::Header outcome = round_.outcome();
  last_to_arrive_ = outcome.last_to_arrive;

  const auto joins = [](const RequestPtr& request) {
    return request->signature.kind == Kind::kJoin;
  };
  if (outcome.unanimous && std::ranges::none_of(news_, joins)) {
    if (outcome.is_traced) call_roll(group_, news_, services_.timeline);
    accept_unanimous();
  } else {
    accept_announcements();
    if (outcome.is_traced) trace_tasks();
  }
  news_.clear();
  run_tasks();
  ++finished_rounds_;
  if (services_.timeline.recording()) services_.forward_events();
  return true;
}

void Protocol::attend() {
  if (!round_.is_open() && group_.butterfly().invited()) open_round();
}

void Protocol::note_wait(const Request& request, Clock::duration time) {
  const bool was_another = last_to_arrive_ >= 0 && last_to_arrive_ != group_.rank();
  services_.meter.waited(metered_, request, time,
                         was_another ? std::optional(members_[last_to_arrive_]) : std::nullopt);
}

void Protocol::open_round() {
  queue_.take_unsent(news_);
  const bool traces = services_.timeline.recording();
  if (traces) services_.timeline.round_opened();
  round_.open(news_, traces);
}

std::vector<int> Protocol::absent_from(const std::string& name) const {
  const std::scoped_lock lock(matcher_mutex_);
  return global(matcher_.absent_from(name));
}

std::map<std::string, std::vector<int>> Protocol::summonses() const {
  const std::scoped_lock lock(matcher_mutex_);
  std::map<std::string, std::vector<int>> found;
  for (const auto& [name, ranks] : matcher_.summonses()) found[name] = global(ranks.list());
  return found;
}

std::vector<int> Protocol::global(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = members_[rank];
  return ranks;
}

void Protocol::accept_unanimous() {
  for (std::size_t i = 0; i < news_.size(); ++i) {
    Request& request = *news_[i];
    if (request.error = check_match(request.name, request.signature, members_); request.error) {
      finish(request);
    } else if (round_.deliver(i)) {
      ++inline_requests_;
      services_.meter.travelled_inline(metered_, request);
      if (services_.timeline.recording()) services_.timeline.started(request);
      finish(request);
    } else {
      tasks_.push_back({std::move(news_[i]), {}});
    }
  }
}

void Protocol::accept_announcements() {
  const std::vector<EncodedAnnouncement> announcements = round_.announcements();
  std::unique_lock lock(matcher_mutex_);
  std::vector<Match> matches = matcher_.add(announcements);
  lock.unlock();
  for (Match& match : matches) {
    std::optional<Failure> error = check_match(match, members_);
    const bool submitted = match.submitters.contains(group_.rank());
    if (!submitted && error) continue;
    const RequestPtr request = submitted ? queue_.find(match.name) : zero_contribution(match);
    Reader::expect(request != nullptr);
    request->last_to_join = members_[match.last_to_join];
    request->error = std::move(error);
    if (!request->error) {
      share_overflow(match, request->signature);
      tasks_.push_back({request, std::move(match.announcements)});
    } else {
      finish(*request);
    }
  }
}

void Protocol::trace_tasks() {
  std::vector<RequestPtr> matched(tasks_.size());
  std::ranges::transform(tasks_, matched.begin(), &Task::request);
  call_roll(group_, matched, services_.timeline);
}

// Fuses tasks up to a limit, so that the first of a long list need not wait for the last.
void Protocol::run_tasks() {
  for (std::span<const Task> rest = tasks_; !rest.empty();) {
    Communicator& communicator = communicator_for(rest[0]);
    std::size_t count = 1, bytes = rest[0].common().bytes();
    for (; count < rest.size(); ++count) {
      const std::size_t more = rest[count].common().bytes();
      if (bytes + more > services_.settings.fusion_bytes) break;
      if (&communicator_for(rest[count]) != &communicator) break;
      bytes += more;
    }
    const std::span<const Task> fused = rest.first(count);
    rest = rest.subspan(count);
    for (const Task& task : fused) {
      task.request->executing = true;
      if (services_.timeline.recording()) services_.timeline.started(*task.request);
    }
    on_device_.store(uses_device(fused), std::memory_order_relaxed);
    const Clock::duration time = stopwatch_.time(bytes, [&] { communicator.run(fused); });
    services_.meter.transferred(metered_, fused, time);
    on_device_.store(false, std::memory_order_relaxed);
    for (const Task& task : fused) finish(*task.request);
  }
  tasks_.clear();
}

Communicator& Protocol::communicator_for(const Task& task) const {
  std::size_t index = 0;
  while (!services_.backends[index]->supports(task.common())) ++index;
  return *communicators_[index];
}

void Protocol::finish(Request& request) {
  if (request.signature.kind == Kind::kJoin) queue_.restart_numbering();
  if (services_.timeline.recording()) services_.timeline.finished(request);
  queue_.remove(request);
  request.complete();
}

bool Protocol::close(const Failure& reason) {
  bool quiet = group_.close();
  for (const auto& communicator : communicators_) quiet &= communicator->abort();
  const std::string failed = " failed on rank " + std::to_string(services_.health.rank) + ": ";
  for (const RequestPtr& request : queue_.close(reason)) {
    request->error.emplace(reason.kind(), label(*request) + failed + reason.what());
    request->abandoned = request->executing && !quiet;
    finish(*request);
  }
  return quiet;
}

}  // namespace hvd
