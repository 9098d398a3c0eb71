#include "trace/by_tensor.h"

#include <algorithm>
#include <cctype>

#include "trace/events.h"

namespace hvd {
namespace {

using chrome::field;

std::string kind_text(const Signature& signature) {
  std::string text(signature.op == Op::kAdasum ? "adasum" : name_of(signature.kind));
  std::ranges::transform(text, text.begin(), [](char c) { return std::toupper(c); });
  return text;
}

}  // namespace

ByTensor::ByTensor(TraceFile& file, Micros now) : file_(file), start_(now) {
  const Micros epoch = micros(std::chrono::system_clock::now().time_since_epoch());
  file_.append(chrome::process(0, field("start_time_since_epoch_in_micros", epoch)));
}

void ByTensor::round_opened(Micros now) {
  file_.append(event('i', {}, now, field("name", "CYCLE_START") + field("s", "g")));
}

void ByTensor::submitted(const Request& request, Micros now) {
  const std::string name = label(request);
  const auto known = rows_.find(name);
  const Row row = known != rows_.end() ? known->second : Row{++last_pid_, start_};
  std::string events = known != rows_.end() ? "" : chrome::process(row.pid, field("name", name));
  events += event('B', row, now, field("name", "NEGOTIATE_" + kind_text(request.signature)));
  if (!is_numbered(request)) rows_.emplace(name, row);
  pending_[&request] = {row, now, file_.length() + events.rfind(' ') + 1};
  file_.append(events);
}

void ByTensor::matched(const Request& request, std::span<const Arrival> arrivals) {
  const auto found = pending_.find(&request);
  if (found == pending_.end()) return;
  const auto& [row, submitted, time_offset, has_started] = found->second;
  Micros first = submitted;
  std::string ticks;
  for (const auto& [rank, arrival] : arrivals) {
    const Micros time = rank == 0 ? submitted : std::max(arrival, row.free_since);
    first = std::min(first, time);
    ticks += event('X', row, time, field("name", std::to_string(rank)) + field("dur", 0));
  }
  if (first < submitted) {
    // Negotiation begins with the first rank, so that it is also long when rank 0 is late.
    std::string text = std::to_string(first - start_);
    text.resize(std::to_string(submitted - start_).size(), ' ');
    file_.overwrite(time_offset, text);
  }
  file_.append(ticks);
}

void ByTensor::started(const Request& request, Micros now) {
  const auto found = pending_.find(&request);
  if (found == pending_.end()) return;
  found->second.has_started = true;
  const Row& row = found->second.row;
  const std::string kind = kind_text(request.signature);
  const std::string activity = kind == "BROADCAST" ? "BCAST"
                               : kind == "ADASUM"  ? "ADASUM_ALLREDUCE"
                                                   : kind;
  file_.append(event('E', row, now, "") + event('B', row, now, field("name", kind)) +
               event('B', row, now, field("name", "MPI_" + activity)));
}

void ByTensor::finished(const Request& request, Micros now) {
  const auto found = pending_.extract(&request);
  if (found.empty()) return;
  const Row& row = found.mapped().row;
  const std::string inner = found.mapped().has_started ? event('E', row, now, "") : "";
  file_.append(inner +
               event('E', row, now, chrome::arguments(chrome::layout_fields(request.signature))));
  if (const auto kept = rows_.find(label(request)); kept != rows_.end()) {
    kept->second.free_since = now;
  }
}

// The time comes last, where `submitted` looks for it.
std::string ByTensor::event(char phase, const Row& row, Micros time,
                            const std::string& fields) const {
  return chrome::event(phase, row.pid, fields + field("ts", time - start_));
}

}  // namespace hvd
