// The fields of hvd._runtime.reports.Report, from the ledgers of all ranks.
#include "trace/report.h"

#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "bindings/python/bindings.h"
#include "bindings/python/text.h"

namespace py = pybind11;
using namespace py::literals;

namespace hvd {
namespace {

double seconds(Seconds time) { return time.count(); }

py::dict fields(const Cost& cost) {
  return py::dict("calls"_a = cost.calls, "bytes"_a = cost.bytes,
                  "waiting"_a = seconds(cost.waiting), "transfer"_a = seconds(cost.transfer));
}

py::dict summarize(const std::vector<std::string>& encoded) {
  std::vector<Ledger> ledgers;
  ledgers.reserve(encoded.size());
  for (const std::string& bytes : encoded) {
    ledgers.push_back(
        Ledger::read(std::as_bytes(std::span(bytes)), static_cast<int>(encoded.size())));
  }
  const Report report = Report::of(ledgers);
  py::list ranks, tensors;
  for (const Report::Rank& rank : report.ranks) {
    ranks.append(py::dict("rank"_a = ranks.size(), "host"_a = decoded(rank.host),
                          "waited_for"_a = seconds(rank.waited_for),
                          "bus_bandwidth"_a = rank.bus_bandwidth, **fields(rank.cost)));
  }
  for (const auto& [name, cost] : report.tensors) {
    tensors.append(py::dict("name"_a = decoded(name), **fields(cost)));
  }
  return py::dict("seconds"_a = seconds(report.elapsed), "stragglers"_a = report.stragglers,
                  "bus_bandwidth"_a = report.bus_bandwidth, "ranks"_a = ranks,
                  "tensors"_a = tensors, "text"_a = decoded(report.text()));
}

}  // namespace

void bind_report(py::module_& module) { module.def("summarize", summarize); }

}  // namespace hvd
