#include "trace/meter.h"

#include <algorithm>
#include <functional>
#include <mutex>

#include "common/text.h"

namespace hvd {
namespace {

// A round among ranks that are all there takes less, even between hosts. A higher limit would miss
// a rank that is a little late at every step.
constexpr std::chrono::microseconds kShortestDelay(500);

// Past this many entries a new name counts as its kind and size, and past twice as many as its
// kind.
constexpr std::size_t kMostNames = 4096;
// Sets that have ended are reported too, up to this many with the others.
constexpr std::size_t kMostSets = 4096;
constexpr std::size_t kTensorsInLedger = 10;

// As nccl-tests reckons it, but from the bytes of one rank's input.
std::size_t bus_bytes(Kind kind, std::size_t bytes, std::size_t ranks) {
  switch (kind == Kind::kGather ? Pattern::kAllgather : pattern_of(kind)) {
    case Pattern::kAllreduce: return 2 * (bytes - (bytes / ranks));
    case Pattern::kAllgather: return bytes * (ranks - 1);
    case Pattern::kBroadcast: return ranks > 1 ? bytes : 0;
    case Pattern::kReducescatter:
    case Pattern::kAlltoall:
    case Pattern::kNone: break;
  }
  return bytes - (bytes / ranks);
}

Clock::duration scaled(Clock::duration time, std::size_t part, std::size_t whole) {
  const double share = static_cast<double>(part) / static_cast<double>(whole);
  return std::chrono::duration_cast<Clock::duration>(time * share);
}

}  // namespace

Meter::Set& Meter::add_set(SetKey key, int size) {
  const std::scoped_lock lock(mutex_);
  if (sets_.size() >= kMostSets)
    std::erase_if(sets_, [](const auto& set) { return set.second.has_ended; });
  return sets_.try_emplace(key, Set{size}).first->second;
}

void Meter::end_set(Set& set) {
  const std::scoped_lock lock(mutex_);
  set.has_ended = true;
}

void Meter::waited(Set& set, const Request& request, Clock::duration time,
                   std::optional<int> last) {
  const std::scoped_lock lock(mutex_);
  cost_of(request).waiting += time;
  if (last) blame_[*last] += time / (set.size - 1);
  if (time < kShortestDelay) return;
  set.delays = {set.delays.sum + time, std::max(set.delays.longest, time)};
}

void Meter::travelled_inline(Set& set, const Request& request) {
  const std::scoped_lock lock(mutex_);
  count(set, request, request.signature.bytes());
}

// Fused tensors share the time by their bytes, and the last takes what is left.
void Meter::transferred(Set& set, std::span<const Task> fused, Clock::duration time) {
  std::size_t bytes_left = 0;
  for (const Task& task : fused) bytes_left += task.request->signature.bytes();
  const std::scoped_lock lock(mutex_);
  for (const Task& task : fused) {
    const Request& request = *task.request;
    const std::size_t bytes = request.signature.bytes();
    const Clock::duration share = bytes == bytes_left ? time : scaled(time, bytes, bytes_left);
    count(set, request, bytes).transfer += share;
    bus_bytes_ += bus_bytes(request.signature.kind, bytes, set.size);
    time -= share;
    bytes_left -= bytes;
  }
}

Cost& Meter::count(Set& set, const Request& request, std::size_t bytes) {
  set.is_used = true;
  if (!since_ && !request.for_joined_rank) since_ = request.submitted;
  Cost& cost = cost_of(request);
  ++cost.calls;
  cost.bytes += bytes;
  return cost;
}

Cost& Meter::cost_of(const Request& request) {
  const auto has_room = [&](std::uint64_t key, std::size_t most) {
    return tensors_.size() < most || tensors_.contains(key);
  };
  const auto entry = [&](std::uint64_t key, const auto& title) -> Cost& {
    if (latest_ == nullptr || latest_->first != key) {
      const auto [found, is_new] = tensors_.try_emplace(key);
      if (is_new) found->second.title = title();
      latest_ = &*found;
    }
    return latest_->second.cost;
  };
  if (!is_numbered(request)) {
    const std::uint64_t key = std::hash<std::string>()(request.name);
    if (has_room(key, kMostNames)) return entry(key, [&] { return label(request); });
  }
  const Kind kind = request.signature.kind;
  const auto key_of = [&](std::size_t bytes) { return (bytes << 8) | static_cast<unsigned>(kind); };
  std::size_t bytes = request.signature.bytes();
  if (!has_room(key_of(bytes), 2 * kMostNames)) bytes = 0;
  return entry(key_of(bytes), [&] {
    return std::string(name_of(kind)) + (bytes > 0 ? " of " + bytes_text(bytes) : "");
  });
}

Ledger Meter::ledger() const {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  Ledger ledger{host_, now - since_.value_or(now), {}, bus_bytes_, {}, {}, {}};
  for (const auto& [key, set] : sets_) {
    if (set.is_used) ledger.sets.emplace(key, set.delays);
  }
  for (int rank = 0; rank < std::ssize(blame_); ++rank) {
    if (blame_[rank].count() > 0) ledger.blame.emplace(rank, blame_[rank]);
  }
  std::map<std::string, Cost> by_title;  // sizes that differ little read alike
  for (const auto& [key, tensor] : tensors_) {
    ledger.total += tensor.cost;
    by_title[tensor.title] += tensor.cost;
  }
  ledger.tensors.assign(by_title.begin(), by_title.end());
  keep_costliest(ledger.tensors, kTensorsInLedger);
  return ledger;
}

void Meter::reset() {
  const std::scoped_lock lock(mutex_);
  since_ = Clock::now();
  bus_bytes_ = 0;
  for (auto& [key, set] : sets_) set = {set.size, set.has_ended};
  std::ranges::fill(blame_, Clock::duration());
  tensors_.clear();
  latest_ = nullptr;
}

}  // namespace hvd
