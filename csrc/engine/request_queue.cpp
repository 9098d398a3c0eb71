#include "engine/request_queue.h"

#include <algorithm>

namespace hvd {
namespace {

std::string message_name(std::uint64_t number, const std::string& name) {
  return "message " + std::to_string(number) + " " + name;
}

}  // namespace

void RequestQueue::add(const RequestPtr& request, const RankContext& context, Timeline& timeline) {
  const Kind kind = request->signature.kind;
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Failure(closed_->kind(), context.explain(kind, closed_->what()));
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
  has_unsent_.store(true, std::memory_order_relaxed);
  unsent_bytes_ += request->signature.bytes();
}

bool RequestQueue::insert(const RequestPtr& request) {
  if (!spare_.empty()) spare_.key() = request->name;
  Entry& entry = spare_.empty() ? pending_[request->name]
                                : pending_.insert(std::move(spare_)).position->second;
  if (entry.request != nullptr) return false;
  entry = {request, newest_, nullptr};
  (newest_ != nullptr ? newest_->newer : oldest_) = &entry;
  newest_ = &entry;
  return true;
}

void RequestQueue::complete_name(Request& request) {
  const Kind kind = request.signature.kind;
  std::string& name = request.name;
  if (kind == Kind::kJoin) {
    name = kJoinName;
  } else if (kind == Kind::kMessage) {
    name = message_name(++messages_[name], name);
  } else if (kind == Kind::kBarrier && !request.ordered) {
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
  has_unsent_.store(false, std::memory_order_relaxed);
}

std::string RequestQueue::next_message(const std::string& name, const RankContext& context) const {
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Failure(closed_->kind(), context.explain(Kind::kMessage, closed_->what()));
  const auto earlier = messages_.find(name);
  return message_name(earlier != messages_.end() ? earlier->second + 1 : 1, name);
}

RequestPtr RequestQueue::find(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = pending_.find(name);
  return found != pending_.end() ? found->second.request : nullptr;
}

std::vector<RequestPtr> RequestQueue::oldest(std::size_t count) const {
  const std::scoped_lock lock(mutex_);
  return first(count);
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
  if (found == pending_.end() || found->second.request.get() != &request) return;
  const Entry& entry = found->second;
  (entry.older != nullptr ? entry.older->newer : oldest_) = entry.newer;
  (entry.newer != nullptr ? entry.newer->older : newest_) = entry.older;
  spare_ = pending_.extract(found);
  spare_.mapped().request = nullptr;
}

void RequestQueue::restart_numbering() {
  const std::scoped_lock lock(mutex_);
  unnamed_ = barriers_ = 0;
}

std::vector<RequestPtr> RequestQueue::close(const Failure& reason) {
  const std::scoped_lock lock(mutex_);
  if (!closed_) closed_ = reason;
  std::vector<RequestPtr> requests = first(pending_.size());
  pending_.clear();
  oldest_ = newest_ = nullptr;
  unsent_.clear();
  has_unsent_.store(false, std::memory_order_relaxed);
  return requests;
}

std::vector<RequestPtr> RequestQueue::first(std::size_t count) const {
  std::vector<RequestPtr> requests;
  for (const Entry* at = oldest_; at != nullptr && requests.size() < count; at = at->newer) {
    requests.push_back(at->request);
  }
  return requests;
}

}  // namespace hvd
