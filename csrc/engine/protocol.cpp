#include "engine/protocol.h"

#include <algorithm>
#include <utility>

#include "engine/matching/mismatch.h"

namespace hvd {

Protocol::Protocol(const Membership& membership, Services& services, Ledger& ledger, Waiter& waiter)
    : members_(membership.members),
      services_(services),
      ledger_(ledger),
      group_(membership, services.settings.tuning, waiter,
             [&services](const std::string& message) { services.warn(message); }),
      round_(group_),
      matcher_(group_.size()) {}

bool Protocol::advance(bool may_open) {
  if (!round_.is_open()) {
    const bool opens = may_open && ledger_.backlog();
    if (!opens && (ledger_.empty() || !group_.butterfly().invited())) return false;
    ledger_.take_backlog(news_);
    if (services_.timeline.recording()) services_.timeline.round_opened();
    round_.open(news_);
  }
  if (!round_.advance()) return false;

  const auto joins = [](const RequestPtr& request) { return request->terms.kind == Kind::kJoin; };
  if (round_.unanimous() && std::ranges::none_of(news_, joins)) {
    accept_unanimous();
  } else {
    accept_notices();
  }
  news_.clear();
  run_tasks();
  ++finished_rounds_;
  return true;
}

void Protocol::accept_unanimous() {
  const std::size_t riders = round_.deliver();
  for (std::size_t i = 0; i < news_.size(); ++i) {
    Request& request = *news_[i];
    if (services_.timeline.recording()) services_.timeline.announced(request, members_);
    if (i < riders) {
      if (services_.timeline.recording()) services_.timeline.started(request);
      finish(request);
    } else if (request.error = objection(request.name, request.terms); !request.error.empty()) {
      request.objected = true;
      finish(request);
    } else {
      tasks_.push_back({news_[i], {}});
    }
  }
}

void Protocol::accept_notices() {
  const std::vector<Notice> notices = round_.notices();
  if (services_.timeline.recording()) {
    for (const Notice& notice : notices) {
      std::vector<int> ranks = notice.ranks.list();
      for (int& rank : ranks) rank = members_[rank];
      if (const RequestPtr own = ledger_.find(notice.name))
        services_.timeline.announced(*own, ranks);
    }
  }
  for (Match& match : matcher_.add(notices)) {
    std::string error = objection(match, members_);
    const bool submitted = match.submitters.contains(group_.rank());
    if (!submitted && !error.empty()) continue;
    const RequestPtr request = submitted ? ledger_.find(match.name) : stand_in(match);
    Reader::expect(request != nullptr);
    request->last_to_join = members_[match.last_to_join];
    request->terms.may_overflow = std::ranges::any_of(
        match.offers, [](const Offer& offer) { return offer.terms.may_overflow; });
    request->error = std::move(error);
    if (request->error.empty()) {
      tasks_.push_back({request, std::move(match.offers)});
    } else {
      request->objected = true;
      finish(*request);
    }
  }
}

// Fuses tasks up to a limit, so that the first of a long list need not wait for the last.
void Protocol::run_tasks() {
  for (std::span<const Task> rest = tasks_; !rest.empty();) {
    std::size_t count = 1;
    for (std::size_t bytes = rest[0].bytes(); count < rest.size(); ++count) {
      bytes += rest[count].bytes();
      if (bytes > services_.settings.fusion_bytes) break;
    }
    const std::span<const Task> fused = rest.first(count);
    for (const Task& task : fused) {
      task.request->executing = true;
      if (services_.timeline.recording()) services_.timeline.started(*task.request);
    }
    execute(group_, members_, fused);
    for (const Task& task : fused) finish(*task.request);
    rest = rest.subspan(count);
  }
  tasks_.clear();
}

void Protocol::finish(Request& request) {
  if (request.terms.kind == Kind::kJoin) ledger_.restart_numbering();
  if (services_.timeline.recording()) services_.timeline.finished(request);
  ledger_.remove(request);
  request.done.store(true, std::memory_order_release);
  if (request.on_done) std::exchange(request.on_done, {})();
}

bool Protocol::close(const std::string& reason) {
  const bool quiet = group_.close();
  for (const RequestPtr& request : ledger_.close(reason)) {
    request->error =
        label(*request) + " failed on rank " + std::to_string(services_.rank) + ": " + reason;
    request->abandoned = request->executing && !quiet;
    finish(*request);
  }
  return quiet;
}

}  // namespace hvd
