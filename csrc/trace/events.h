// The JSON of a Chrome trace. A field or an event comes with the comma that goes before it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/text.h"
#include "request/signature.h"

namespace hvd::chrome {

// `text` must have been escaped.
inline std::string field(std::string_view key, std::string_view text) {
  return ", \"" + std::string(key) + "\": \"" + std::string(text) + '"';
}

inline std::string field(std::string_view key, std::int64_t number) {
  return ", \"" + std::string(key) + "\": " + std::to_string(number);
}

inline std::string arguments(const std::string& fields) {
  return fields.empty() ? "" : ", \"args\": {" + fields.substr(2) + '}';
}

inline std::string event(char phase, std::int64_t pid, const std::string& fields) {
  return std::string(",\n{\"ph\": \"") + phase + '"' + field("pid", pid) + fields + '}';
}

// Describes a process, and gives it its place among the others.
inline std::string process(std::int64_t pid, const std::string& fields) {
  return event('M', pid, field("name", "process_name") + arguments(fields)) +
         event('M', pid, field("name", "process_sort_index") + arguments(field("sort_index", pid)));
}

// Those of the first tensor, if there is one.
inline std::string layout_fields(const Signature& signature) {
  if (signature.tensors.empty()) return "";
  const Layout& tensor = signature.tensors[0];
  return field("dtype", tensor.dtype_text()) + field("shape", list_text(tensor.shape));
}

}  // namespace hvd::chrome
