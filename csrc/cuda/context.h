// Calling CUDA from any thread, and checking what it returns.
#pragma once

#include <cuda_runtime_api.h>

namespace hvd::cuda {

// Makes a device the thread's current one for its lifetime. The frameworks see the same setting.
// Meanwhile the thread's calls do not spoil a CUDA graph that another thread is capturing.
// Cost: six calls of CUDA, or one within another of the same device.
class OnDevice {
 public:
  explicit OnDevice(int index);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

  // Throws std::runtime_error unless `status` is success.
  void check(const char* call, cudaError_t status) const;

 private:
  int index_;
  const OnDevice* outer_;  // on this thread
  void* previous_context_ = nullptr;
  void* context_ = nullptr;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;  // then the previous one
};

// Prints why something could not be released, unless that is because the process is ending.
void report_leak(const char* reason) noexcept;

}  // namespace hvd::cuda
