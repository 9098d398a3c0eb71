// The bytes per second that the kernels read and write, as a share of what cudaMemcpy does.
// The exit status is 1 if they miss the target.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <string>
#include <vector>

#include "cuda/launch.h"

namespace {

using namespace hvd;

constexpr int kTargetPercent = 90;
constexpr std::size_t kSmallest = std::size_t{16} << 20;
constexpr std::size_t kLargest = std::size_t{256} << 20;
constexpr int kMostSources = 4;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "gpu_kernels: %s\n", cudaGetErrorString(status));
  std::exit(1);
}

// The median of several runs, each of which moves `bytes`, in GB/s. Calls take the `parts` of the
// memory in turn, or a small copy would stay in the L2 cache and a sum of as many bytes would not.
template <class Run>
double rate(std::size_t bytes, std::size_t parts, Run run) {
  constexpr int kCalls = 10;
  std::size_t calls = 0;
  cudaEvent_t start = nullptr, end = nullptr;
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&end));
  std::vector<float> milliseconds(7);
  for (float& elapsed : milliseconds) {
    check(run(calls++ % parts));  // keeps the GPU busy while the timed calls are queued
    check(cudaEventRecord(start));
    for (int i = 0; i < kCalls; ++i) check(run(calls++ % parts));
    check(cudaEventRecord(end));
    check(cudaEventSynchronize(end));
    check(cudaEventElapsedTime(&elapsed, start, end));
  }
  check(cudaEventDestroy(start));
  check(cudaEventDestroy(end));
  std::sort(milliseconds.begin(), milliseconds.end());
  return static_cast<double>(bytes) * kCalls / milliseconds[milliseconds.size() / 2] / 1e6;
}

// `memory` has regions of kLargest bytes. The first is the sink's, and the sources' follow it.
double kernel_rate(std::byte* memory, std::size_t bytes, DType dtype, Op op, int count) {
  std::vector<Batch> batches(kLargest / bytes);
  for (std::size_t part = 0; part < batches.size(); ++part) {
    std::byte* sink = memory + (part * bytes);
    std::vector<Source> sources;
    for (int i = 1; i <= count; ++i) sources.push_back({sink + (i * kLargest), Form::kTensor});
    batches[part].add({.reduction = {dtype, op, count}, .sources = count}, sources,
                      {sink, Form::kTensor}, bytes);
  }
  return rate((count + 1) * bytes, batches.size(),
              [&](std::size_t part) { return cuda::launch(nullptr, batches[part]); });
}

double copy_rate(std::byte* memory, std::size_t bytes) {
  return rate(2 * bytes, kLargest / bytes, [&](std::size_t part) {
    std::byte* sink = memory + (part * bytes);
    return cudaMemcpyAsync(sink, sink + kLargest, bytes, cudaMemcpyDeviceToDevice);
  });
}

bool has_target(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

}  // namespace

int main() {
  cudaDeviceProp device{};
  check(cudaGetDeviceProperties(&device, 0));
  std::byte* memory = nullptr;
  check(cudaMalloc(&memory, (kMostSources + 1) * kLargest));
  check(cudaMemset(memory, 1, (kMostSources + 1) * kLargest));
  std::printf("# %s\n#  MiB      type       op sources    GB/s  of cudaMemcpy  target\n",
              device.name);
  double least = std::numeric_limits<double>::infinity();
  for (const std::size_t bytes : {kSmallest, 4 * kSmallest, kLargest}) {
    const double copy = copy_rate(memory, bytes);
    const auto show = [&](DType dtype, Op op, int count) {
      const double own = kernel_rate(memory, bytes, dtype, op, count);
      const double percent = 100 * own / copy;
      const char* verdict = "";
      if (has_target(dtype)) {
        least = std::min(least, percent);
        verdict = percent >= kTargetPercent ? "  met" : "  missed";
      }
      const std::string op_name(dtype == DType::kOpaque ? "copy" : name_of(op));
      std::printf("%6zu %9s %8s %7d %7.0f %13.1f%%%s\n", bytes >> 20,
                  std::string(name_of(dtype)).c_str(), op_name.c_str(), count, own, percent,
                  verdict);
    };
    show(DType::kOpaque, Op::kSum, 1);
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64,
                              DType::kInt32, DType::kUInt8}) {
      for (const int count : {2, kMostSources}) {
        show(dtype, Op::kSum, count);
        show(dtype, Op::kAverage, count);
      }
    }
  }
  check(cudaFree(memory));
  const bool met = least >= kTargetPercent;
  std::printf(
      "# target %s: %d%% of a copy from %zu MiB in float32, float16, bfloat16 (least %.1f%%)\n",
      met ? "met" : "missed", kTargetPercent, kSmallest >> 20, least);
  return met ? 0 : 1;
}
