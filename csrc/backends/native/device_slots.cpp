#include "backends/native/device_slots.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>
#include <random>
#include <stdexcept>

#include "collectives/algorithms/shared.h"
#include "collectives/group/group.h"
#include "common/errors.h"

namespace hvd {
namespace {

// How many of the host's segments make a slot. A barrier can cost ranks that share a GPU a time
// slice, so slots are far longer than the host's, which are made to fit a cache. Longer still, and
// they would take memory from the model.
constexpr std::size_t kSegmentsInSlot = 192;

// The slots that this process has shared, for all process sets. Never destroyed: CUDA may be first.
class Exports {
 public:
  static Exports& instance() {
    static auto* const exports = new Exports;
    return *exports;
  }

  // Allocates up to `bytes`, and says how much. It stays until all have left `shm`.
  std::byte* add(Device& device, const ShmBuffer& shm, std::size_t& bytes,
                 Device::IpcHandle& ipc_handle) {
    sweep();
    const std::scoped_lock lock(mutex_);
    std::size_t left = kBudget;
    for (const Export& held : held_) left -= held.bytes;
    bytes = std::min(round_up(bytes, kGranule), left / 2 / kGranule * kGranule);
    if (bytes == 0) throw Failure("other process sets hold all the GPU memory that hvd takes.");
    held_.push_back({device.allocate_shared(bytes, ipc_handle), bytes, shm});
    return held_.back().memory.get();
  }

  void sweep() {
    const std::scoped_lock lock(mutex_);
    std::erase_if(held_, [](const Export& held) { return held.shm.all_have_left(); });
  }

 private:
  // Each set takes at most half of what is left. With less, later sets get short slots or go
  // through the host; with more, the model has less.
  static constexpr std::size_t kBudget = std::size_t{96} << 20;
  // A smaller allocation is part of a block this long, all of which its IPC handle would share.
  static constexpr std::size_t kGranule = std::size_t{2} << 20;

  struct Export {
    Device::Mapping memory;
    std::size_t bytes;
    ShmBuffer shm;
  };

  std::mutex mutex_;
  std::vector<Export> held_;
};

struct Report {
  Device::IpcHandle ipc_handle{};
  std::size_t bytes = 0;
  std::uint64_t nonce = 0;
  std::array<char, 248> error{};
};

// Every neighbour's report of how `attempt` went.
template <class Attempt>
std::vector<Report> try_together(Group& group, Attempt attempt) {
  ShmBuffer& shm = *group.shm();
  std::vector<Report> reports(shm.size());
  Report& own = reports[shm.rank()];
  try {
    attempt(own);
  } catch (const std::runtime_error& error) {
    std::string_view(error.what()).copy(own.error.data(), own.error.size() - 1);
  }
  Chunks chunks(reports.size());
  for (std::size_t i = 0; i < reports.size(); ++i) {
    auto* bytes = reinterpret_cast<std::byte*>(&reports[i]);
    chunks[i].append({bytes, bytes, sizeof(Report)});
  }
  shared_allgather(shm, group.host(), chunks);
  return reports;
}

std::string first_error(const std::vector<Report>& reports) {
  for (const Report& report : reports) {
    if (report.error[0] != 0) return report.error.data();
  }
  return {};
}

}  // namespace

void DeviceSlots::open(Group& group, DeviceMemory& memory) {
  memory.scratch(0);  // pinning may wait for the whole device, so not in the middle of training
  if (group.shm() == nullptr) return;
  ShmBuffer& shm = *group.shm();
  std::string error = share(group, memory.device());
  if (error.empty()) error = try_out(group, memory);
  if (!error.empty()) {
    close();
    shm.leave();
    shm.barrier();
    Exports::instance().sweep();
    pin_host_slots(shm, memory.device());
  }
  memory.use(slots_);
  if (!error.empty() && shm.rank() == 0 && group.tuning().device_ipc) {
    group.warn(
        "the ranks of this host cannot all share GPU memory, so their data goes through the "
        "host's, which is slower: " +
        error + " HVD_GPU=no-ipc chooses this without a warning.");
  }
}

std::string DeviceSlots::share(Group& group, Device& device) {
  const ShmBuffer& shm = *group.shm();
  slots_.first.resize(shm.size());
  slots_.bytes = std::max(kSegmentsInSlot * group.tuning().segment_bytes, shm.host_slots().bytes);
  const std::vector<Report> reports = try_together(group, [&](Report& own) {
    if (!group.tuning().device_ipc) throw Failure("some rank has HVD_GPU=no-ipc.");
    own.bytes = 2 * slots_.bytes;
    slots_.first[shm.rank()] = Exports::instance().add(device, shm, own.bytes, own.ipc_handle);
  });
  if (std::string error = first_error(reports); !error.empty()) return error;

  for (const Report& report : reports) slots_.bytes = std::min(slots_.bytes, report.bytes / 2);
  return first_error(try_together(group, [&](Report&) {
    for (int rank = 0; rank < shm.size(); ++rank) {
      if (rank == shm.rank()) continue;
      slots_.first[rank] =
          mappings_.emplace_back(device.open_shared(reports[rank].ipc_handle)).get();
    }
  }));
}

// Some drivers open a peer's memory, and then do not deliver what is written there. So each rank
// writes a word to every slot, and all read all of them back. Cost: two launches.
std::string DeviceSlots::try_out(Group& group, DeviceMemory& memory) {
  using Word = std::uint64_t;
  ShmBuffer& shm = *group.shm();
  const auto size = static_cast<std::size_t>(shm.size());
  const std::vector<Report> reports = try_together(group, [&](Report& own) {
    own.nonce = std::random_device()();
    mappings_.push_back(memory.device().allocate_pinned(size * size * sizeof(Word)));
  });
  if (std::string error = first_error(reports); !error.empty()) return error;

  const auto word = [&](std::size_t writer, std::size_t owner) {
    return (reports[writer].nonce << 32) | ((owner * size) + writer);
  };
  auto* words = reinterpret_cast<Word*>(mappings_.back().get());
  for (std::size_t owner = 0; owner < size; ++owner) {
    words[owner] = word(shm.rank(), owner);
    memory.copy(reinterpret_cast<std::byte*>(words + owner), sizeof(Word),
                slots_.first[owner] + (shm.rank() * sizeof(Word)));
  }
  memory.finish();
  shm.barrier();
  for (std::size_t owner = 0; owner < size; ++owner) {
    memory.copy(slots_.first[owner], size * sizeof(Word),
                reinterpret_cast<std::byte*>(words + (owner * size)));
  }
  memory.finish();
  return first_error(try_together(group, [&](Report&) {
    for (std::size_t i = 0; i < size * size; ++i) {
      if (words[i] == word(i % size, i / size)) continue;
      throw Failure("the driver grants access to a peer's memory, but data does not arrive there.");
    }
  }));
}

void DeviceSlots::pin_host_slots(ShmBuffer& shm, Device& device) {
  const ByteSpan pages = shm.pages();
  try {
    mappings_.push_back(device.pin(pages.data(), pages.size()));
  } catch (const std::runtime_error& error) {
    throw Failure(std::string(error.what()) + " Set HVD_ALGORITHM=ring, which shares no memory.");
  }
  slots_ = shm.host_slots();
  for (std::byte*& first : slots_.first) first = mappings_[0].get() + (first - pages.data());
}

void DeviceSlots::leave(ShmBuffer& shm) {
  shm.leave();
  Exports::instance().sweep();
}

}  // namespace hvd
