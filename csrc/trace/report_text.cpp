#include <algorithm>
#include <numeric>
#include <tuple>

#include "common/text.h"
#include "trace/report.h"

namespace hvd {
namespace {

constexpr std::size_t kMostRanks = 16;  // of a larger job, those that were waited for longest
constexpr std::size_t kLongestName = 60;

using Table = std::vector<std::vector<std::string>>;

std::string time_text(Seconds time) { return fixed_text(time.count(), 3) + " s"; }

std::string rate_text(double rate) { return rate > 0 ? fixed_text(rate / 1e9, 3) + " GB/s" : "-"; }

// The first column is flush left, and the others flush right.
std::string table_text(const Table& table) {
  std::vector<std::size_t> widths(table[0].size());
  for (const auto& row : table) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : table) {
    text += '\n' + row[0] + std::string(widths[0] - row[0].size(), ' ');
    for (std::size_t i = 1; i < row.size(); ++i) {
      text += std::string(2 + widths[i] - row[i].size(), ' ') + row[i];
    }
  }
  return text;
}

std::string ranks_table(const Report& report) {
  std::vector<int> shown(report.ranks.size());
  std::iota(shown.begin(), shown.end(), 0);
  std::ranges::sort(shown, {}, [&](int rank) {
    const bool is_straggler = std::ranges::binary_search(report.stragglers, rank);
    return std::tuple(!is_straggler, -report.ranks[rank].waited_for, rank);
  });
  shown.resize(std::min(shown.size(), kMostRanks));
  std::ranges::sort(shown);

  Table table{{"rank", "host", "waiting", "waited for", "transfer", "bytes", "bus bandwidth"}};
  for (const int rank : shown) {
    const auto& [host, cost, waited_for, bus_bandwidth] = report.ranks[rank];
    table.push_back({std::to_string(rank), escaped(host), time_text(cost.waiting),
                     time_text(waited_for), time_text(cost.transfer), bytes_text(cost.bytes),
                     rate_text(bus_bandwidth)});
  }
  const std::size_t hidden = report.ranks.size() - shown.size();
  return table_text(table) +
         (hidden > 0 ? "\nand " + std::to_string(hidden) + " that were waited for less" : "");
}

std::string tensors_table(const Report& report) {
  Table table{{"costliest tensors", "calls", "waiting", "transfer", "bytes"}};
  for (const auto& [name, cost] : report.tensors) {
    table.push_back({name.size() > kLongestName ? name.substr(0, kLongestName) + "..." : name,
                     std::to_string(cost.calls), time_text(cost.waiting), time_text(cost.transfer),
                     bytes_text(cost.bytes)});
  }
  return report.tensors.empty() ? "" : '\n' + table_text(table);
}

}  // namespace

std::string Report::text() const {
  const std::string verdict = stragglers.empty()
                                  ? "No rank stands out as late."
                                  : "The others wait for " + ranks_text(stragglers) + ".";
  const std::string bandwidth =
      bus_bandwidth > 0 ? " Transfers reach " + rate_text(bus_bandwidth) + "." : "";
  return "hvd's report on " + time_text(elapsed) + ". " + verdict + bandwidth + "\n" +
         ranks_table(*this) + tensors_table(*this);
}

}  // namespace hvd
