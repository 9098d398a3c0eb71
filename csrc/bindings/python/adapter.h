// An array library's hvd._arrays.Adapter, which describes these methods.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <string_view>

namespace hvd {

// Guarded by the GIL, and never destroyed.
class Adapter {
 public:
  // `lookup(operation, tensor)` returns an adapter, or raises. It is asked once for each class.
  static void find_with(pybind11::object lookup);
  static const Adapter& of(std::string_view operation, pybind11::handle tensor);

  Adapter(pybind11::object type, pybind11::object adapter);

  // Whether the class is one whose instances the core may try to read by itself.
  bool may_be_plain() const { return may_be_plain_; }

  template <class... Arguments>
  pybind11::object call(const pybind11::handle& method, const Arguments&... arguments) const {
    const std::array<PyObject*, 1 + sizeof...(arguments)> all{adapter_.ptr(), arguments.ptr()...};
    PyObject* result = PyObject_VectorcallMethod(method.ptr(), all.data(), all.size(), nullptr);
    if (result == nullptr) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
  }

 private:
  pybind11::object type_;  // or its address could be reused
  pybind11::object adapter_;
  bool may_be_plain_;
};

// The methods' names, interned.
struct Methods {
  pybind11::handle hold = PyUnicode_InternFromString("hold"),
                   still_holds = PyUnicode_InternFromString("still_holds"),
                   note_writes = PyUnicode_InternFromString("note_writes"),
                   buffer = PyUnicode_InternFromString("buffer"),
                   exported = PyUnicode_InternFromString("exported"),
                   empty = PyUnicode_InternFromString("empty"),
                   adopt = PyUnicode_InternFromString("adopt"),
                   result = PyUnicode_InternFromString("result"),
                   write_back = PyUnicode_InternFromString("write_back"),
                   device_of = PyUnicode_InternFromString("device_of");
};

inline const Methods& methods() {
  static const Methods names;
  return names;
}

}  // namespace hvd
