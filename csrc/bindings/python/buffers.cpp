#include "bindings/python/buffers.h"

#include <pybind11/numpy.h>

#include <span>
#include <stdexcept>
#include <utility>

#include "bindings/python/dlpack.h"

namespace py = pybind11;

namespace hvd {
namespace {

using dlpack::TypeCode;

DType dtype_of(TypeCode code, std::size_t bytes) {
  const auto among = [&](std::initializer_list<DType> candidates) {
    for (const DType dtype : candidates) {
      if (size_of(dtype) == bytes) return dtype;
    }
    return DType::kOpaque;
  };
  using enum DType;
  switch (code) {
    case TypeCode::kInt: return among({kInt8, kInt16, kInt32, kInt64});
    case TypeCode::kUInt: return among({kUInt8, kUInt16, kUInt32, kUInt64});
    case TypeCode::kFloat: return among({kFloat32, kFloat64, kFloat16});
    case TypeCode::kBFloat: return among({kBFloat16});
    case TypeCode::kComplex: return among({kComplex64, kComplex128});
    case TypeCode::kBool: return among({kBool});
  }
  return kOpaque;
}

DType dtype_of(const py::dtype& dtype) {
  constexpr int kFirstUserType = 256;
  const auto bytes = static_cast<std::size_t>(dtype.itemsize());
  if (dtype.num() >= kFirstUserType) {  // such as those of ml_dtypes
    const auto name = dtype.attr("name").cast<std::string>();
    return name == name_of(DType::kBFloat16) ? DType::kBFloat16 : DType::kOpaque;
  }
  switch (dtype.kind()) {
    case 'i': return dtype_of(TypeCode::kInt, bytes);
    case 'u': return dtype_of(TypeCode::kUInt, bytes);
    case 'f': return dtype_of(TypeCode::kFloat, bytes);
    case 'c': return dtype_of(TypeCode::kComplex, bytes);
    case 'b': return DType::kBool;
    default: return DType::kOpaque;
  }
}

// Field by field: a whole new Layout takes several times as long.
void describe(Layout& layout, DType dtype, std::size_t item_bytes, const std::int64_t* shape,
              std::size_t dimensions) {
  layout.dtype = dtype;
  layout.item_bytes = item_bytes;
  layout.opaque_name.clear();
  layout.shape.resize(dimensions);
  std::copy_n(shape, dimensions, layout.shape.begin());
}

std::byte* borrow_array(const py::array& array, Layout* layout) {
  if ((array.flags() & py::array::c_style) == 0) throw std::logic_error("a strided buffer");
  if (layout != nullptr) {
    describe(*layout, dtype_of(array.dtype()), array.itemsize(), array.shape(), array.ndim());
    if (layout->dtype == DType::kOpaque) layout->opaque_name = py::str(array.dtype());
  }
  return static_cast<std::byte*>(const_cast<void*>(array.data()));
}

bool is_plain(const py::array& array, bool written) {
  constexpr int kAligned = 0x100;  // NumPy's flag
  const int needed = py::array::c_style | kAligned;
  const char order = array.dtype().byteorder();
  return (array.flags() & needed) == needed && (order == '=' || order == '|') &&
         (!written || array.writeable());
}

bool is_on_host(const dlpack::Tensor& tensor) {
  return tensor.device_type == dlpack::kCpu || tensor.device_type == dlpack::kPinnedCpu;
}

bool is_plain(const dlpack::Tensor& tensor) {
  std::int64_t stride = 1;
  for (int i = tensor.ndim - 1; tensor.strides != nullptr && i >= 0; stride *= tensor.shape[i--]) {
    if (tensor.shape[i] != 1 && tensor.strides[i] != stride) return false;
  }
  // A complex tensor may be a conjugated view, which DLPack cannot say.
  return is_on_host(tensor) && tensor.data != nullptr && tensor.code != TypeCode::kComplex;
}

std::byte* borrow_tensor(const dlpack::Tensor& tensor, Layout* layout) {
  if (!is_on_host(tensor)) throw std::logic_error("a buffer outside host memory");
  if (layout != nullptr) {
    const std::size_t bytes = ceil_div(std::size_t{tensor.bits} * tensor.lanes, 8);
    describe(*layout, tensor.lanes == 1 ? dtype_of(tensor.code, bytes) : DType::kOpaque, bytes,
             tensor.shape, tensor.ndim);
    if (layout->dtype == DType::kOpaque) {
      layout->opaque_name = "DLPack code " + std::to_string(static_cast<int>(tensor.code));
    }
  }
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

const dlpack::ExchangeApi& exchange_api(py::handle type) {
  // Nearly always the same type as last time. It is kept alive, or its address could be reused.
  static py::handle last_type;
  static const dlpack::ExchangeApi* api = nullptr;
  if (api != nullptr && type.is(last_type)) return *api;
  const auto* found =
      py::capsule(type.attr("__dlpack_c_exchange_api__")).get_pointer<dlpack::ExchangeApi>();
  while (found != nullptr && found->major != 1) found = found->previous;
  if (found == nullptr || found->borrow == nullptr) throw std::logic_error("an unknown DLPack");
  api = found;
  std::exchange(last_type, type.inc_ref()).dec_ref();
  return *api;
}

}  // namespace

std::byte* borrow(py::handle buffer, Layout* layout) {
  if (py::isinstance<py::array>(buffer)) {
    return borrow_array(py::reinterpret_borrow<py::array>(buffer), layout);
  }
  if (PyCapsule_IsValid(buffer.ptr(), "dltensor") != 0) {
    const void* tensor = PyCapsule_GetPointer(buffer.ptr(), "dltensor");
    return borrow_tensor(*static_cast<const dlpack::Tensor*>(tensor), layout);
  }
  dlpack::Tensor tensor{};
  if (exchange_api(py::type::handle_of(buffer)).borrow(buffer.ptr(), &tensor) != 0) {
    throw py::error_already_set();
  }
  return borrow_tensor(tensor, layout);
}

std::byte* borrow_if_plain(py::handle tensor, bool written, Layout& layout) {
  std::byte* data = nullptr;
  dlpack::Tensor view{};
  if (py::isinstance<py::array>(tensor)) {
    const auto array = py::reinterpret_borrow<py::array>(tensor);
    if (is_plain(array, written)) data = borrow_array(array, &layout);
  } else if (exchange_api(py::type::handle_of(tensor)).borrow(tensor.ptr(), &view) != 0) {
    PyErr_Clear();  // it is sparse, say
  } else if (is_plain(view)) {
    data = borrow_tensor(view, &layout);
  }
  return layout.dtype != DType::kOpaque ? data : nullptr;
}

const std::byte* address_of(py::handle tensor) {
  dlpack::Tensor view{};
  if (exchange_api(py::type::handle_of(tensor)).borrow(tensor.ptr(), &view) != 0) PyErr_Clear();
  return view.data != nullptr ? static_cast<const std::byte*>(view.data) + view.byte_offset
                              : nullptr;
}

bool is_numpy(py::handle tensor) { return py::isinstance<py::array>(tensor); }

py::object numpy_like(py::handle like, std::span<const std::int64_t> shape) {
  const py::dtype dtype = py::reinterpret_borrow<py::array>(like).dtype();
  return py::array(dtype, py::array::ShapeContainer(shape));
}

py::tuple as_tuple(std::span<const std::int64_t> numbers) {
  py::tuple items(numbers.size());
  for (std::size_t i = 0; i < numbers.size(); ++i) items[i] = numbers[i];
  return items;
}

py::object as_array(Allocation memory, std::size_t bytes) {
  const py::capsule owner(memory.get(), [](void* data) { FreeMemory()(data); });
  const auto* data = reinterpret_cast<std::uint8_t*>(memory.release());
  return py::array_t<std::uint8_t>(static_cast<py::ssize_t>(bytes), data, owner);
}

}  // namespace hvd
