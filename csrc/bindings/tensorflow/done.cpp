#include "bindings/tensorflow/done.h"

#include <pthread.h>

#include <cstdint>

namespace hvd::tf {
namespace {

// The end of this thread's stack, which grows down from there.
std::uintptr_t stack_top() {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return UINTPTR_MAX;
  void* bottom = nullptr;
  std::size_t size = 0;
  pthread_attr_getstack(&attributes, &bottom, &size);
  pthread_attr_destroy(&attributes);
  return reinterpret_cast<std::uintptr_t>(bottom) + size;
}

bool is_in_a_callers_frame(const void* object) {
  thread_local const std::uintptr_t top = stack_top();
  const auto address = reinterpret_cast<std::uintptr_t>(object);
  return reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) < address && address < top;
}

}  // namespace

// The callback is a std::function. TensorFlow 2.15 passes the address of its own argument, which
// dies when compute returns and so must be copied. 2.22 passes one on the heap, which only running
// it frees. Where it lies tells the two apart, in these releases and any others.
std::function<void()> keep(DoneCallback* done) {
  if (is_in_a_callers_frame(done)) return *reinterpret_cast<std::function<void()>*>(done);
  return [done] { api().RunAsyncOpKernelDoneCallback(done); };
}

}  // namespace hvd::tf
