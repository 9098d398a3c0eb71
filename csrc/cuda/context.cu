#include <dlfcn.h>

#include <cstdio>
#include <stdexcept>
#include <string>

#include "cuda/context.h"

namespace hvd::cuda {
namespace {

// The runtime cannot restore "no device": setting device 0 would give every rank a context there,
// of some hundred megabytes. The driver can, and is found at run time so that nothing links to it.
struct Driver {
  int (*get_context)(void**) = nullptr;
  int (*set_context)(void*) = nullptr;

  Driver() {
    if (void* library = dlopen("libcuda.so.1", RTLD_NOW)) {
      get_context = reinterpret_cast<decltype(get_context)>(dlsym(library, "cuCtxGetCurrent"));
      set_context = reinterpret_cast<decltype(set_context)>(dlsym(library, "cuCtxSetCurrent"));
    }
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

// The runtime's error codes have the driver's values.
cudaError_t get_context(void** context) {
  if (driver().get_context == nullptr) return cudaErrorInsufficientDriver;
  const auto status = static_cast<cudaError_t>(driver().get_context(context));
  // Nothing has started the driver yet, so there is no context to keep.
  return status == cudaErrorInitializationError ? cudaSuccess : status;
}

const char* mend(cudaError_t status) {
  switch (status) {
    case cudaErrorMemoryAllocation: return " Free some GPU memory, or send less at a time.";
    case cudaErrorInsufficientDriver:
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion: return " Rebuild hvd for this driver and GPU.";
    default: return "";
  }
}

thread_local const OnDevice* innermost = nullptr;

}  // namespace

OnDevice::OnDevice(int index) : index_(index), outer_(innermost) {
  check("cuCtxGetCurrent", get_context(&previous_context_));
  // A signal handler may have chosen another device since.
  if (outer_ != nullptr && outer_->index_ == index && outer_->context_ == previous_context_) return;
  check("cudaSetDevice", cudaSetDevice(index));
  check("cuCtxGetCurrent", get_context(&context_));
  check("cudaThreadExchangeStreamCaptureMode", cudaThreadExchangeStreamCaptureMode(&capture_mode_));
  innermost = this;
}

OnDevice::~OnDevice() {
  if (innermost != this) return;
  innermost = outer_;
  const cudaError_t status = cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  if (status != cudaSuccess) report_leak(cudaGetErrorString(status));
  if (driver().set_context(previous_context_) != 0) report_leak("cuCtxSetCurrent failed");
}

void OnDevice::check(const char* call, cudaError_t status) const {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(call) + " failed on GPU " + std::to_string(index_) + ": " +
                           cudaGetErrorString(status) + "." + mend(status));
}

void report_leak(const char* reason) noexcept {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaErrorCudartUnloading) return;
  std::fprintf(stderr, "[hvd] while releasing GPU resources: %s\n", reason);
}

}  // namespace hvd::cuda
