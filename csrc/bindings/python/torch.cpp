// What torch calls for each parameter of each step, where a Python function would cost as much as
// the transfer. It goes through torch's Python interface, since nothing may link to torch.
//
// It keeps the books of hvd.torch._optimizer.taps.Listener, and calls that only where it says.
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
  PyObject* value = PyObject_GetAttr(object.ptr(), interned<kName>().ptr());
  if (value == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(value);
}

bool is_true(const py::object& value) { return value.ptr() == Py_True; }

bool has(const py::object& dict, const py::object& key) {
  return PyDict_Contains(dict.ptr(), key.ptr()) == 1;
}

void note_pass(const py::object& listener) {
  if (is_true(get<"awaits_pass">(listener))) get<"on_pass">(listener)();
}

void before_accumulation(py::handle tap) {
  const py::object listener = get<"reducer">(tap);
  const py::object index = get<"index">(tap);
  note_pass(listener);
  if (has(get<"reduced">(listener), index)) get<"on_further_pass">(listener)(index);
}

long add(const py::list& counts, const py::object& index, long amount) {
  const auto position = index.cast<std::size_t>();
  const long sum = counts[position].cast<long>() + amount;
  counts[position] = sum;
  return sum;
}

void after_accumulation(py::handle tap) {
  const py::object listener = get<"reducer">(tap);
  const py::object index = get<"index">(tap);
  note_pass(listener);
  get<"arrived">(listener)[index] = py::none();
  if (!is_true(get<"guarded">(listener))) listener.attr(interned<"guarded">()) = true;
  if (add(get<"passes">(listener), index, 1) != get<"announced">(listener).cast<long>()) return;
  const py::object bucket = get<"bucket_of">(listener)[index];
  if (!bucket.is_none() && add(get<"missing">(listener), bucket, -1) == 0) {
    get<"on_bucket">(listener)(bucket);
  }
}

// Runs `work` for Python, which is told of its exception. pybind11's dispatch takes longer than
// these.
template <class Work>
bool succeeds(Work work) {
  try {
    work();
    return true;
  } catch (py::error_already_set& error) {
    error.restore();
    return false;
  }
}

template <void (*kHook)(py::handle tap)>
py::object hook_for(py::handle tap) {
  constexpr auto kEnter = [](PyObject* self, PyObject* /*tensor*/) -> PyObject* {
    return succeeds([&] { kHook(self); }) ? py::none().release().ptr() : nullptr;
  };
  static PyMethodDef definition{"hvd_hook", kEnter, METH_O, nullptr};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, tap.ptr()));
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
    return succeeds([&] {
      const py::int_ id(reinterpret_cast<std::size_t>(tensor));
      const auto tap = py::reinterpret_borrow<py::object>(PyDict_GetItem(taps, id.ptr()));
      if (tap) notify(get<"reducer">(tap), tap);
    });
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
      if (is_true(get<"guarded">(listener)) || has(get<"reduced">(listener), index)) {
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
  module.def("hook_before_accumulation", hook_for<before_accumulation>);
  module.def("hook_after_accumulation", hook_for<after_accumulation>);
  module.def("grad_attribute", GradAttribute::make);
}

}  // namespace hvd
