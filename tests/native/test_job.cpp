// A whole job: on each rank, a thread for each process set makes mixed calls, in its own order.
// Then one rank leaves while the others wait for it.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include "backends/native/native.h"
#include "engine/world.h"
#include "tcp_transports.h"
#include "tests.h"
#include "threaded_transport.h"

namespace hvd::tests {
namespace {

using namespace std::chrono_literals;

constexpr int kBatches = 12;

struct ProcessSet {
  std::vector<int> members, hosts;
  std::map<int, std::shared_ptr<SharedMemory>> memory;  // by host
};

ProcessSet make_set(std::vector<int> members, const std::vector<int>& hosts, const Tuning& tuning) {
  ProcessSet set{std::move(members), {}, {}};
  for (const int rank : set.members) set.hosts.push_back(hosts[rank]);
  const auto layout = shared_layout(static_cast<int>(set.members.size()), tuning.segment_bytes);
  for (const int host : set.hosts) {
    const std::size_t neighbours = std::ranges::count(set.hosts, host);
    if (neighbours == 1 || set.memory.contains(host)) continue;
    const int file = memfd_create("hvd", 0);
    check(ftruncate(file, static_cast<off_t>(neighbours * layout.part_bytes())) == 0);
    set.memory[host] = std::make_shared<SharedMemory>(file, neighbours * layout.part_bytes());
    close(file);
  }
  return set;
}

// A request with its memory, and the result that it should have.
class Call {
 public:
  Call(Kind kind, int rows, int root, const std::vector<int>& members, int rank) {
    const int size = static_cast<int>(members.size());
    const auto input = [&](int from) {
      std::vector<float> values(kind == Kind::kAllgather  ? rows + from
                                : kind == Kind::kAlltoall ? rows * size
                                                          : rows);
      std::iota(values.begin(), values.end(), static_cast<float>(from * 7));
      return values;
    };
    in_ = out_ = input(rank);
    const bool reduces = kind == Kind::kAllreduce || kind == Kind::kReducescatter;
    expected_.resize(reduces ? rows : 0);
    for (int from = 0; from < size; ++from) {
      const std::vector<float> values = input(from);
      std::span part = values;
      if (kind == Kind::kAlltoall) part = part.subspan(rank * rows, rows);
      if (reduces) {
        std::ranges::transform(expected_, part, expected_.begin(), std::plus());
      } else if (kind != Kind::kBroadcast || from == root) {
        expected_.insert(expected_.end(), part.begin(), part.end());
      }
    }
    if (kind == Kind::kReducescatter) {
      const Range own = scattered_rows(rows, size, rank);
      expected_ = {expected_.begin() + own.begin, expected_.begin() + own.end};
      out_ = std::vector<float>(own.size());
    }
    request->signature.kind = kind;
    request->signature.root = kind == Kind::kBroadcast ? members[root] : 0;
    request->signature.tensors.push_back({DType::kFloat32, sizeof(float), {std::ssize(in_)}});
    auto* out = reinterpret_cast<std::byte*>(out_.data());
    request->operands.push_back(
        {reinterpret_cast<std::byte*>(in_.data()), gathers() ? nullptr : out});
  }

  void verify() const {
    const Operand& operand = request->operands[0];
    const std::span gathered(reinterpret_cast<const float*>(operand.owned.get()),
                             operand.gathered_rows);
    check(!request->error);
    check(std::ranges::equal(gathers() ? gathered : std::span(out_), expected_));
  }

  const RequestPtr request = std::make_shared<Request>();

 private:
  bool gathers() const { return hvd::gathers(request->signature.kind); }

