#include "backends/nccl/terms.h"

#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "collectives/collectives.h"

namespace hvd::nccl {
namespace {

struct Terms {
  Device::Uuid gpu;
  std::size_t host_id;
  int version;
  int may_share_gpu;
};

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): as NCCL itself does
  return value != nullptr ? value : "";
}

// NCCL compares GPUs only within what it takes for one host, and from 2.30 can be told not to.
Terms terms_of(const Means& means) {
  const int version = means.library.version;
  return {means.memory.device().uuid(), std::hash<std::string_view>()(variable("NCCL_HOSTID")),
          version, version >= 23000 && variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1" ? 1 : 0};
}

std::vector<Terms> gather(Group& group, const Terms& own) {
  std::vector<Terms> all(group.size());
  const ByteSpan bytes = group.workspace(all.size() * sizeof(Terms));
  Chunks chunks(all.size());
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    std::byte* entry = bytes.data() + (rank * sizeof(Terms));
    std::memcpy(entry, &own, sizeof(Terms));
    chunks[rank].append({entry, entry, sizeof(Terms)});
  }
  allgather(group, group.host(), chunks);
  std::memcpy(all.data(), bytes.data(), bytes.size());
  return all;
}

std::string disagreement(const std::vector<Terms>& all, std::span<const int> members) {
  const auto rank = [&](std::size_t i) { return "rank " + std::to_string(members[i]); };
  std::map<std::pair<Device::Uuid, std::size_t>, std::size_t> users;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (all[i].version != all[0].version) {
      return rank(0) + " has NCCL " + version_text(all[0].version) + ", and " + rank(i) + " has " +
             version_text(all[i].version) + ". Install the same on all hosts.";
    }
    const auto [first, is_new] = users.try_emplace({all[i].gpu, all[i].host_id}, i);
    if (!is_new && all[i].may_share_gpu == 0) {
      return rank(first->second) + " and " + rank(i) +
             " use the same GPU, which NCCL refuses. Give each its own, as with "
             "torch.cuda.set_device(hvd.local_rank()), or unset HVD_GPU.";
    }
  }
  return {};
}

}  // namespace

std::unique_ptr<Means> agree_on_terms(Group& group, const Places& places, std::string& problem) {
  std::unique_ptr<Means> means;
  Terms own{};
  try {
    means = std::make_unique<Means>(group, places);
    own = terms_of(*means);
  } catch (const std::runtime_error& error) {
    problem = "on rank " + std::to_string(group.members()[group.rank()]) + ", " + error.what();
  }
  problem = first_error(group, problem);
  if (problem.empty()) problem = disagreement(gather(group, own), group.members());
  return problem.empty() ? std::move(means) : nullptr;
}

}  // namespace hvd::nccl
