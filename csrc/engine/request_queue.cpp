#include "engine/request_queue.h"

#include <algorithm>

namespace hvd {

void Ledger::add(const RequestPtr& request, const Seat& seat, Timeline& timeline) {
  const Kind kind = request->terms.kind;
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Failure(seat.explain(kind, *closed_));
  if (pending_.size() >= kMostPending) {
    throw std::invalid_argument(seat.explain(
        kind, std::to_string(pending_.size()) + " requests are pending. Synchronize some first."));
  }
  complete_name(*request);
  if (!pending_.try_emplace(request->name, request).second) {
    throw std::invalid_argument(seat.explain(
        kind, "the name " + label(*request) +
                  " belongs to a request that is still pending. Synchronize that one first, or "
                  "choose another name."));
  }
  request->submitted = Clock::now();
  if (timeline.recording()) timeline.submitted(*request);  // before any thread can start it
  backlog_may_linger_ = (backlog_may_linger_ || backlog_.empty()) && request->will_be_awaited &&
                        !request->terms.uses_device();
  backlog_.push_back(request);
  backlog_bytes_ += request->terms.bytes();
}

void Ledger::complete_name(Request& request) {
  const Kind kind = request.terms.kind;
  std::string& name = request.name;
  if (kind == Kind::kJoin) {
    name = kJoinName;
  } else if (kind == Kind::kBarrier) {
    // Numbered apart, since a barrier pairs with a barrier whatever else is unmatched.
    name = "barrier.noname." + std::to_string(++barriers_);
  } else if (name.empty()) {
    name.append(kUnnamed).append(std::to_string(++unnamed_));
  } else {
    name = (request.grouped ? "grouped_" : "") + std::string(name_of(kind)) + "." + name;
  }
}

bool Ledger::empty() const {
  const std::scoped_lock lock(mutex_);
  return pending_.empty();
}

std::optional<Ledger::Backlog> Ledger::backlog() const {
  const std::scoped_lock lock(mutex_);
  if (backlog_.empty()) return std::nullopt;
  return Backlog{backlog_bytes_, backlog_[0]->submitted, backlog_may_linger_};
}

void Ledger::hurry() {
  const std::scoped_lock lock(mutex_);
  backlog_may_linger_ = false;
}

bool Ledger::awaits_match() const {
  const std::scoped_lock lock(mutex_);
  return pending_.size() > backlog_.size();
}

void Ledger::take_backlog(std::vector<RequestPtr>& news) {
  news.clear();
  const std::scoped_lock lock(mutex_);
  news.swap(backlog_);
  backlog_bytes_ = 0;
}

RequestPtr Ledger::find(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = pending_.find(name);
  return found != pending_.end() ? found->second : nullptr;
}

std::vector<RequestPtr> Ledger::oldest(std::size_t count) const {
  std::vector<RequestPtr> requests;
  {
    const std::scoped_lock lock(mutex_);
    requests = all();
  }
  const auto end = requests.begin() + static_cast<std::ptrdiff_t>(std::min(count, requests.size()));
  std::ranges::partial_sort(requests, end, {}, &Request::submitted);
  requests.erase(end, requests.end());
  return requests;
}

std::vector<Ledger::Trace> Ledger::last_finished() const {
  const std::scoped_lock lock(mutex_);
  return {finished_.begin(), finished_.begin() + std::min(finished_count_, kRemembered)};
}

void Ledger::remove(const Request& request) {
  const std::scoped_lock lock(mutex_);
  Trace& trace = finished_[finished_count_++ % kRemembered];
  trace.submitted = request.submitted;
  trace.kind = request.terms.kind;
  trace.name = request.name;  // into the memory that it has
  const auto found = pending_.find(request.name);
  if (found != pending_.end() && found->second.get() == &request) pending_.erase(found);
}

void Ledger::restart_numbering() {
  const std::scoped_lock lock(mutex_);
  unnamed_ = barriers_ = 0;
}

std::vector<RequestPtr> Ledger::close(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (!closed_) closed_ = reason;
  std::vector<RequestPtr> requests = all();
  pending_.clear();
  backlog_.clear();
  return requests;
}

std::vector<RequestPtr> Ledger::all() const {
  std::vector<RequestPtr> requests;
  requests.reserve(pending_.size());
  for (const auto& [name, request] : pending_) requests.push_back(request);
  return requests;
}

}  // namespace hvd