  std::vector<float> in_, out_, expected_;
};

// Round the ring. The receiver first sees the offer, as one that takes any source would.
void pass_messages(Engine& engine, const std::vector<int>& members, int rows) {
  const auto start = [&](int from, int to) {
    const int peer = members[from == engine.rank() ? to : from];
    const std::shared_ptr<Engine> pair = engine.pairs().with(peer);
    const std::vector<int> ends{std::min(members[from], members[to]),
                                std::max(members[from], members[to])};
    auto call = std::make_unique<Call>(Kind::kBroadcast, rows, ends[0] == members[from] ? 0 : 1,
                                       ends, pair->rank());
    call->request->signature.kind = Kind::kMessage;
    call->request->name = "from " + std::to_string(from);
    while (to == engine.rank() && !pair->is_offered(call->request->name)) {
      std::this_thread::sleep_for(100us);
    }
    pair->submit(call->request);
    pair->progress_in_background();
    return std::pair(pair, std::move(call));
  };
  const int rank = engine.rank(), size = engine.size();
  for (const auto& [pair, call] :
       {start(rank, (rank + 1) % size), start((rank + size - 1) % size, rank)}) {
    pair->wait(*call->request, [] {});
    call->verify();
  }
}

void work(Engine& engine, const std::vector<int>& members, unsigned seed) {
  Random common(seed), own(seed + 1 + engine.rank());
  for (int batch = 0; batch < kBatches; ++batch) {
    std::vector<std::unique_ptr<Call>> calls(1 + common.below(5));
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const auto kind = static_cast<Kind>(common.below(5));
      const int rows = common.below(1 << common.below(16));
      calls[i] =
          std::make_unique<Call>(kind, rows, common.below(members.size()), members, engine.rank());
      calls[i]->request->name = std::to_string(i);
      calls[i]->request->will_be_awaited = own.below(4) != 0;
    }
    if (common.below(2) == 0) std::ranges::shuffle(calls, own);
    for (const auto& call : calls) {
      engine.submit(call->request);
      if (own.below(2) == 0) engine.progress_in_background();
      if (own.below(8) == 0) engine.wait_in_background(call->request, [] {});
      if (own.below(4) == 0) std::this_thread::sleep_for(own.below(3000) * 1us);
    }
    if (engine.size() > 1) pass_messages(engine, members, common.below(1 << common.below(16)));
    const std::jthread second_waiter([&] { engine.wait(*calls.back()->request, [] {}); });
    for (const auto& call : calls) {
      engine.wait(*call->request, [] {});
      call->verify();
    }
  }
}

void run_rank(const std::shared_ptr<Transport>& transport, const std::vector<ProcessSet>& sets,
              const Settings& settings, unsigned seed) {
  const int rank = transport->rank();
  World world(transport, {native_backend()}, settings);
  const bool all_ranks = seed % 2 == 0;
  if (rank == 0 || all_ranks) world.timeline().start("/dev/null", {true, all_ranks});
  std::vector<std::shared_ptr<Engine>> engines;
  std::vector<std::jthread> threads;
  for (ContextId context_id = 0; context_id < sets.size(); ++context_id) {
    const ProcessSet& set = sets[context_id];
    const auto position = std::ranges::find(set.members, rank);
    if (position == set.members.end()) continue;
    const auto memory = set.memory.find(set.hosts[position - set.members.begin()]);
    engines.push_back(world.add_engine(context_id, set.members, set.hosts,
                                       memory != set.memory.end() ? memory->second : nullptr));
    threads.emplace_back(work, std::ref(*engines.back()), set.members,
                         (seed * 100) + (context_id * 10));
  }
  threads.clear();

  if (rank == 1) {
    std::this_thread::sleep_for(seed % 4 == 0 ? 800ms : 0ms);  // long enough for a stall report
  } else {
    const Call unmatched(Kind::kAllreduce, 1, 0, sets[0].members, rank);
    engines[0]->submit(unmatched.request);
    engines[0]->wait(*unmatched.request, [] {});
    const Failure& error = unmatched.request->error.value();
    check(error.kind() == ErrorKind::kPeerLost);
    check(std::string_view(error.what()).find("shut down on rank") != std::string::npos);
  }
  world.stop();
  world.leave();
  while (!world.health().control.all_have_left()) std::this_thread::sleep_for(1ms);
}

}  // namespace

void test_job(unsigned seed) {
  Random random(seed);
  const int size = 2 + random.below(4);
  const Settings settings{
      .tuning = {Algorithm::kAuto, std::size_t{1024} << random.below(7)},
      .fusion_bytes = std::size_t{1} << random.below(22),
      .alarms = {.stall_warning = 10ms, .stall_shutdown = 1h, .warnings = false},
      .spare_cores = random.below(3) - 1};
  std::vector<int> everyone(size), hosts(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  const int host_count = 1 + random.below(size);
  for (int& host : hosts) host = random.below(host_count);
  const std::vector<ProcessSet> sets{
      make_set(everyone, hosts, settings.tuning),
      make_set({everyone.begin() + 1, everyone.end()}, hosts, settings.tuning),
      make_set({0, size - 1}, hosts, settings.tuning)};

  const auto transports = seed % 2 == 0 ? threaded_transports(size) : tcp_transports(size);
  std::vector<std::jthread> ranks;
  for (const auto& transport : transports) {
    ranks.emplace_back(run_rank, transport, sets, settings, seed);
  }
}

}  // namespace hvd::tests
