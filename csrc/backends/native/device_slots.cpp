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

// How many of the host's segments make an area. A barrier can cost ranks that share a GPU a time
// slice, so areas are far longer than the host's, which are made to fit a cache.
constexpr std::size_t kSegmentsInArea = 192;

// The areas that this process has shared, for all process sets. Never destroyed: CUDA may be first.
class Exports {
 public:
  static Exports& instance() {
    static auto* const exports = new Exports;
    return *exports;
  }

  // Allocates up to `bytes`, and says how much. It stays until all have left `board`.
  std::byte* add(Device& device, const Board& board, std::size_t& bytes, Device::Ticket& ticket) {
    sweep();
    const std::scoped_lock lock(mutex_);
    std::size_t left = kBudget;
    for (const Export& held : held_) left -= held.bytes;
    bytes = std::min(round_up(bytes, kGranule), left / 2 / kGranule * kGranule);
    if (bytes == 0) throw Failure("other process sets hold all the GPU memory that hvd takes.");
    held_.push_back({device.allocate_shared(bytes, ticket), bytes, board});
    return held_.back().memory.get();
  }

  void sweep() {
    const std::scoped_lock lock(mutex_);
    std::erase_if(held_, [](const Export& held) { return held.board.all_have_left(); });
  }

 private:
  static constexpr std::size_t kBudget = std::size_t{96} << 20;
  // A smaller allocation is part of a block this long, all of which its ticket would share.
  static constexpr std::size_t kGranule = std::size_t{2} << 20;

  struct Export {
    Device::Mapping memory;
    std::size_t bytes;
    Board board;
  };

  std::mutex mutex_;
  std::vector<Export> held_;
};

struct Report {
  Device::Ticket ticket{};
  std::size_t bytes = 0;
  std::array<char, 248> refusal{};
};

// Every neighbour's report of how `attempt` went.
template <class Attempt>
std::vector<Report> try_together(Group& group, Attempt attempt) {
  Board& board = *group.board();
  std::vector<Report> reports(board.size());
  Report& own = reports[board.rank()];
  try {
    attempt(own);
  } catch (const std::runtime_error& error) {
    std::string_view(error.what()).copy(own.refusal.data(), own.refusal.size() - 1);
  }
  Chunks chunks(reports.size());
  for (std::size_t i = 0; i < reports.size(); ++i) {
    auto* bytes = reinterpret_cast<std::byte*>(&reports[i]);
    chunks[i].append({bytes, bytes, sizeof(Report)});
  }
  shared_allgather(board, group.host(), chunks);
  return reports;
}

std::string first_refusal(const std::vector<Report>& reports) {
  for (const Report& report : reports) {
    if (report.refusal[0] != 0) return report.refusal.data();
  }
  return {};
}

}  // namespace

DeviceAreas::DeviceAreas(Group& group, Device& device) : board_(group.board()) {
  if (board_ == nullptr) return;
  const std::string refusal = share(group, device);
  if (refusal.empty()) return;
  close();
  board_->leave();
  board_->meet();
  Exports::instance().sweep();
  pin_host_areas(device);
  if (board_->rank() == 0 && group.tuning().device_ipc) {
    group.warn(
        "the ranks of this host cannot all share GPU memory, so their data goes through the "
        "host's, which is slower: " +
        refusal + " HVD_GPU=no-ipc chooses this without a warning.");
  }
}

std::string DeviceAreas::share(Group& group, Device& device) {
  areas_.first.resize(board_->size());
  areas_.bytes =
      std::max(kSegmentsInArea * group.tuning().segment_bytes, board_->host_areas().bytes);
  const std::vector<Report> offers = try_together(group, [&](Report& own) {
    if (!group.tuning().device_ipc) throw Failure("some rank has HVD_GPU=no-ipc.");
    own.bytes = 2 * areas_.bytes;
    areas_.first[board_->rank()] = Exports::instance().add(device, *board_, own.bytes, own.ticket);
  });
  if (std::string refusal = first_refusal(offers); !refusal.empty()) return refusal;

  for (const Report& offer : offers) areas_.bytes = std::min(areas_.bytes, offer.bytes / 2);
  return first_refusal(try_together(group, [&](Report&) {
    for (int rank = 0; rank < board_->size(); ++rank) {
      if (rank == board_->rank()) continue;
      areas_.first[rank] = mappings_.emplace_back(device.open_shared(offers[rank].ticket)).get();
    }
  }));
}

void DeviceAreas::pin_host_areas(Device& device) {
  const ByteSpan pages = board_->pages();
  try {
    mappings_.push_back(device.pin(pages.data(), pages.size()));
  } catch (const std::runtime_error& error) {
    throw Failure(std::string(error.what()) + " Set HVD_ALGORITHM=ring, which shares no memory.");
  }
  areas_ = board_->host_areas();
  for (std::byte*& first : areas_.first) first = mappings_[0].get() + (first - pages.data());
}

void DeviceAreas::leave(Board& board) {
  board.leave();
  Exports::instance().sweep();
}

}  // namespace hvd
