#include "engine/request_queue.h"

#include <algorithm>

namespace hvd {

void RequestQueue::add(const RequestPtr& request, const RankContext& context, Timeline& timeline) {
  const Kind kind = request->signature.kind;
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Failure(closed_->kind(), context.explain(kind, closed_->what()));
  if (pending_.size() >= kMostPending) {
    throw std::invalid_argument(context.explain(
        kind, std::to_string(pending_.size()) + " requests are pending. Synchronize some first."));
  }
  complete_name(*request);
  if (!insert(request)) {
    throw std::invalid_argument(context.explain(
        kind, "the name " + label(*request) +
                  " belongs to a request that is still pending. Synchronize that one first, or "
                  "choose another name."));
  }
  request->submitted = Clock::now();
  if (timeline.recording()) timeline.submitted(*request);  // before any thread can start it
  unsent_may_linger_ = (unsent_may_linger_ || unsent_.empty()) && request->will_be_awaited &&
                       !request->signature.uses_device();
  unsent_.push_back(request);
  unsent_bytes_ += request->signature.bytes();
}

bool RequestQueue::insert(const RequestPtr& request) {
  if (spare_.empty()) return pending_.try_emplace(request->name, request).second;
  spare_.key() = request->name;
  spare_.mapped() = request;
  return pending_.insert(std::move(spare_)).inserted;
}

void RequestQueue::complete_name(Request& request) {
  const Kind kind = request.signature.kind;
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

bool RequestQueue::empty() const {
  const std::scoped_lock lock(mutex_);
  return pending_.empty();
}

std::optional<RequestQueue::Unsent> RequestQueue::unsent() const {
  const std::scoped_lock lock(mutex_);
  if (unsent_.empty()) return std::nullopt;
  return Unsent{unsent_bytes_, unsent_[0]->submitted, unsent_may_linger_};
}

void RequestQueue::hurry() {
  const std::scoped_lock lock(mutex_);
  unsent_may_linger_ = false;
}

bool RequestQueue::awaits_match() const {
  const std::scoped_lock lock(mutex_);
  return pending_.size() > unsent_.size();
}

void RequestQueue::take_unsent(std::vector<RequestPtr>& news) {
  news.clear();
  const std::scoped_lock lock(mutex_);
  news.swap(unsent_);
  unsent_bytes_ = 0;
}

RequestPtr RequestQueue::find(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = pending_.find(name);
  return found != pending_.end() ? found->second : nullptr;
}

std::vector<RequestPtr> RequestQueue::oldest(std::size_t count) const {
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

std::vector<RequestQueue::Trace> RequestQueue::last_finished() const {
  const std::scoped_lock lock(mutex_);
  return {finished_.begin(), finished_.begin() + std::min(finished_count_, kRemembered)};
}

void RequestQueue::remove(const Request& request) {
  const std::scoped_lock lock(mutex_);
  Trace& trace = finished_[finished_count_++ % kRemembered];
  trace.submitted = request.submitted;
  trace.kind = request.signature.kind;
  trace.name = request.name;  // into the memory that it has
  const auto found = pending_.find(request.name);
  if (found == pending_.end() || found->second.get() != &request) return;
  spare_ = pending_.extract(found);
  spare_.mapped() = nullptr;
}

void RequestQueue::restart_numbering() {
  const std::scoped_lock lock(mutex_);
  unnamed_ = barriers_ = 0;
}

std::vector<RequestPtr> RequestQueue::close(const Failure& reason) {
  const std::scoped_lock lock(mutex_);
  if (!closed_) closed_ = reason;
  std::vector<RequestPtr> requests = all();
  pending_.clear();
  unsent_.clear();
  return requests;
}

std::vector<RequestPtr> RequestQueue::all() const {
  std::vector<RequestPtr> requests;
  requests.reserve(pending_.size());
  for (const auto& [name, request] : pending_) requests.push_back(request);
  return requests;
}

}  // namespace hvd
