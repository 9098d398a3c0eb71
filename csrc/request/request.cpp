#include "request/request.h"

#include "common/text.h"

namespace hvd {

std::string label(std::string_view name, Kind kind) {
  return name.starts_with(kUnnamed) ? std::string(name_of(kind)) + "." + escaped(name)
                                    : escaped(name);
}

}  // namespace hvd
