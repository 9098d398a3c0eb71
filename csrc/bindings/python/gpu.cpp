#include "bindings/python/gpu.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "backends/nccl/library.h"
#include "bindings/python/bindings.h"
#include "bindings/python/gil.h"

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
    const auto shape = field<std::vector<std::int64_t>>(kShape);
    Layout result{
        DType::kOpaque, field<std::size_t>(kItemBytes), {shape.begin(), shape.end()}, true};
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

}  // namespace

std::byte* borrow_from_gpu(py::handle buffer, Layout* layout, Streams& streams) {
  const GpuBuffer fields(buffer);
  if (layout != nullptr) *layout = fields.layout();
  const Stream stream = fields.stream();
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
  return fields.data();
}

void bind_gpu(py::module_& module) {
  module.def("set_current_device", [](const std::string& library, int index) {
    without_gil([&] { set_current_device(library, index); });
  });
  module.def("empty_caches_with", [](py::object callback) {
    empty_caches_with([kept = callback.release()](const Drop& drop) {
      const py::gil_scoped_acquire gil;
      drop();
      call_unraisably(kept);
    });
  });

  py::class_<nccl::Places>(module, "NcclPlaces")
      .def(py::init<std::string, std::vector<std::string>>())
      .def("version", [](const nccl::Places& self) { return nccl::Library(self).version; });
}

}  // namespace hvd
