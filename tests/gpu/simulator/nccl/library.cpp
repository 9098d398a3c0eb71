// NCCL's entry points on the simulated GPU. They end the process at a mistake that the real
// library would punish with a hang or with wrong data, or only now and then.
#include <thread>

#include "communicator.h"

namespace simulator::nccl {
namespace {

using hvd::Stream;

enum class Handle : std::uintptr_t { kNull };  // none is used twice

struct UniqueId {
  int process, file;
  std::uint64_t nonce;
  char unused[112];

  std::string name() const { return "simulated NCCL " + std::to_string(nonce); }
};

// As in 2.14. The next field came with 2.17, and lies in this one's padding.
struct Config {
  std::size_t size;
  unsigned magic, version;
  int blocking;
};

struct Group {
  int depth = 0;
  Handle handle{};
  Stream stream{};
  std::vector<Call> calls;
};

struct Library {
  const int process = getpid();
  std::atomic<bool> occupied = false, abort_is_blocked = false;
  std::map<std::uint64_t, std::unique_ptr<Board::File>> unused_ids;
  std::map<Handle, Communicator> communicators;
  std::uintptr_t handles = 0;
  Group group;
  int exit_status = 0;
};

Library& library = *new Library;

// Marks a thread's stay in the library, which lasts for as long as it has a group open.
class Visit {
 public:
  Visit() {
    require(getpid() == library.process, "a call in a forked child");
    if (!std::exchange(inside_, true)) {
      require(!library.occupied.exchange(true), "two threads are inside at once");
      // Even the shortest sleep gives a rival the time, and the core, to run into this one.
      std::this_thread::sleep_for(
          std::chrono::microseconds(1 + random_below(controls.nccl_delay_us + 1)));
    }
    lock.lock();
  }
  ~Visit() {
    if (library.group.depth == 0) step_outside();
  }

  static void step_outside() {
    if (std::exchange(inside_, false)) library.occupied = false;
  }

  std::unique_lock<std::recursive_mutex> lock{mutex(), std::defer_lock};

