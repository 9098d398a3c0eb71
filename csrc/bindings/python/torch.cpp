// What torch calls for each parameter of each step, where a Python function would cost as much as
// the transfer. It goes through torch's Python interface, since nothing may link to torch.
#include <array>
#include <cstddef>
#include <utility>

#include "bindings/python/bindings.h"

namespace py = pybind11;

namespace hvd {
namespace {

// A string literal as a type, so that each name is interned once.
template <std::size_t N>
struct Name {
  // NOLINTNEXTLINE(*-avoid-c-arrays,*-explicit-*)
  constexpr Name(const char (&literal)[N]) : text(std::to_array(literal)) {}
  std::array<char, N> text;
};

template <Name kName>
py::handle interned() {
  static const py::handle name = PyUnicode_InternFromString(kName.text.data());
  return name;
}

template <Name kName>
py::object get(py::handle object) {
  return object.attr(interned<kName>());
}

template <Name kName>
py::object call(py::handle object) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), interned<kName>().ptr());
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool is_true(const py::object& value) { return value.ptr() == Py_True; }

// Adapter.hold. It only asks whether the adapter's `buffer` must look closer.
py::cpp_function holder(py::object is_tracing, py::object forward_ad, py::object dispatch) {
  return {[is_tracing = std::move(is_tracing), forward_ad = std::move(forward_ad),
           dispatch = std::move(dispatch)](py::handle tensor) -> py::object {
    if (is_true(call<"is_neg">(tensor)) || get<"_current_level">(forward_ad).cast<int>() >= 0 ||
        is_true(is_tracing()) || is_true(get<"_is_in_torch_dispatch_mode">(dispatch))) {
      return py::none();
    }
    py::object storage = call<"untyped_storage">(tensor);
    auto needed = get<"nbytes">(tensor).cast<std::size_t>();
    // Without an offset, the address that the core has seen shows that the storage is real.
    if (auto offset = call<"storage_offset">(tensor).cast<std::size_t>()) {
      offset *= get<"itemsize">(tensor).cast<std::size_t>();
      if (call<"data_ptr">(tensor).cast<std::size_t>() == offset) return py::none();
      needed += offset;
    }
    return needed <= call<"nbytes">(storage).cast<std::size_t>() ? std::move(storage) : py::none();
  }};
}

// The rest keeps the books of hvd.torch._optimizer.taps.Listener, and calls it only where that says.

void before_accumulation(py::handle tap, py::handle /*gradient*/) {
  const py::object listener = get<"reducer">(tap);
  const py::object index = get<"index">(tap);
  if (is_true(get<"awaits_pass">(listener))) call<"on_pass">(listener);
  if (get<"reduced">(listener).contains(index)) get<"on_further_pass">(listener)(index);
}

long add(const py::list& counts, std::size_t index, long amount) {
  const long sum = counts[index].cast<long>() + amount;
  counts[index] = sum;
  return sum;
}

void after_accumulation(py::handle tap, py::handle /*parameter*/) {
  const py::object listener = get<"reducer">(tap);
  const py::object index = get<"index">(tap);
  get<"arrived">(listener)[index] = py::none();
  listener.attr(interned<"guarded">()) = true;
  const long passes = add(get<"passes">(listener), index.cast<std::size_t>(), 1);
  if (passes != get<"announced">(listener).cast<long>()) return;
  const py::object bucket = get<"bucket_of">(listener)[index];
  if (!bucket.is_none() && add(get<"missing">(listener), bucket.cast<std::size_t>(), -1) == 0) {
    get<"on_bucket">(listener)(bucket);
  }
}

// Stands in a class for torch's own descriptor of `grad`. Every tensor's `.grad` comes here, so the
// type fills Python's slots itself. Never destroyed.
struct GradAttribute {
  PyObject head;
  PyObject* original;
  PyObject* taps;  // by the id of their parameter

  static GradAttribute& of(PyObject* self) { return *reinterpret_cast<GradAttribute*>(self); }

  template <class Notify>
  bool notified(PyObject* tensor, Notify notify) const {
    try {
      const py::int_ id(reinterpret_cast<std::size_t>(tensor));
      const auto tap = py::reinterpret_borrow<py::object>(PyDict_GetItem(taps, id.ptr()));
      if (tap) notify(get<"reducer">(tap), tap);
      return true;
    } catch (py::error_already_set& error) {
      error.restore();
      return false;
    }
  }

  // On the class itself this gives the original, by which tensor subclasses know the attribute.
  static PyObject* read(PyObject* self, PyObject* tensor, PyObject* type) {
    const auto notify = [](const py::object& listener, const py::object& tap) {
      if (is_true(get<"guarded">(listener))) get<"on_read">(listener)(get<"index">(tap));
    };
    if (!of(self).notified(tensor, notify)) return nullptr;
    return Py_TYPE(of(self).original)->tp_descr_get(of(self).original, tensor, type);
  }

  static int write(PyObject* self, PyObject* tensor, PyObject* value) {
    const auto notify = [&](const py::object& listener, const py::object& tap) {
      const py::object index = get<"index">(tap);
      if (is_true(get<"guarded">(listener)) || get<"reduced">(listener).contains(index)) {
        get<"on_write">(listener)(index, py::handle(value != nullptr ? value : Py_None));
      }
    };
    if (!of(self).notified(tensor, notify)) return -1;
    return Py_TYPE(of(self).original)->tp_descr_set(of(self).original, tensor, value);
  }

  static py::object make(py::object original, py::dict taps) {
    static std::array slots{PyType_Slot{Py_tp_descr_get, reinterpret_cast<void*>(read)},
                            PyType_Slot{Py_tp_descr_set, reinterpret_cast<void*>(write)},
                            PyType_Slot{0, nullptr}};
    static PyType_Spec spec{"hvd._core.GradAttribute", sizeof(GradAttribute), 0, Py_TPFLAGS_DEFAULT,
                            slots.data()};
    static const py::handle type = PyType_FromSpec(&spec);
    py::object made = type();
    of(made.ptr()).original = original.release().ptr();
    of(made.ptr()).taps = taps.release().ptr();
    return made;
  }
};

}  // namespace

void bind_torch(py::module_& module) {
  module.def("torch_holder", holder);
  module.def("before_accumulation", before_accumulation);
  module.def("after_accumulation", after_accumulation);
  module.def("grad_attribute", GradAttribute::make);
}

}  // namespace hvd
