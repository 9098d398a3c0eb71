// What all the engines of a world share.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backends/backend.h"
#include "engine/health/health.h"
#include "trace/meter.h"
#include "trace/timeline.h"
#include "transport/transport.h"

namespace hvd {

// Python reads and checks these; see docs/settings.md.
struct Settings {
  Tuning tuning;
  std::size_t fusion_bytes = 0;
  Alarms alarms;
  // The cores that this host's ranks may run on, less one for each of them. It may be negative.
  int spare_cores = 0;
  // The world's hosts if Adasum of GPU tensors runs only between them, as under NCCL. Otherwise 0.
  int adasum_hosts = 0;
  std::string host{};           // this rank's, as people are shown it
  bool reports_at_end = false;  // the same on all ranks
};

struct Services {
  const Settings settings;
  const std::shared_ptr<Transport> transport;
  const std::vector<std::shared_ptr<Backend>> backends;  // the last supports every request
  Health health;
  Timeline timeline{health.rank, settings.host};
  Meter meter{settings.host, transport->size()};
  std::atomic<std::size_t> pairs = 0;  // that are running
  std::mutex forwarding{};

  // For the timeline of all ranks: posts the events that are due. Rank 0 also takes in the others'.
  void forward_events() {
    const std::scoped_lock lock(forwarding);  // so that the last batch leaves last
    const std::string events = timeline.take_events();
    if (events.empty()) return;
    health.control.post(Control::Parcel::kEvents, std::as_bytes(std::span(events)));
    health.control.poll();
  }
};

}  // namespace hvd
