#pragma once

#include <pybind11/pybind11.h>

#include <string_view>

namespace hvd {

// A label may have been cut short in mid-character.
inline pybind11::str decoded(std::string_view text) {
  return pybind11::bytes(text).attr("decode")("utf-8", "replace");
}

}  // namespace hvd
