#include "trace/ledger.h"

#include <algorithm>
#include <string_view>

namespace hvd {
namespace {

void write_time(Writer& out, Clock::duration time) { out.number(time.count()); }

Clock::duration read_time(Reader& in) { return Clock::duration(in.number()); }

void write_cost(Writer& out, const Cost& cost) {
  out.number(cost.calls);
  out.number(cost.bytes);
  write_time(out, cost.waiting);
  write_time(out, cost.transfer);
}

Cost read_cost(Reader& in) { return {in.number(), in.number(), read_time(in), read_time(in)}; }

}  // namespace

void Cost::operator+=(const Cost& more) {
  *this = {calls + more.calls, bytes + more.bytes, waiting + more.waiting,
           transfer + more.transfer};
}

void keep_costliest(NamedCosts& costs, std::size_t count) {
  std::ranges::sort(costs, {}, [](const auto& named) {
    return std::pair(-named.second.time(), std::string_view(named.first));
  });
  costs.resize(std::min(count, costs.size()));
}

Bytes Ledger::write() const {
  Bytes bytes;
  Writer out(bytes);
  out.text(host);
  write_time(out, elapsed);
  write_cost(out, total);
  out.number(bus_bytes);
  out.number(sets.size());
  for (const auto& [key, delays] : sets) {
    out.number(key.first);
    out.number(key.second);
    write_time(out, delays.sum);
    write_time(out, delays.longest);
  }
  out.number(blame.size());
  for (const auto& [rank, time] : blame) {
    out.number(rank);
    write_time(out, time);
  }
  out.number(tensors.size());
  for (const auto& [name, cost] : tensors) {
    out.text(name);
    write_cost(out, cost);
  }
  return bytes;
}

Ledger Ledger::read(ByteView bytes, int ranks) {
  Reader in(bytes);
  Ledger ledger{std::string(in.text()), read_time(in), read_cost(in), in.number(), {}, {}, {}};
  for (std::size_t left = in.count(); left > 0; --left) {
    ledger.sets.insert({SetKey{in.number(), in.index(ranks - 1)}, {read_time(in), read_time(in)}});
  }
  for (std::size_t left = in.count(); left > 0; --left) {
    ledger.blame.insert({in.index(ranks - 1), read_time(in)});
  }
  for (std::size_t left = in.count(); left > 0; --left) {
    const std::string_view name = in.text();
    ledger.tensors.emplace_back(name, read_cost(in));
  }
  return ledger;
}

}  // namespace hvd
