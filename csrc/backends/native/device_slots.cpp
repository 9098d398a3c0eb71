#include "backends/native/device_slots.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <stdexcept>

#include "collectives/algorithms/shared.h"
#include "collectives/group/group.h"
#include "common/errors.h"

namespace hvd {
namespace {

// How many of the host's segments make a slot. A barrier can cost ranks that share a GPU a time
// slice, so slots are far longer than the host's, which are made to fit a cache.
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

DeviceSlots::DeviceSlots(Group& group, Device& device) : shm_(group.shm()) {
  if (shm_ == nullptr) return;
  const std::string error = share(group, device);
  if (error.empty()) return;
  close();
  shm_->leave();
  shm_->barrier();
  Exports::instance().sweep();
  pin_host_slots(device);
  if (shm_->rank() == 0 && group.tuning().device_ipc) {
    group.warn(
        "the ranks of this host cannot all share GPU memory, so their data goes through the "
        "host's, which is slower: " +
        error + " HVD_GPU=no-ipc chooses this without a warning.");
  }
}

std::string DeviceSlots::share(Group& group, Device& device) {
  slots_.first.resize(shm_->size());
  slots_.bytes = std::max(kSegmentsInSlot * group.tuning().segment_bytes, shm_->host_slots().bytes);
  const std::vector<Report> reports = try_together(group, [&](Report& own) {
    if (!group.tuning().device_ipc) throw Failure("some rank has HVD_GPU=no-ipc.");
    own.bytes = 2 * slots_.bytes;
    slots_.first[shm_->rank()] = Exports::instance().add(device, *shm_, own.bytes, own.ipc_handle);
  });
  if (std::string error = first_error(reports); !error.empty()) return error;

  for (const Report& report : reports) slots_.bytes = std::min(slots_.bytes, report.bytes / 2);
  return first_error(try_together(group, [&](Report&) {
    for (int rank = 0; rank < shm_->size(); ++rank) {
      if (rank == shm_->rank()) continue;
      slots_.first[rank] =
          mappings_.emplace_back(device.open_shared(reports[rank].ipc_handle)).get();
    }
  }));
}

void DeviceSlots::pin_host_slots(Device& device) {
  const ByteSpan pages = shm_->pages();
  try {
    mappings_.push_back(device.pin(pages.data(), pages.size()));
  } catch (const std::runtime_error& error) {
    throw Failure(std::string(error.what()) + " Set HVD_ALGORITHM=ring, which shares no memory.");
  }
  slots_ = shm_->host_slots();
  for (std::byte*& first : slots_.first) first = mappings_[0].get() + (first - pages.data());
}

void DeviceSlots::leave(ShmBuffer& shm) {
  shm.leave();
  Exports::instance().sweep();
}

}  // namespace hvd
