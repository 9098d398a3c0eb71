#include "bindings/python/adapter.h"

#include <map>
#include <utility>

namespace py = pybind11;

namespace hvd {
namespace {

struct Registry {
  py::object lookup;
  std::map<PyTypeObject*, Adapter> by_class;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

void Adapter::find_with(py::object lookup) { registry().lookup = std::move(lookup); }

const Adapter& Adapter::of(std::string_view operation, py::handle tensor) {
  auto& [lookup, by_class] = registry();
  PyTypeObject* const type = Py_TYPE(tensor.ptr());
  if (const auto known = by_class.find(type); known != by_class.end()) return known->second;
  Adapter found(py::type::of(tensor), lookup(operation, tensor));
  return by_class.try_emplace(type, std::move(found)).first->second;
}

Adapter::Adapter(py::object type, py::object adapter)
    : type_(std::move(type)),
      adapter_(std::move(adapter)),
      may_be_plain_(adapter_.attr("plain_types").contains(type_)) {}

}  // namespace hvd
