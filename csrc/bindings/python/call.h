// The user's own arguments arrive unconverted, so that a wrong one is refused in the user's terms.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <type_traits>

#include "engine/engine.h"

namespace hvd {

// Builds the request for one call of a collective.
class Call {
 public:
  Call(const Engine& engine, Kind kind, pybind11::handle name) : engine_(engine) {
    request->signature.kind = kind;
    if (name.is_none()) return;
    if (!PyUnicode_Check(name.ptr())) refuse("name", name, "a string, or None");
    PyObject* encoded = PyUnicode_AsEncodedString(name.ptr(), "utf-8", "backslashreplace");
    if (encoded == nullptr) throw pybind11::error_already_set();
    request->name = pybind11::reinterpret_steal<pybind11::bytes>(encoded);
  }

  void set_reduction(int op, pybind11::handle prescale, pybind11::handle postscale) const {
    request->signature.op = static_cast<Op>(op);
    request->signature.prescale = number<double>("prescale_factor", prescale);
    request->signature.postscale = number<double>("postscale_factor", postscale);
  }

  void set_root(pybind11::handle root) const {
    request->signature.root = number<int>("root_rank", root);
  }

  RequestPtr request = std::make_shared<Request>();

 private:
  [[noreturn]] void refuse(const char* what, pybind11::handle value, const char* mend) const {
    const std::string problem =
        std::string(what) + " is " + std::string(pybind11::repr(value)) + ". Pass " + mend + ".";
    throw pybind11::type_error(engine_.rank_context().explain(request->signature.kind, problem));
  }

  template <class Number>
  Number number(const char* what, pybind11::handle value) const {
    try {
      return value.cast<Number>();
    } catch (const pybind11::cast_error&) {
      refuse(what, value, std::is_integral_v<Number> ? "a rank" : "a number");
    }
  }

  const Engine& engine_;
};

}  // namespace hvd