 private:
  static inline thread_local bool inside_ = false;
};

Communicator& communicator(Handle handle) {
  const auto found = library.communicators.find(handle);
  require(found != library.communicators.end(), "a call after the abort, or on no communicator");
  return found->second;
}

// Up to 2.25, a thread's last job stays with it until a call on the same communicator collects it.
thread_local Handle uncollected = Handle::kNull;

void begin_job(Handle handle) {
  require(controls.nccl_version >= 22600 || uncollected == handle ||
              !library.communicators.contains(uncollected),
          "a job of another communicator that this thread has not collected");
  uncollected = handle;
}

Result launch_group() {
  if (library.group.depth > 0) return kSuccess;
  Group group = std::exchange(library.group, {});
  if (group.calls.empty()) return kSuccess;
  begin_job(group.handle);
  return communicator(group.handle).launch(std::move(group.calls), group.stream);
}

Result submit(const Terms& terms, const void* in, void* out, Handle handle, Stream stream) {
  const Visit visit;
  if (const Result error = communicator(handle).admit()) return error;
  const Endpoint& own = communicator(handle).endpoint();
  const Call call = checked_call(terms, in, out, own.rank, own.size, own.device);
  controls.nccl_reductions += call.reduces();
  if (call.kind == kSend) {
    ++controls.nccl_sends;
    controls.nccl_sent_bytes_to[call.root] += call.bytes();
  }
  if (call.is_collective() && call.count == 0) return kSuccess;  // NCCL drops these unseen
  Group& group = library.group;
  require(group.calls.empty() || (group.handle == handle && group.stream == stream),
          "a group of several communicators or streams, which is not simulated");
  check_independent(call, group.calls);
  group.handle = handle;
  group.stream = stream;
  group.calls.push_back(call);
  return launch_group();
}

std::unique_ptr<Board::File> file_for(const UniqueId& id) {
  if (auto own = library.unused_ids.extract(id.nonce)) return std::move(own.mapped());
  auto file = Board::File::open(id.process, id.file, id.name());
  // If the id's maker has given up, this rank waits where no other will come.
  return file ? std::move(file) : Board::File::create(id.name());
}

[[gnu::constructor]] void watch_exit() {
  on_exit([](int status, void*) { library.exit_status = status; }, nullptr);
}

// This runs after every exit handler and static destructor, any of which may release one.
[[gnu::destructor]] void check_released() {
  if (getpid() != library.process || library.exit_status != 0 || library.abort_is_blocked) return;
  require(library.communicators.empty(), "a communicator was never released");
}

}  // namespace

EXPORTED Result ncclGetVersion(int* version) { return *version = controls.nccl_version, kSuccess; }

EXPORTED const char* ncclGetErrorString(Result result) {
  switch (result) {
    case kSuccess: return "no error";
    case kCudaError: return "unhandled cuda error";
    case kSystemError: return "unhandled system error";
    case kRemoteError: return "remote process exited or there was a network error";
    case kInProgress: return "NCCL operation in progress";
  }
  return "unknown result code";
}

EXPORTED const char* ncclGetLastError(Handle) { return last_error; }

EXPORTED Result ncclGetUniqueId(UniqueId* id) {
  const Visit visit;
  *id = {getpid(), -1, random_below(UINT64_MAX), {}};
  id->file = (library.unused_ids[id->nonce] = Board::File::create(id->name()))->file;
  return kSuccess;
}

EXPORTED Result ncclCommInitRankConfig(Handle* handle, int size, UniqueId id, int rank,
                                       const Config* config) {
  const Visit visit;
  require(library.group.depth == 0, "an init in a group, which is not simulated");
  require(config != nullptr && config->size == sizeof(Config), "a config of the wrong size");
  require(config->magic == 0xcafebeef, "a config with the wrong magic");
  require(config->version >= 21400 && config->version < 21700, "a config of the wrong version");
  require(config->blocking == 0, "a config that is blocking");
  require(rank >= 0 && rank < size && size <= kMostRanks, "no such rank, or too many");
  require(id.process > 0, "an id that ncclGetUniqueId did not make");
  require(selected_device() >= 0, "an init with no device selected");
  auto file = file_for(id);
  *handle = Handle::kNull;
  if (controls.nccl_fails_init == 1) return failure(kCudaError, "the simulated init failed");
  if (controls.nccl_fails_init == 2) file.reset();
  *handle = Handle{++library.handles};
  begin_job(*handle);
  library.communicators.try_emplace(*handle, std::move(file), rank, size, selected_device());
  ++controls.nccl_communicators;
  return kInProgress;
}

EXPORTED Result ncclCommGetAsyncError(Handle handle, Result* state) {
  const Visit visit;
  return *state = communicator(handle).poll(), kSuccess;
}

EXPORTED Result ncclCommCount(Handle handle, int* size) {
  const Visit visit;
  if (const Result error = communicator(handle).admit()) return error;
  if (uncollected == handle) uncollected = Handle::kNull;
  return *size = communicator(handle).endpoint().size, kSuccess;
}

EXPORTED Result ncclCommAbort(Handle handle) {
  Visit visit;
  if (handle == Handle::kNull) return kSuccess;
  require(library.group.depth == 0, "an abort with a group still open");
  Communicator& aborted = communicator(handle);
  ++controls.nccl_aborts;
  const auto park_while = [&](auto condition) {
    // What has waited this long touches nothing, and torch lets other threads in as well.
    for (int waited = 0; condition(); ++waited) {
      if (waited == 1000) visit.step_outside();
      visit.lock.unlock();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      visit.lock.lock();
    }
  };
  park_while([] { return library.abort_is_blocked = controls.nccl_abort_blocks != 0; });
  aborted.stop();
  park_while([&] { return controls.nccl_abort_awaits_peers != 0 && aborted.has_active_peer(); });
  library.communicators.erase(handle);
  --controls.nccl_communicators;
  return kSuccess;
}

EXPORTED Result ncclGroupStart() {
  const Visit visit;
  return ++library.group.depth, kSuccess;
}

EXPORTED Result ncclGroupEnd() {
  const Visit visit;
  require(library.group.depth-- > 0, "the end of a group that was not started");
  return launch_group();
}

EXPORTED Result ncclAllReduce(const void* in, void* out, std::size_t count, Type type, Op op,
                              Handle handle, Stream stream) {
  return submit({kAllReduce, count, type, op}, in, out, handle, stream);
}

EXPORTED Result ncclReduceScatter(const void* in, void* out, std::size_t count, Type type, Op op,
                                  Handle handle, Stream stream) {
  return submit({kReduceScatter, count, type, op}, in, out, handle, stream);
}

EXPORTED Result ncclReduce(const void* in, void* out, std::size_t count, Type type, Op op, int root,
                           Handle handle, Stream stream) {
  return submit({kReduce, count, type, op, root}, in, out, handle, stream);
}

EXPORTED Result ncclAllGather(const void* in, void* out, std::size_t count, Type type,
                              Handle handle, Stream stream) {
  return submit({kAllGather, count, type}, in, out, handle, stream);
}

EXPORTED Result ncclBroadcast(const void* in, void* out, std::size_t count, Type type, int root,
                              Handle handle, Stream stream) {
  return submit({kBroadcast, count, type, kSum, root}, in, out, handle, stream);
}

EXPORTED Result ncclSend(const void* in, std::size_t count, Type type, int peer, Handle handle,
                         Stream stream) {
  return submit({kSend, count, type, kSum, peer}, in, nullptr, handle, stream);
}

EXPORTED Result ncclRecv(void* out, std::size_t count, Type type, int peer, Handle handle,
                         Stream stream) {
  return submit({kRecv, count, type, kSum, peer}, nullptr, out, handle, stream);
}

}  // namespace simulator::nccl
