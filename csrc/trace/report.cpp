#include "trace/report.h"

#include <algorithm>
#include <map>
#include <set>

namespace hvd {
namespace {

constexpr std::size_t kTensorsShown = 5;

// The share of the period that a straggler must cost the others. Healthy ranks differ by less,
// and a larger share would miss a rank that is worth replacing.
constexpr double kLeastShare = 0.05;
// In a short period, a few of the scheduler's time slices would make up that share.
constexpr Seconds kLeastLoss{0.05};

// The upper one of an even number, so that half of the ranks may be late.
Clock::duration median(std::vector<Clock::duration> times) {
  const auto middle = times.begin() + (std::ssize(times) / 2);
  std::ranges::nth_element(times, middle);
  return *middle;
}

// A straggler is a rank that hardly waits in a set whose other members do. Who came last would be a
// poorer test: it names one of two that are late, and also a rank that was held up in another set.
// That one, like one behind a slow link, is cleared by all the time that it has spent in hvd.
std::vector<int> find_stragglers(std::span<const Ledger> ledgers, Clock::duration elapsed) {
  struct Members {
    std::vector<int> ranks;
    std::vector<Clock::duration> delays, times;
  };
  std::map<SetKey, Members> sets;
  for (int rank = 0; rank < std::ssize(ledgers); ++rank) {
    for (const auto& [key, delays] : ledgers[rank].sets) {
      Members& members = sets[key];
      members.ranks.push_back(rank);
      members.delays.push_back(delays.sum - delays.longest);  // one slow start is no habit
      members.times.push_back(ledgers[rank].total.time());
    }
  }
  const Seconds least_loss = std::max(kLeastLoss, kLeastShare * Seconds(elapsed));
  std::set<int> stragglers;
  for (const auto& [key, members] : sets) {
    const Clock::duration delay = median(members.delays), time = median(members.times);
    for (std::size_t i = 0; i < members.ranks.size(); ++i) {
      const bool hardly_waits = delay > least_loss && members.delays[i] < delay / 4;
      const bool is_elsewhere = time - members.times[i] > std::max(least_loss, Seconds(delay) / 2);
      if (hardly_waits && is_elsewhere) stragglers.insert(members.ranks[i]);
    }
  }
  return {stragglers.begin(), stragglers.end()};
}

double rate(std::uint64_t bytes, Seconds time) {
  return time.count() > 0 ? static_cast<double>(bytes) / time.count() : 0;
}

}  // namespace

Report Report::of(std::span<const Ledger> ledgers) {
  Report report;
  std::vector<Clock::duration> periods;
  std::map<std::string, Cost> tensors;
  std::uint64_t bus_bytes = 0;
  Clock::duration transfer{};
  for (const Ledger& ledger : ledgers) {
    report.ranks.push_back(
        {ledger.host, ledger.total, {}, rate(ledger.bus_bytes, ledger.total.transfer)});
    periods.push_back(ledger.elapsed);
    bus_bytes += ledger.bus_bytes;
    transfer += ledger.total.transfer;
    for (const auto& [name, cost] : ledger.tensors) {
      if (Cost& most = tensors[name]; cost.time() >= most.time()) most = cost;
    }
  }
  for (const Ledger& ledger : ledgers) {
    for (const auto& [rank, time] : ledger.blame) report.ranks[rank].waited_for += time;
  }
  report.elapsed = median(periods);
  report.stragglers = find_stragglers(ledgers, report.elapsed);
  report.tensors.assign(tensors.begin(), tensors.end());
  keep_costliest(report.tensors, kTensorsShown);
  report.bus_bandwidth = rate(bus_bytes, transfer);
  return report;
}

}  // namespace hvd
