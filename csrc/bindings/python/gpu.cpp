#include "bindings/python/gpu.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <utility>

namespace py = pybind11;

namespace hvd {
namespace {

class GpuBuffer {
 public:
  explicit GpuBuffer(py::handle buffer) : fields_(buffer) {}

  std::byte* data() const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the libraries give addresses as integers
    return reinterpret_cast<std::byte*>(field<std::uintptr_t>(kAddress));
  }
  Stream stream() const { return Stream{field<std::uintptr_t>(kStream)}; }

  Layout layout() const {
    auto name = field<std::string>(kDType);
    Layout result{DType::kOpaque, field<std::size_t>(kItemBytes),
                  field<std::vector<std::int64_t>>(kShape), true};
    if (const auto* known = std::ranges::find(kDTypes, name, &DTypeInfo::name);
        known != kDTypes.end()) {
      result.dtype = static_cast<DType>(known - kDTypes.begin());
    } else {
      result.opaque_name = std::move(name);
    }
    return result;
  }

 private:
  enum Field : std::uint8_t { kOwner, kAddress, kDType, kItemBytes, kShape, kStream };

  template <class T>
  T field(Field index) const {
    return py::reinterpret_borrow<py::tuple>(fields_)[static_cast<std::size_t>(index)].cast<T>();
  }

  py::handle fields_;
};

void move_to(GpuMemory& memory, py::handle destination) {
  const GpuBuffer buffer(destination);
  if (buffer.layout().bytes() != memory.bytes || (memory.bytes > 0 && !memory.data)) {
    throw std::logic_error("there is no such result to move");
  }
  move_on_device(buffer.stream(), std::move(memory.data), memory.bytes, buffer.data());
}

}  // namespace

void add_gpu_operand(Request& request, py::handle input, py::handle output, Streams& streams) {
  const GpuBuffer buffer(input);
  request.signature.tensors.push_back(buffer.layout());
  request.operands.push_back({buffer.data(), output ? GpuBuffer(output).data() : nullptr});
  const Stream stream = buffer.stream();
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
}

void follow_streams(Request& request, const Streams& streams, const RankContext& context) {
  try {
    for (const Stream stream : streams) request.after.push_back(current_device().record(stream));
  } catch (const std::runtime_error& error) {
    request.signature.error = context.explain(request.signature.kind, error.what());
  }
}

void bind_gpu(py::module_& module) {
  module.def("set_current_device", set_current_device);
  py::class_<GpuMemory>(module, "GpuMemory").def("move_to", move_to);
}

}  // namespace hvd
