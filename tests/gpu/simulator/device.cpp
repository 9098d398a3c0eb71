// The device interface on the host, stricter than a GPU. gpu/simulator/runtime.py drives it.
#include "device/device.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include "driver.h"
#include "kernels.h"

Controls controls{};

namespace simulator {
namespace {

using hvd::Stream;

// The stream of a library that computes on the host, and so cannot be late.
constexpr Stream kImmediate{1};
constexpr std::size_t kPage = 4096;
constexpr int kDevices = 8;

struct State {
  std::recursive_mutex mutex;
  AddressSpace memory;
  std::map<Stream, std::shared_ptr<Queue>> queues{{Stream::kDefault, std::make_shared<Queue>()},
                                                  {kImmediate, std::make_shared<Queue>()}};
  std::map<const std::byte*, std::pair<std::size_t, int>> peers;  // opened bytes, and their GPU
  std::uintptr_t last_stream = 2;
  bool met_hold = false;  // as opposed to a kernel that waits for a peer
  std::minstd_rand random{static_cast<unsigned>(getpid())};
};

State& state = *new State;

thread_local int selected = -1;  // the thread's device

template <class Work>
void enqueue(Stream stream, Work work) {
  const std::scoped_lock lock(state.mutex);
  queue(stream).add([work] { return work(), true; });
  if (stream == kImmediate) queue(stream).advance_to(queue(stream).end());
}

Stream new_stream() {
  const std::scoped_lock lock(state.mutex);
  const Stream stream{++state.last_stream};
  state.queues[stream] = std::make_shared<Queue>();
  return stream;
}

void refuse_if(bool refused, const std::string& what) {
  if (refused) throw std::runtime_error("the simulated GPU " + what + ".");
}

std::shared_ptr<std::byte> junk(std::size_t bytes) {
  void* data = std::aligned_alloc(AddressSpace::kAlignment, (bytes | 255) + 1);
  return {static_cast<std::byte*>(std::memset(data, 0xfd, bytes)), std::free};
}

// A file's first page counts the processes that have opened it, and the rest is device memory.
std::shared_ptr<std::byte> map_file(int file, std::size_t bytes) {
  void* pages = mmap(nullptr, kPage + bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (pages == MAP_FAILED) fault("opened memory that its owner has freed");
  return {static_cast<std::byte*>(pages) + kPage, [=](std::byte*) {
            munmap(pages, kPage + bytes);
            close(file);
          }};
}

std::atomic<int>& guests(std::byte* data) {
  return *reinterpret_cast<std::atomic<int>*>(data - kPage);
}

class Device final : public hvd::Device {
 public:
  explicit Device(int index) : index_(index) {}

  Selection select() override {
    return {this, [previous = std::exchange(selected, index_)](void*) { selected = previous; }};
  }

  std::shared_ptr<const Stream> make_stream() override {
    return {new Stream(new_stream()), [](const Stream* stream) {
              const std::scoped_lock lock(state.mutex);
              if (queue(*stream).position() < queue(*stream).end()) fault("dropped a busy stream");
              state.queues.erase(*stream);
              delete stream;
            }};
  }

  Event record(Stream stream) override {
    const std::scoped_lock lock(state.mutex);
    refuse_if(controls.refuses_events != 0, "records no events");
    const std::uint64_t end = queue(stream).end();
    return std::make_shared<Queue::Work>(
        [end, source = state.queues[stream]] { return source->advance_to(end); });
  }

  bool is_idle(Stream stream) override {
    const std::scoped_lock lock(state.mutex);
    controls.unselected_polls += selected != index_;
    Queue& own = queue(stream);
    own.advance_to(own.position() + (state.random() % 4));
    return own.position() == own.end();
  }

  void await(Stream stream, const Event& event) override {
    const std::scoped_lock lock(state.mutex);
    queue(stream).add(*static_cast<Queue::Work*>(event.get()));
  }

  void launch(Stream stream, const hvd::Batch& batch) override {
    const std::scoped_lock lock(state.mutex);
    ++controls.launches;
    for (const auto& [start, peer] : state.peers) {
      const std::byte* first = batch.sources[0];
      if (start <= first && first < start + peer.first) controls.first_peer_read = peer.second;
    }
    enqueue(stream, [this, batch] {
      run(batch, [this](const std::byte* data, std::size_t bytes) { return reach(data, bytes); });
    });
    // Work may be early as well as late.
    if (state.random() % 4 == 0) queue(stream).advance_to(queue(stream).end());
  }

  void zero(Stream stream, std::byte* data, std::size_t bytes) override {
    enqueue(stream, [=, this] { std::memset(reach(data, bytes), 0, bytes); });
  }

  std::byte* allocate(Stream, std::size_t bytes) override {
    const std::scoped_lock lock(state.mutex);
    ++controls.allocations;
    return take(bytes, junk);
  }

  void free(Stream stream, std::byte* data) noexcept override {
    const std::scoped_lock lock(state.mutex);
    const bool idle = queue(stream).position() == queue(stream).end();
    enqueue(idle ? kImmediate : stream, [=] { give_back(data); });
  }

  void load_kernels() override { refuse_if(controls.refuses_kernels != 0, "runs no such code"); }

  Uuid uuid() override { return {std::byte{0x9d}, static_cast<std::byte>(index_)}; }

  Mapping allocate_pinned(std::size_t bytes) override {
    const std::scoped_lock lock(state.mutex);
    const auto data = junk(bytes);
    state.memory.add_in_place(index_, data, bytes);
    return {data.get(), unmap};
  }

  Mapping pin(std::byte* pages, std::size_t bytes) override {
    const std::scoped_lock lock(state.mutex);
    refuse_if(controls.refuses_pinning != 0, "pins no memory");
    return {state.memory.add(index_, {pages, [](std::byte*) {}}, bytes), unmap};
  }

  Mapping allocate_shared(std::size_t bytes, IpcHandle& ipc_handle) override {
    refuse_if(controls.refuses_sharing != 0, "shares no memory");
    std::byte* address = take(bytes, [&](std::size_t) {
      const Origin origin{getpid(), memfd_create("simulated GPU", MFD_CLOEXEC), index_, bytes};
      if (ftruncate(origin.file, kPage + bytes) != 0) fault("the host is out of memory");
      std::memcpy(ipc_handle.data(), &origin, sizeof(origin));
      return map_file(origin.file, bytes);
    });
    return {address, [this](std::byte* data) {
              if (guests(reach(data, 0)) != 0) fault("freed memory that another process has open");
              give_back(data);
            }};
  }

  Mapping open_shared(const IpcHandle& ipc_handle) override {
    const std::scoped_lock lock(state.mutex);
    refuse_if(controls.refuses_opening != 0, "has no access to its peer");
    Origin origin{};
    std::memcpy(&origin, ipc_handle.data(), sizeof(origin));
    if (origin.process == getpid()) fault("opened its own IPC handle");
    const std::string path =
        "/proc/" + std::to_string(origin.process) + "/fd/" + std::to_string(origin.file);
    const auto data = map_file(open(path.c_str(), O_RDWR | O_CLOEXEC), origin.bytes);
    ++guests(data.get());
    const bool fakes = controls.fakes_peer_access != 0;
    std::byte* opened = state.memory.add(index_, fakes ? junk(origin.bytes) : data, origin.bytes);
    state.peers[opened] = {origin.bytes, origin.device};
    return {opened, [data](std::byte* address) {
              const std::scoped_lock guard(state.mutex);
              --guests(data.get());
              state.peers.erase(address);
              unmap(address);
            }};
  }

  std::byte* reach(const std::byte* address, std::size_t bytes) const {
    const std::scoped_lock lock(state.mutex);
    if (controls.reaches_host_memory != 0 && !state.memory.is_device_address(address)) {
      return const_cast<std::byte*>(address);
    }
    return state.memory.resolve(index_, address, bytes);
  }

 private:
  struct Origin {
    int process, file, device;
    std::size_t bytes;
  };

  template <class Make>
  std::byte* take(std::size_t bytes, Make make) {
    const std::scoped_lock lock(state.mutex);
    refuse_if(std::cmp_greater(bytes, controls.capacity), "is out of memory");
    controls.library_bytes += bytes;
    return state.memory.add(index_, make(bytes), bytes);
  }

  static void give_back(std::byte* address) {
    const std::scoped_lock lock(state.mutex);
    controls.library_bytes -= state.memory.remove(address);
  }

  static void unmap(std::byte* address) {
    const std::scoped_lock lock(state.mutex);
    state.memory.remove(address);
  }

  int index_;
};

Device& device(int index) {
  static auto* const devices = new std::map<int, Device>;
  if (index < 0 || index >= kDevices) fault("there is no such GPU");
  const std::scoped_lock lock(state.mutex);
  return devices->try_emplace(index, index).first->second;
}

}  // namespace

std::recursive_mutex& mutex() { return state.mutex; }

int selected_device() { return selected; }

Queue& queue(Stream stream) {
  if (!state.queues.contains(stream)) fault("used a stream that does not exist");
  return *state.queues[stream];
}

bool is_for_kernels(const std::byte* address) {
  return controls.reaches_host_memory != 0 || state.memory.is_device_address(address) ||
         state.memory.is_in_a_block(address);
}

std::byte* reach(int index, const std::byte* address, std::size_t bytes) {
  return device(index).reach(address, bytes);
}

// What hvd asks the driver itself.

EXPORTED int cuDriverGetVersion(int* version) { return *version = controls.driver_version, 0; }

EXPORTED int cuInit(unsigned) { return controls.finds_no_gpu != 0 ? 100 : 0; }

// What an array library needs of the GPU.

EXPORTED void select_device(int index) { selected = index; }

EXPORTED std::uintptr_t create_stream() { return static_cast<std::uintptr_t>(new_stream()); }

EXPORTED void synchronize(Stream stream) {
  std::unique_lock lock(state.mutex);
  const std::uint64_t end = queue(stream).end();
  while (state.met_hold = false, !queue(stream).advance_to(end)) {
    if (state.met_hold) fault("waited for a stream that is held");
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    lock.lock();
  }
}

EXPORTED bool is_idle(int index, Stream stream) { return device(index).is_idle(stream); }

EXPORTED void hold(Stream stream) {
  const std::scoped_lock lock(state.mutex);
  controls.holds = 1;
  queue(stream).add([] { return !(state.met_hold = controls.holds != 0); });
}

EXPORTED std::byte* create_array(int index, std::size_t bytes) {
  const std::scoped_lock lock(state.mutex);
  return state.memory.add(index, junk(bytes), bytes);
}

// As in a library's pool, only earlier work of the same stream may still use the memory.
EXPORTED void destroy_array(Stream stream, std::byte* address) {
  const std::scoped_lock lock(state.mutex);
  const bool idle = queue(stream).position() == queue(stream).end();
  enqueue(idle ? kImmediate : stream, [=] { state.memory.remove(address); });
}

EXPORTED void upload(int index, Stream stream, std::byte* to, const char* from, std::size_t bytes) {
  enqueue(stream, [=, data = std::string(from, bytes)] {
    std::memcpy(device(index).reach(to, bytes), data.data(), bytes);
  });
}

EXPORTED void download(int index, Stream stream, char* to, const std::byte* from,
                       std::size_t bytes) {
  synchronize(stream);
  std::memcpy(to, device(index).reach(from, bytes), bytes);
}

}  // namespace simulator

hvd::Device* hvd_open_device(int index) { return &simulator::device(index); }

int hvd_oldest_driver() { return 13000; }
