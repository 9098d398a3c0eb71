// The device interface, over the CUDA runtime.
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>

#include "cuda/context.h"
#include "cuda/launch.h"
#include "device/device.h"

// Calls a function of the runtime on this object's device, and throws if it fails.
#define HVD_CUDA(function, ...) call(#function, [&] { return function(__VA_ARGS__); })

namespace hvd::cuda {
namespace {

static_assert(sizeof(cudaIpcMemHandle_t) == sizeof(Device::IpcHandle));

// Freed memory that the pool keeps. With less, what is packed for NCCL is mapped anew each time.
constexpr std::uint64_t kKeptBytes = std::uint64_t{64} << 20;

cudaStream_t native(Stream stream) { return reinterpret_cast<cudaStream_t>(stream); }

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : index_(index) {}

  Selection select() override { return std::make_shared<OnDevice>(index_); }

  std::shared_ptr<const Stream> make_stream() override {
    // Other ranks wait for this work, so it goes ahead of the computation that it hides behind.
    int least = 0, greatest = 0;
    HVD_CUDA(cudaDeviceGetStreamPriorityRange, &least, &greatest);
    cudaStream_t stream = nullptr;
    HVD_CUDA(cudaStreamCreateWithPriority, &stream, cudaStreamNonBlocking, greatest);
    const auto owner = own(stream, [=, this] { HVD_CUDA(cudaStreamDestroy, stream); });
    return {new Stream{reinterpret_cast<std::uintptr_t>(stream)},
            [owner](const Stream* handle) { delete handle; }};
  }

  Event record(Stream stream) override {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    HVD_CUDA(cudaStreamIsCapturing, native(stream), &capture);
    if (capture != cudaStreamCaptureStatusNone) {
      throw std::runtime_error("a collective cannot be part of a CUDA graph. Call it outside.");
    }
    cudaEvent_t event = nullptr;
    HVD_CUDA(cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
    const Event owner = own(event, [=, this] { HVD_CUDA(cudaEventDestroy, event); });
    HVD_CUDA(cudaEventRecord, event, native(stream));
    return owner;
  }

  bool is_idle(Stream stream) override {
    const OnDevice device(index_);
    const cudaError_t status = cudaStreamQuery(native(stream));
    if (status != cudaErrorNotReady) device.check("cudaStreamQuery", status);
    return status == cudaSuccess;
  }

  void await(Stream stream, const Event& event) override {
    HVD_CUDA(cudaStreamWaitEvent, native(stream), static_cast<cudaEvent_t>(event.get()), 0);
  }

  void launch(Stream stream, const Batch& batch) override {
    HVD_CUDA(cuda::launch, native(stream), batch);
  }

  void zero(Stream stream, std::byte* data, std::size_t bytes) override {
    HVD_CUDA(cudaMemsetAsync, data, 0, bytes, native(stream));
  }

  std::byte* allocate(Stream stream, std::size_t bytes) override {
    std::call_once(pool_made_, [this] { make_pool(); });
    void* data = nullptr;
    if (pool_ != nullptr) {
      HVD_CUDA(cudaMallocFromPoolAsync, &data, bytes, pool_, native(stream));
    } else {
      HVD_CUDA(cudaMalloc, &data, bytes);
    }
    return static_cast<std::byte*>(data);
  }

  void free(Stream stream, std::byte* data) noexcept override {
    release([&] {
      if (pool_ != nullptr) return HVD_CUDA(cudaFreeAsync, data, native(stream));
      HVD_CUDA(cudaStreamSynchronize, native(stream));
      HVD_CUDA(cudaFree, data);
    });
  }

  void load_kernels() override { call("loading the kernels", cuda::load_kernels); }

  Uuid uuid() override {
    cudaDeviceProp properties{};
    HVD_CUDA(cudaGetDeviceProperties, &properties, index_);
    return std::bit_cast<Uuid>(properties.uuid);
  }

  Mapping allocate_pinned(std::size_t bytes) override {
    void* data = nullptr;
    HVD_CUDA(cudaHostAlloc, &data, bytes, cudaHostAllocMapped);
    return own(data, [=, this] { HVD_CUDA(cudaFreeHost, data); });
  }

  Mapping pin(std::byte* pages, std::size_t bytes) override {
    HVD_CUDA(cudaHostRegister, pages, bytes, cudaHostRegisterMapped);
    const Mapping owner = own(pages, [=, this] { HVD_CUDA(cudaHostUnregister, pages); });
    void* data = nullptr;
    HVD_CUDA(cudaHostGetDevicePointer, &data, pages, 0);
    return {owner, static_cast<std::byte*>(data)};
  }

  // Our own allocation, because a framework's may come from a pool that has no IPC handles.
  Mapping allocate_shared(std::size_t bytes, IpcHandle& ipc_handle) override {
    void* data = nullptr;
    HVD_CUDA(cudaMalloc, &data, bytes);
    const Mapping owner = own(data, [=, this] { HVD_CUDA(cudaFree, data); });
    cudaIpcMemHandle_t handle{};
    HVD_CUDA(cudaIpcGetMemHandle, &handle, data);
    std::memcpy(ipc_handle.data(), &handle, sizeof(handle));
    return owner;
  }

  Mapping open_shared(const IpcHandle& ipc_handle) override {
    cudaIpcMemHandle_t handle{};
    std::memcpy(&handle, ipc_handle.data(), sizeof(handle));
    void* data = nullptr;
    HVD_CUDA(cudaIpcOpenMemHandle, &data, handle, cudaIpcMemLazyEnablePeerAccess);
    return own(data, [=, this] { HVD_CUDA(cudaIpcCloseMemHandle, data); });
  }

 private:
  template <class Call>
  void call(const char* name, Call function) const {
    const OnDevice device(index_);
    device.check(name, function());
  }

  template <class Undo>
  static void release(Undo undo) noexcept {
    try {
      undo();
    } catch (const std::exception& error) {
      report_leak(error.what());
    }
  }

  template <class Undo>
  static Mapping own(void* resource, Undo undo) {
    return {static_cast<std::byte*>(resource), [undo](std::byte*) { release(undo); }};
  }

  // cudaMalloc and cudaFree may wait for the whole device, so they serve only one without pools.
  void make_pool() {
    int supported = 0;
    HVD_CUDA(cudaDeviceGetAttribute, &supported, cudaDevAttrMemoryPoolsSupported, index_);
    if (supported == 0) return;
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;  // which here means "never migrated"
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = index_;
    HVD_CUDA(cudaMemPoolCreate, &pool_, &properties);
    std::uint64_t kept = kKeptBytes;
    HVD_CUDA(cudaMemPoolSetAttribute, pool_, cudaMemPoolAttrReleaseThreshold, &kept);
  }

  const int index_;
  std::once_flag pool_made_;
  cudaMemPool_t pool_ = nullptr;
};

}  // namespace
}  // namespace hvd::cuda

hvd::Device* hvd_open_device(int index) {
  static std::mutex mutex;
  static auto* const devices = new std::map<int, hvd::cuda::CudaDevice>;
  const std::scoped_lock lock(mutex);
  return &devices->try_emplace(index, index).first->second;
}

// Any driver of the runtime's major version runs machine code. PTX may need a later one.
int hvd_oldest_driver() { return CUDART_VERSION / 1000 * 1000; }
