#include "backends/nccl/library.h"

#include <dlfcn.h>

#include "common/errors.h"

namespace hvd::nccl {
namespace {

constexpr const char* kName = "libnccl.so.2";
constexpr const char* kMend =
    " Install NCCL, as a CUDA build of torch does, or set HVD_NCCL_LIBRARY to its path.";

// The loader gives the first copy of that name to all who ask later. So torch's goes before the
// system's, which might be too old for torch.
void* open(const Places& places) {
  std::vector<std::string> paths{places.chosen};
  if (places.chosen.empty()) {
    if (void* loaded = dlopen(kName, RTLD_NOW | RTLD_NOLOAD)) return loaded;
    paths = places.bundled;
    paths.emplace_back(kName);
  }
  std::string reasons;
  for (const std::string& path : paths) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    // NOLINTNEXTLINE(concurrency-mt-unsafe): its text is per thread
    reasons += (reasons.empty() ? "" : "; ") + std::string(dlerror());
  }
  throw Failure("NCCL does not load (" + reasons + ")." + kMend);
}

}  // namespace

Library::Library(const Places& places) : Api{} {
  void* library = open(places);
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) {
      throw Failure(std::string("what was loaded as NCCL has no ") + name + "." + kMend);
    }
  };
  find(GetVersion, "ncclGetVersion");
  GetVersion(&version);
  if (version < kOldestVersion) {
    throw Failure("NCCL is at version " + version_text(version) + ", and hvd needs " +
                  version_text(kOldestVersion) + " or later." + kMend);
  }
  find(GetErrorString, "ncclGetErrorString");
  find(GetLastError, "ncclGetLastError");
  find(GetUniqueId, "ncclGetUniqueId");
  find(CommInitRankConfig, "ncclCommInitRankConfig");
  find(CommGetAsyncError, "ncclCommGetAsyncError");
  find(CommCount, "ncclCommCount");
  find(CommAbort, "ncclCommAbort");
  find(GroupStart, "ncclGroupStart");
  find(GroupEnd, "ncclGroupEnd");
  find(AllReduce, "ncclAllReduce");
  find(ReduceScatter, "ncclReduceScatter");
  find(Reduce, "ncclReduce");
  find(AllGather, "ncclAllGather");
  find(Broadcast, "ncclBroadcast");
  find(Send, "ncclSend");
  find(Recv, "ncclRecv");
}

void Library::check(const char* what, Result result) const {
  if (!is_error(result)) return;
  const std::string detail = GetLastError(nullptr);
  throw Failure(std::string("NCCL failed in ") + what + ": " + GetErrorString(result) +
                (detail.empty() ? "" : ": " + detail) +
                ". Call shutdown and init to start afresh, or unset HVD_GPU to do without NCCL.");
}

std::string version_text(int version) {
  const int major = version < 10000 ? 1000 : 10000;  // the first is up to 2.8
  return std::to_string(version / major) + "." + std::to_string(version % major / 100) + "." +
         std::to_string(version % 100);
}

}  // namespace hvd::nccl
