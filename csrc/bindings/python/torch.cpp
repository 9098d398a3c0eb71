// What torch calls for each parameter of each step, where a Python function would cost as much as
// the transfer. It goes through torch's Python interface, since nothing may link to torch.
//
// It keeps the books of hvd.torch._optimizer.taps.Listener, and calls that only where it says.
#include <pybind11/pybind11.h>
#include <structmember.h>

#include <array>
#include <cstddef>
#include <exception>

#include "bindings/python/bindings.h"

namespace py = pybind11;

namespace hvd {
namespace {

// A string literal as a type, so that each name is looked up once.
template <std::size_t N>
struct Name {
  // NOLINTNEXTLINE(*-avoid-c-arrays,*-explicit-*)
  constexpr Name(const char (&literal)[N]) : text(std::to_array(literal)) {}
  std::array<char, N> text;
};

// One of the `__slots__` of the one class that has that name in them.
template <Name kName>
PyObject*& slot(py::handle object) {
  static const py::ssize_t offset = [&] {
    const py::object member = py::type::of(object).attr(kName.text.data());
    if (!Py_IS_TYPE(member.ptr(), &PyMemberDescr_Type)) std::terminate();
    return reinterpret_cast<PyMemberDescrObject*>(member.ptr())->d_member->offset;
  }();
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset);
}

template <Name kName, class Type = py::object>
Type get(py::handle object) {
  return py::reinterpret_borrow<Type>(slot<kName>(object));
}

bool is_guarded(py::handle listener) { return slot<"guarded">(listener) == Py_True; }

bool is_reduced(py::handle listener, py::handle index) {
  return PyDict_Contains(slot<"reduced">(listener), index.ptr()) == 1;
}

long add(const py::list& counts, py::handle index, long amount) {
  const auto position = index.cast<std::size_t>();
  const long sum = counts[position].cast<long>() + amount;
  counts[position] = sum;
  return sum;
}

void note_pass(py::handle listener) {
  if (slot<"awaits_pass">(listener) == Py_True) listener.attr("on_pass")();
}

void before_accumulation(py::handle listener, py::handle index) {
  note_pass(listener);
  if (is_reduced(listener, index)) listener.attr("on_further_pass")(index);
}

void after_accumulation(py::handle listener, py::handle index) {
  note_pass(listener);
  get<"arrived">(listener)[index] = py::none();
  if (!is_guarded(listener)) listener.attr("guarded") = true;
  const long passes = add(get<"passes", py::list>(listener), index, 1);
  if (!get<"announced">(listener).equal(py::int_(passes))) return;
  const py::object bucket = get<"bucket_of", py::list>(listener)[index.cast<std::size_t>()];
  if (!bucket.is_none() && add(get<"missing", py::list>(listener), bucket, -1) == 0) {
    listener.attr("on_bucket")(bucket);
  }
}

// Calls `notify(listener, index)` for a tap. False if that has set a Python exception.
template <class Notify>
bool notified(py::handle tap, Notify notify) {
  try {
    const py::object listener = tap ? get<"reducer">(tap) : py::none();
    if (!listener.is_none()) notify(listener, get<"index">(tap));
    return true;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return false;
}

// Not through pybind11, whose dispatch takes longer than the hooks do.
template <void (*kHook)(py::handle, py::handle)>
py::object hook_for(py::handle tap) {
  constexpr auto kEnter = [](PyObject* self, PyObject* /*tensor*/) -> PyObject* {
    return notified(self, kHook) ? py::none().release().ptr() : nullptr;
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

  py::handle tap_of(PyObject* tensor) const {
    return PyDict_GetItem(taps, py::int_(reinterpret_cast<std::size_t>(tensor)).ptr());
  }

  // On the class itself this gives the original, by which tensor subclasses know the attribute.
  static PyObject* read(PyObject* self, PyObject* tensor, PyObject* type) {
    const auto notify = [](py::handle listener, py::handle index) {
      if (is_guarded(listener)) listener.attr("on_read")(index);
    };
    if (!notified(of(self).tap_of(tensor), notify)) return nullptr;
    return Py_TYPE(of(self).original)->tp_descr_get(of(self).original, tensor, type);
  }

  static int write(PyObject* self, PyObject* tensor, PyObject* value) {
    const auto notify = [&](py::handle listener, py::handle index) {
      if (is_guarded(listener) || is_reduced(listener, index)) {
        listener.attr("on_write")(index, py::handle(value != nullptr ? value : Py_None));
      }
    };
    if (!notified(of(self).tap_of(tensor), notify)) return -1;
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
