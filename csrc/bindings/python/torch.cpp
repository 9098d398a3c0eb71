// What torch calls for each parameter of each step, where a Python function would cost as much as
// the transfer. It goes through torch's Python interface, since nothing may link to torch.
//
// It keeps the books of hvd.torch._optimizer.taps.Listener, and calls that only where it says.
#include <pybind11/pybind11.h>
#include <structmember.h>

#include <array>
#include <cstddef>
#include <exception>
#include <utility>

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
  if (slot<"notes_streams">(listener) == Py_True) listener.attr("on_gradient")(index);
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

thread_local bool is_raw = false;  // a flag, since a tensor subclass's getter comes back here

template <class Access>
auto raw(Access access) {
  const bool before = std::exchange(is_raw, true);
  const auto result = access();
  is_raw = before;
  return result;
}

// Goes between one of torch's attributes and its functions. The attribute stays the same object, by
// which torch.compile and tensor subclasses know it. Never destroyed.
struct Interception {
  PyGetSetDef ours;
  const PyGetSetDef* theirs;
  py::handle taps;  // by the id of their parameter

  py::handle tap_of(PyObject* tensor) const {
    if (is_raw) return {};
    return PyDict_GetItem(taps.ptr(), py::int_(reinterpret_cast<std::size_t>(tensor)).ptr());
  }

  static PyObject* read(PyObject* tensor, void* closure) {
    const auto& self = *static_cast<Interception*>(closure);
    const auto notify = [](py::handle listener, py::handle index) {
      if (is_guarded(listener)) listener.attr("on_read")(index);
    };
    if (!notified(self.tap_of(tensor), notify)) return nullptr;
    return raw([&] { return self.theirs->get(tensor, self.theirs->closure); });
  }

  static int write(PyObject* tensor, PyObject* value, void* closure) {
    const auto& self = *static_cast<Interception*>(closure);
    const auto notify = [&](py::handle listener, py::handle index) {
      if (is_guarded(listener) || is_reduced(listener, index)) {
        listener.attr("on_write")(index, py::handle(value != nullptr ? value : Py_None));
      }
    };
    if (!notified(self.tap_of(tensor), notify)) return -1;
    return raw([&] { return self.theirs->set(tensor, value, self.theirs->closure); });
  }
};

void intercept(py::handle attribute, py::dict taps) {
  if (!Py_IS_TYPE(attribute.ptr(), &PyGetSetDescr_Type)) {
    throw py::type_error("hvd cannot follow Tensor.grad, which another library has replaced.");
  }
  PyGetSetDef*& functions = reinterpret_cast<PyGetSetDescrObject*>(attribute.ptr())->d_getset;
  auto* self = new Interception{*functions, functions, taps.release()};
  self->ours = {functions->name, Interception::read, Interception::write, functions->doc, self};
  functions = &self->ours;
}

PyObject* grad_name() {
  static PyObject* const name = PyUnicode_InternFromString("grad");
  return name;
}

PyObject* raw_grad(PyObject* /*module*/, PyObject* tensor) {
  return raw([&] { return PyObject_GetAttr(tensor, grad_name()); });
}

PyObject* set_raw_grad(PyObject* /*module*/, PyObject* pair) {
  PyObject* tensor = nullptr;
  PyObject* value = nullptr;
  if (PyArg_UnpackTuple(pair, "set_raw_grad", 2, 2, &tensor, &value) == 0) return nullptr;
  const int failed = raw([&] { return PyObject_SetAttr(tensor, grad_name(), value); });
  return failed != 0 ? nullptr : py::none().release().ptr();
}

}  // namespace

void bind_torch(py::module_& module) {
  module.def("hook_before_accumulation", hook_for<before_accumulation>);
  module.def("hook_after_accumulation", hook_for<after_accumulation>);
  module.def("intercept_grad", intercept);
  static std::array functions{PyMethodDef{"raw_grad", raw_grad, METH_O, nullptr},
                              PyMethodDef{"set_raw_grad", set_raw_grad, METH_VARARGS, nullptr},
                              PyMethodDef{}};
  PyModule_AddFunctions(module.ptr(), functions.data());
}

}  // namespace hvd
