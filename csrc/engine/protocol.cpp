#include "engine/protocol.h"

#include <algorithm>
#include <utility>

#include "engine/matching/mismatch.h"

namespace hvd {

Protocol::Protocol(const Membership& membership, Services& services, RequestQueue& queue,
                   Waiter& waiter)
    : members_(membership.members),
      services_(services),
      queue_(queue),
      group_(membership, services.settings.tuning, waiter,
             [&services](const std::string& message) { services.warn(message); }),
      round_(group_),
      matcher_(group_.size()) {}

bool Protocol::advance(bool may_open) {
  if (!round_.is_open()) {
    const bool opens = may_open && queue_.unsent();
    if (!opens && (queue_.empty() || !group_.butterfly().invited())) return false;
    queue_.take_unsent(news_);
    if (services_.timeline.recording()) services_.timeline.round_opened();
    round_.open(news_);
  }
  if (!round_.advance()) return false;

  const auto joins = [](const RequestPtr& request) {
    return request->signature.kind == Kind::kJoin;
  };
  if (round_.unanimous() && std::ranges::none_of(news_, joins)) {
    accept_unanimous();
  } else {
    accept_announcements();
  }
  news_.clear();
  run_tasks();
  ++finished_rounds_;
  return true;
}

void Protocol::accept_unanimous() {
  const std::size_t inlined = round_.deliver();
  for (std::size_t i = 0; i < news_.size(); ++i) {
    Request& request = *news_[i];
    if (services_.timeline.recording()) services_.timeline.announced(request, members_);
    if (i < inlined) {
      if (services_.timeline.recording()) services_.timeline.started(request);
      finish(request);
    } else if (request.error = mismatch(request.name, request.signature); !request.error.empty()) {
      request.objected = true;
      finish(request);
    } else {
      tasks_.push_back({news_[i], {}});
    }
  }
}

void Protocol::accept_announcements() {
  const std::vector<EncodedAnnouncement> announcements = round_.announcements();
  if (services_.timeline.recording()) {
    for (const EncodedAnnouncement& encoded : announcements) {
      std::vector<int> ranks = encoded.ranks.list();
      for (int& rank : ranks) rank = members_[rank];
      if (const RequestPtr own = queue_.find(encoded.name))
        services_.timeline.announced(*own, ranks);
    }
  }
  for (Match& match : matcher_.add(announcements)) {
    std::string error = mismatch(match, members_);
    const bool submitted = match.submitters.contains(group_.rank());
    if (!submitted && !error.empty()) continue;
    const RequestPtr request = submitted ? queue_.find(match.name) : zero_contribution(match);
    Reader::expect(request != nullptr);
    request->last_to_join = members_[match.last_to_join];
    request->signature.may_overflow = std::ranges::any_of(
        match.announcements,
        [](const Announcement& announcement) { return announcement.signature.may_overflow; });
    request->error = std::move(error);
    if (request->error.empty()) {
      tasks_.push_back({request, std::move(match.announcements)});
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
  if (request.signature.kind == Kind::kJoin) queue_.restart_numbering();
  if (services_.timeline.recording()) services_.timeline.finished(request);
  queue_.remove(request);
  request.done.store(true, std::memory_order_release);
  if (request.on_done) std::exchange(request.on_done, {})();
}

bool Protocol::close(const std::string& reason) {
  const bool quiet = group_.close();
  for (const RequestPtr& request : queue_.close(reason)) {
    request->error =
        label(*request) + " failed on rank " + std::to_string(services_.rank) + ": " + reason;
    request->abandoned = request->executing && !quiet;
    finish(*request);
  }
  return quiet;
}

}  // namespace hvd
