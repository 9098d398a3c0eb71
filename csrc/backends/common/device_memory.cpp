#include "backends/common/device_memory.h"

#include <future>
#include <string>

#include "common/errors.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

// How many of the host's segments make one here. With fewer, a launch and the wait for it take as
// long as the segment spends on a fast wire; with more, the wire idles while the first is copied.
constexpr std::size_t kLongerSegments = 4;

}  // namespace

DeviceMemory::DeviceMemory(Group& group)
    : device_(current_device()),
      waiter_(group.waiter()),
      segment_bytes_(kLongerSegments * group.tuning().segment_bytes),
      stream_(device_.make_stream()) {}

void DeviceMemory::copy(const std::byte* from, std::size_t bytes, std::byte* to) {
  const Source source{from, Form::kTensor};
  add({}, {&source, 1}, {to, Form::kTensor}, bytes);
}

void DeviceMemory::reduce(const Reduction& reduction, std::span<const Source> sources, Sink sink,
                          std::size_t count) {
  if (sources.size() > Batch::kMostSources) {
    throw Failure("a GPU reduces for at most " + std::to_string(Batch::kMostSources) +
                  " ranks on a host. Set HVD_ALGORITHM=ring.");
  }
  const KernelParams params{
      reduction,       partial_scale(reduction), static_cast<int>(sources.size()),
      sources[0].form, sources.back().form,      sink.form};
  add(params, sources, sink, count * size_of(reduction.dtype));
}

void DeviceMemory::search(const std::byte* data, std::size_t bytes, int least, std::byte* found) {
  const Source source{data, Form::kTensor};
  add({.reduction = {.dtype = DType::kFloat16}, .sought = least}, {&source, 1},
      {found, Form::kTensor}, bytes);
}

void DeviceMemory::add(const KernelParams& params, std::span<const Source> sources, Sink sink,
                       std::size_t bytes) {
  if (bytes == 0) return;
  if (!batch_.has_room_for(params)) start();
  batch_.add(params, sources, sink, bytes);
}

void DeviceMemory::start() {
  if (batch_.size > 0) device_.launch(busy_stream(), batch_);
  batch_.size = 0;
}

void DeviceMemory::finish() {
  start();
  if (!busy_) return;
  waiter_.until([&] { return is_idle(); },
                "this rank's GPU, which has yet to finish the work queued before the collective.");
}

bool DeviceMemory::is_idle() {
  start();
  busy_ = busy_ && !device_.is_idle(*stream_);
  return !busy_;
}

std::byte* DeviceMemory::scratch(std::size_t index) {
  if (!scratch_) scratch_ = device_.allocate_pinned(2 * kWindow * segment_bytes_);
  return scratch_.get() + (index * segment_bytes_);
}

Stream DeviceMemory::lend_stream() {
  start();
  return busy_stream();
}

void DeviceMemory::await(const Device::Event& event) { device_.await(busy_stream(), event); }

// A rank that finds no room empties the frameworks' caches by itself. A retry on all ranks would
// make one rank's `synchronize` wait for the others'.
DeviceAllocation DeviceMemory::allocate(std::size_t bytes, const Drop& spare) {
  if (bytes == 0) return {nullptr, {&device_}};
  for (bool emptied = false;; emptied = true) {
    try {
      return {device_.allocate(busy_stream(), bytes), {&device_}};
    } catch (const std::runtime_error& error) {
      if (emptied) throw Shortage(error.what());
    }
    const std::future<void> emptying = empty_caches(spare);
    waiter_.until([&] { return emptying.wait_for(0s) == std::future_status::ready; },
                  "this rank's framework to empty its cache of GPU memory.");
  }
}

void DeviceMemory::zero(std::byte* data, std::size_t bytes) {
  if (bytes > 0) device_.zero(busy_stream(), data, bytes);
}

Stream DeviceMemory::busy_stream() {
  busy_ = true;
  return *stream_;
}

bool DeviceMemory::close() {
  batch_.size = 0;
  try {
    // The stream may be behind any amount of the caller's work, and a failure must not wait for it.
    for (Backoff backoff; !is_idle() && backoff.waited() < 1s;) backoff.pause({});
  } catch (const std::runtime_error&) {
    return false;  // the device has failed, and nothing more is known of it
  }
  return !busy_;
}

}  // namespace hvd
