#include "trace/timeline.h"

#include <utility>

#include "trace/by_rank.h"
#include "trace/by_tensor.h"

namespace hvd {
namespace {

// Shorter, and rank 0 takes more messages; longer, and a job that is killed loses more.
constexpr std::chrono::milliseconds kBatchPeriod(100);

Micros stamp(Clock::time_point time) { return micros(time.time_since_epoch()); }

}  // namespace

void Timeline::start(const std::string& path, Options options) {
  const std::scoped_lock lock(mutex_);
  const bool goes_on = recorder_ && options.all_ranks == options_.all_ranks && file_ &&
                       !file_->is_full() && file_->path() == path;
  if (!goes_on) {
    if (rank_ == 0) file_ = std::make_unique<TraceFile>(path);
    events_.clear();
    if (options.all_ranks) {
      recorder_ = std::make_unique<ByRank>(events_, lead_, rank_, host_);
    } else {
      recorder_ = std::make_unique<ByTensor>(*file_, stamp(Clock::now()));
    }
  }
  options_ = options;
  recording_ = true;
}

void Timeline::stop() {
  const std::scoped_lock lock(mutex_);
  recording_ = false;
  recorder_.reset();
  if (!options_.all_ranks) file_.reset();
}

void Timeline::close() {
  stop();
  const std::scoped_lock lock(mutex_);
  file_.reset();
}

// The clock is read once, and under the lock, so that time never falls from one event to the next.
template <class Event>
void Timeline::record(Event event) {
  const std::scoped_lock lock(mutex_);
  if (recorder_) event(*recorder_, stamp(Clock::now()));
}

void Timeline::round_opened() {
  record([&](Recorder& recorder, Micros now) {
    if (options_.marks_rounds) recorder.round_opened(now);
  });
}

void Timeline::submitted(const Request& request) {
  record([&](Recorder& recorder, Micros now) { recorder.submitted(request, now); });
}

void Timeline::matched(const Request& request, std::span<Arrival> arrivals,
                       Clock::time_point reference) {
  record([&](Recorder& recorder, Micros /*now*/) {
    for (Arrival& arrival : arrivals) arrival.time += stamp(reference);
    recorder.matched(request, arrivals);
  });
}

void Timeline::started(const Request& request) {
  record([&](Recorder& recorder, Micros now) { recorder.started(request, now); });
}

void Timeline::finished(const Request& request) {
  record([&](Recorder& recorder, Micros now) { recorder.finished(request, now); });
}

// An estimate stands until a sighting rules it out. So the sharpest sighting wins, drift is
// followed, and ranks that share a clock keep it exactly.
void Timeline::set_clock(const Sighting& sighting) {
  const std::scoped_lock lock(mutex_);
  const Micros theirs = stamp(sighting.theirs), estimate = theirs + lead_.value_or(0);
  const bool stands = stamp(sighting.earliest) <= estimate && estimate <= stamp(sighting.latest);
  lead_ = (stands ? estimate : stamp(sighting.likeliest)) - theirs;
}

std::string Timeline::take_events() {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (recorder_ && now - last_batch_ < kBatchPeriod) return "";
  last_batch_ = now;
  return std::exchange(events_, {});
}

void Timeline::add_events(std::string events) {
  const std::scoped_lock lock(mutex_);
  if (file_ && options_.all_ranks) file_->append(std::move(events));
}

}  // namespace hvd
