#include "bindings/tensorflow/attributes.h"

#include <string_view>

namespace hvd::tf {
namespace {

bool bool_attribute(Construction* node, const char* name) {
  unsigned char value = 0;
  api().OpKernelConstruction_GetAttrBool(node, name, &value, Checked());
  return value != 0;
}

double float_attribute(Construction* node, const char* name) {
  float value = 0;
  api().OpKernelConstruction_GetAttrFloat(node, name, &value, Checked());
  return value;
}

// Inlining a loop or a branch adds a scope such as "_12" to its nodes' names. The number depends on
// all else in the graph, such as summaries that only one rank writes.
bool is_inlining_serial(std::string_view scope) {
  return scope.size() > 1 && scope[0] == '_' &&
         scope.find_first_not_of("0123456789", 1) == std::string_view::npos;
}

std::string pairing_name(Construction* node) {
  const StringView view = api().OpKernelConstruction_GetName(node);
  std::string_view rest(view.data, view.size);
  const bool keeps_scopes = !bool_attribute(node, "ignore_name_scope");
  std::string name;
  for (std::size_t slash = 0; (slash = rest.find('/')) != std::string_view::npos;) {
    if (keeps_scopes && !is_inlining_serial(rest.substr(0, slash)))
      name += rest.substr(0, slash + 1);
    rest.remove_prefix(slash + 1);
  }
  return name.append(rest);
}

}  // namespace

Attributes::Attributes(Construction* node, Kind kind)
    : process_set(int_attribute(node, "process_set_id")),
      eager(bool_attribute(node, "eager")),
      by_frame(bool_attribute(node, "by_frame")),
      name(eager ? "" : pairing_name(node)),
      advice(string_attribute(node, "advice")) {
  signature.kind = kind;
  if (kind == Kind::kAllreduce || kind == Kind::kReducescatter) {
    const int op = int_attribute(node, "reduce_op");
    if (op > static_cast<int>(Op::kXor)) {
      throw Error(Code::kInvalidArgument, "there is no reduce_op " + std::to_string(op));
    }
    signature.op = static_cast<Op>(op);
    signature.prescale = float_attribute(node, "prescale_factor");
    signature.postscale = float_attribute(node, "postscale_factor");
  }
  if (kind == Kind::kAllgather) signature.joinable = bool_attribute(node, "joinable");
  if (kind == Kind::kBroadcast) signature.root = int_attribute(node, "root_rank");
}

int int_attribute(Construction* node, const char* name) {
  std::int32_t value = 0;
  api().OpKernelConstruction_GetAttrInt32(node, name, &value, Checked());
  return value;
}

std::string string_attribute(Construction* node, const char* name) {
  std::int32_t list_size = 0, size = 0;
  api().OpKernelConstruction_GetAttrSize(node, name, &list_size, &size, Checked());
  std::string value(size, '\0');
  api().OpKernelConstruction_GetAttrString(node, name, value.data(), value.size(), Checked());
  return value;
}

}  // namespace hvd::tf
