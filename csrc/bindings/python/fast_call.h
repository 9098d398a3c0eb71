// A method that Python calls directly. pybind11's dispatch, with many defaults or any keyword,
// takes as long as a small allreduce.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <exception>
#include <span>

namespace hvd {

// The object behind a method's `self`, whose class Python has checked.
template <class T>
T& unwrap(pybind11::handle self) {
  auto* instance = reinterpret_cast<pybind11::detail::instance*>(self.ptr());
  return *instance->get_value_and_holder().value_ptr<T>();
}

// `Method` has `kParameters`, an array of their names, and `call(self, values)`. A value is null if
// it was not given.
template <class Method>
class FastCall {
  static constexpr std::size_t kCount = Method::kParameters.size();

 public:
  static void define(pybind11::handle type, const char* name) {
    std::ranges::transform(Method::kParameters, keywords.begin(), PyUnicode_InternFromString);
    static PyMethodDef definition{
        name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter)),
        METH_FASTCALL | METH_KEYWORDS, nullptr};
    type.attr(name) = pybind11::reinterpret_steal<pybind11::object>(
        PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition));
  }

 private:
  static PyObject* enter(PyObject* self, PyObject* const* given, Py_ssize_t count,
                         PyObject* names) {
    try {
      std::array<pybind11::handle, kCount> values{};
      for (Py_ssize_t i = 0; i < count; ++i) values.at(i) = given[i];
      for (Py_ssize_t i = 0; names != nullptr && i < PyTuple_GET_SIZE(names); ++i) {
        // Python interns the keywords that stand in a call.
        const auto known = std::ranges::find(keywords, PyTuple_GET_ITEM(names, i));
        values.at(known - keywords.begin()) = given[count + i];
      }
      return Method::call(self, values).release().ptr();
    } catch (const std::exception&) {
      // Thrown again under pybind11's dispatch, it becomes the Python exception that it stands for.
      return PyObject_CallNoArgs(pybind11::cpp_function([] { throw; }).ptr());
    }
  }

  static inline std::array<PyObject*, kCount> keywords{};
};

}  // namespace hvd
