#include "backends/native/device_memory.h"

#include <stdexcept>
#include <string>

#include "collectives/group/group.h"
#include "common/errors.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

// How many of the host's segments make one here. With fewer, a launch and the wait for it take as
// long as the segment spends on a fast wire.
constexpr std::size_t kLongerSegments = 4;

}  // namespace

DeviceMemory::DeviceMemory(Group& group)
    : device_(current_device()),
      waiter_(group.waiter()),
      rank_(group.rank()),
      segment_bytes_(kLongerSegments * group.tuning().segment_bytes),
      stream_(device_.make_stream()),
      scratch_(device_.allocate_pinned(2 * kWindow * segment_bytes_)),
      slots_(group, device_) {}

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
  if (busy_) waiter_.until([&] { return device_.is_idle(*stream_); }, rank_);
  busy_ = false;
}

std::byte* DeviceMemory::scratch(std::size_t index) {
  return scratch_.get() + (index * segment_bytes_);
}

void DeviceMemory::await(const Device::Event& event) { device_.await(busy_stream(), event); }

DeviceAllocation DeviceMemory::allocate(std::size_t bytes) {
  return {bytes > 0 ? device_.allocate(busy_stream(), bytes) : nullptr, {&device_}};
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
    for (Backoff backoff; busy_ && backoff.waited() < 1s; backoff.pause({})) {
      busy_ = !device_.is_idle(*stream_);
    }
  } catch (const std::runtime_error&) {
    return false;  // the device has failed, and nothing more is known of it
  }
  if (!busy_) slots_.close();
  return !busy_;
}

}  // namespace hvd
