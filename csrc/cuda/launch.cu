#include <cuda_runtime.h>

#include "cuda/kernel.h"
#include "cuda/launch.h"

namespace hvd::cuda {
namespace {

// __grid_constant__ lets threads index the batch where it lies, instead of each copying it.
template <class Kernel>
__global__ __launch_bounds__(kTileThreads) void run(const __grid_constant__ Batch batch) {
  Kernel::run(batch, blockIdx.x, static_cast<int>(threadIdx.x));
}

}  // namespace

cudaError_t launch(cudaStream_t stream, const Batch& batch) {
  cudaError_t status = cudaSuccess;
  visit_kernel(batch.params, [&]<class Kernel>(Kernel) {
    void* arguments[] = {const_cast<Batch*>(&batch)};
    const auto* kernel = reinterpret_cast<const void*>(&run<Kernel>);
    status = cudaLaunchKernel(kernel, batch.tiles(), kTileThreads, arguments, 0, stream);
  });
  return status;
}

cudaError_t load_kernels() {
  cudaError_t status = cudaSuccess;
  const auto load = [&]<class Kernel>(Kernel) {
    cudaFuncAttributes attributes{};
    status = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(&run<Kernel>));
  };
  for (int dtype = 0; dtype <= static_cast<int>(DType::kOpaque); ++dtype) {
    for (const Op op : {Op::kSum, Op::kProduct}) {
      KernelParams params{};
      params.reduction = {static_cast<DType>(dtype), op};
      visit_kernel(params, load);
      if (status != cudaSuccess) return status;
    }
  }
  load(Search{});
  return status;
}

}  // namespace hvd::cuda
