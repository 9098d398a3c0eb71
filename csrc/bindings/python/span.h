// A span in a framework's profiler, for as long as this object lives. It needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <string_view>
#include <utility>

#include "bindings/python/gil.h"
#include "bindings/python/text.h"
#include "request/request.h"

namespace hvd {

class Span {
 public:
  // `begin(name)` starts a span and returns what ends it. None turns them off.
  static void begin_with(pybind11::object begin) {
    std::exchange(opener, begin.is_none() ? pybind11::handle() : begin.release()).dec_ref();
  }

  Span(std::string_view verb, const Request& request) {
    if (!opener) return;
    // A profiler sums up its spans by name, so running numbers are left out.
    const std::string title =
        is_numbered(request) ? std::string(name_of(request.signature.kind)) : label(request);
    const auto begin = pybind11::reinterpret_borrow<pybind11::object>(opener);
    end_ = begin(decoded("hvd::" + std::string(verb) + title));
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (end_) call_unraisably(end_);
  }

 private:
  static inline pybind11::handle opener;
  pybind11::object end_;
};

}  // namespace hvd
