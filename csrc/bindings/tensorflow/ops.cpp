#include "bindings/tensorflow/ops.h"

#include <cctype>
#include <cstdint>
#include <vector>

#include "bindings/tensorflow/c_api.h"

namespace hvd::tf {
namespace {

Shape input_shape(ShapeContext* context, int index) {
  Shape shape(api().NewShapeHandle());
  api().ShapeInferenceContextGetInput(context, index, shape.get(), Checked());
  return shape;
}

Shape any_vector(ShapeContext* context) {
  return Shape(api().ShapeInferenceContextVectorFromSize(context, static_cast<std::size_t>(-1)));
}

Shape with_any_rows(ShapeContext* context, const Shape& shape) {
  const Shape row(api().NewShapeHandle());
  api().ShapeInferenceContextSubshape(context, shape.get(), 1, INT64_MAX, row.get(), Checked());
  Shape result(api().NewShapeHandle());
  api().ShapeInferenceContextConcatenateShapes(context, any_vector(context).get(), row.get(),
                                               result.get(), Checked());
  return result;
}

void set_shape(ShapeContext* context, int index, const Shape& shape) {
  api().ShapeInferenceContextSetOutput(context, index, shape.get(), Checked());
}

void same_shapes(ShapeContext* context) {
  for (int i = 0; i < api().ShapeInferenceContextNumInputs(context); ++i) {
    set_shape(context, i, input_shape(context, i));
  }
}

// An alltoall's splits are an input and an output like any other.
void same_rows(ShapeContext* context) {
  for (int i = 0; i < api().ShapeInferenceContextNumInputs(context); ++i) {
    set_shape(context, i, with_any_rows(context, input_shape(context, i)));
  }
}

void scalar(ShapeContext* context) {
  set_shape(context, 0, Shape(api().ShapeInferenceContextScalar(context)));
}

template <void kRule(ShapeContext*)>
void infer(ShapeContext* context, RawStatus* status) {
  try {
    kRule(context);
  } catch (const Error& error) {
    api().SetStatus(status, error.code(), error.what());
  }
}

struct Definition {
  std::vector<std::string> inputs, outputs, attributes;
  InferShapes* shapes = infer<scalar>;
};

// Every op is stateful. Otherwise one rank's optimiser might fold or merge a node that the other
// ranks go on running.
void define(const std::string& type, const Definition& definition) {
  OpBuilder* op = api().NewOpDefinitionBuilder(type.c_str());
  for (const auto& spec : definition.inputs) api().OpDefinitionBuilderAddInput(op, spec.c_str());
  for (const auto& spec : definition.outputs) api().OpDefinitionBuilderAddOutput(op, spec.c_str());
  for (const auto& spec : definition.attributes) api().OpDefinitionBuilderAddAttr(op, spec.c_str());
  api().OpDefinitionBuilderAddAttr(op, "process_set_id: int = 0");
  // These two serve only XLA's error message; see register_decoys_for_xla.
  api().OpDefinitionBuilderAddAttr(op, "decoy: type = DT_FLOAT");
  api().OpDefinitionBuilderAddAttr(op,
                                   "xla: string = 'Cannot compile this. Pass jit_compile=False'");
  api().OpDefinitionBuilderSetIsStateful(op, true);
  api().OpDefinitionBuilderSetShapeInferenceFunction(op, definition.shapes);
  api().RegisterOpDefinition(op, Checked());
}

std::string list_of_types() {
  std::string types;
  for (const DTypeInfo& dtype : kDTypes) {
    if (dtype.name != name_of(DType::kOpaque)) (types += types.empty() ? "" : ", ") += dtype.name;
  }
  return "T: list({" + types + "}) >= 1";
}

}  // namespace

std::string op_type(Kind kind) {
  std::string name(name_of(kind));
  name[0] = static_cast<char>(std::toupper(name[0]));
  return "Horovod" + name;
}

void define_collective(Kind kind) {
  Definition op{{},
                {},
                {"eager: bool = false", "by_frame: bool = false", "ignore_name_scope: bool = false",
                 "advice: string = ''"}};
  if (kind == Kind::kJoin) {
    op.outputs = {"last_rank: int32"};
    return define(op_type(kind), op);
  }
  op.inputs = {"tensors: T"};
  op.outputs = {"results: T"};
  op.attributes.push_back(list_of_types());
  const bool keeps_shapes = kind == Kind::kAllreduce || kind == Kind::kBroadcast;
  op.shapes = keeps_shapes ? infer<same_shapes> : infer<same_rows>;
  if (kind == Kind::kAllreduce || kind == Kind::kReducescatter) {
    op.attributes.insert(op.attributes.end(), {"reduce_op: int >= 0", "prescale_factor: float",
                                               "postscale_factor: float"});
  }
  if (kind == Kind::kAllgather) op.attributes.emplace_back("joinable: bool = false");
  if (kind == Kind::kBroadcast) op.attributes.emplace_back("root_rank: int");
  if (kind == Kind::kAlltoall) {
    op.inputs.emplace_back("splits: int32");
    op.outputs.emplace_back("received_splits: int32");
  }
  define(op_type(kind), op);
}

void define_query() {
  define(kQueryOp,
         {{},
          {"answer: int32"},
          {"question: {'rank', 'size', 'local_rank', 'local_size', 'process_set_included'}"}});
}

}  // namespace hvd::tf
