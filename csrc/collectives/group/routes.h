// Whether the ranks of a host copy directly, or through the shared-memory buffer.
//
// No threshold tells: either route can be twice as fast as the other, by the CPU, the kernel, and
// whether the tensors lie on huge pages. So for each collective and each power of two of its
// length, the ranks now and then time both, and take the quicker until the next such *trial*. Only
// collectives that move bytes unchanged have a choice, so no result depends on it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>

#include "transport/shm/buffer.h"

namespace hvd {

class Routes {
 public:
  enum class Collective : std::uint8_t { kAllgather, kAlltoall, kBroadcast };

  // Below this, two barriers and a system call cost more than any second copy. A higher limit
  // would only forgo gains, since a trial decides.
  static constexpr std::size_t kShortest = std::size_t{64} << 10;

  bool has_choice(std::size_t bytes) const { return bytes >= kShortest && !refused_; }

  // All ranks of the host call this alike, where there is a choice. If `direct` returns false, the
  // kernel has refused, and it is never tried again.
  void take_quicker(ShmBuffer& shm, Collective collective, std::size_t bytes,
                    const std::function<bool()>& direct, const std::function<void()>& buffered);

  std::uint64_t direct_transfers() const { return direct_transfers_; }

 private:
  struct Record {
    std::uint64_t calls = 0;
    std::array<double, 4> trial{};  // seconds a byte: buffered twice, then direct twice
    bool direct = false;
  };

  static bool direct_has_won(ShmBuffer& shm, const Record& record);

  std::map<std::pair<Collective, int>, Record> records_;
  std::uint64_t direct_transfers_ = 0;
  bool refused_ = false;
};

}  // namespace hvd
