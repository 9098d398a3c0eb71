#include "bindings/python/shortcut.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "bindings/python/buffers.h"
#include "bindings/python/call.h"
#include "bindings/python/submission.h"

namespace py = pybind11;

namespace hvd {
namespace {

// A class whose instances may be plain. `admit` in hvd/_core.pyi describes the functions.
struct TensorType {
  py::object type, empty, adopt, hold, note_write;
};

// Guarded by the GIL, and never destroyed.
std::deque<TensorType>& tensor_types() {
  static auto* const types = new std::deque<TensorType>;
  return *types;
}

// A plain tensor, and the engine that is to work on it.
struct Plain {
  py::object engine_object;
  Engine* engine;
  const TensorType* type;
  py::handle tensor;
  py::object holder;  // of the tensor's memory
  Layout layout;
  std::byte* data;

  py::tuple shape_with_rows(std::size_t rows) const {
    py::tuple shape(layout.shape.size());
    shape[0] = rows;
    for (std::size_t i = 1; i < layout.shape.size(); ++i) shape[i] = layout.shape[i];
    return shape;
  }
};

std::optional<Plain> find_plain(py::handle process_set, py::handle tensor, bool written) {
  static const py::handle engine_attribute = PyUnicode_InternFromString("_engine");
  const auto type = std::ranges::find(tensor_types(), py::type::handle_of(tensor).ptr(),
                                      [](const TensorType& known) { return known.type.ptr(); });
  if (type == tensor_types().end()) return std::nullopt;
  py::object engine = py::getattr(process_set, engine_attribute, py::none());
  Layout layout;
  std::byte* data = engine.is_none() ? nullptr : borrow_if_plain(tensor, written, layout);
  if (data == nullptr) return std::nullopt;
  py::object holder =
      type->hold.is_none() ? py::reinterpret_borrow<py::object>(tensor) : type->hold(tensor);
  if (holder.is_none()) return std::nullopt;
  auto* native = engine.cast<Engine*>();
  return Plain{std::move(engine), native, &*type, tensor, std::move(holder),
               std::move(layout), data};
}

// A request whose output exists from the start.
class Started {
 public:
  // `output` is the tensor itself, or a new one.
  Started(const Call& call, Plain& plain, py::object output, bool blocking)
      : written_type_(output.is(plain.tensor) ? plain.type : nullptr),
        output_(std::move(output)),
        submission_(*plain.engine, call.request, add_operand(*call.request, plain), blocking) {}

  bool done() const { return submission_.poll(); }

  py::object result() const {
    submission_.wait();
    if (written_type_ != nullptr && !written_type_->note_write.is_none()) {
      written_type_->note_write(output_);
    }
    return output_;
  }

 private:
  Buffers add_operand(Request& request, Plain& plain) const {
    request.signature.tensors.push_back(std::move(plain.layout));
    request.operands.push_back(
        {plain.data, written_type_ != nullptr ? plain.data : borrow(output_, nullptr)});
    return {plain.holder, output_};
  }

  const TensorType* written_type_;  // null unless in place
  py::object output_;
  Submission submission_;
};

py::object output_like(const Plain& plain, bool in_place) {
  return in_place ? py::reinterpret_borrow<py::object>(plain.tensor)
                  : plain.type->empty(plain.tensor);
}

template <bool kInPlace, bool kBlocking>
py::object allreduce(py::handle tensor, py::handle name, int op, py::handle prescale,
                     py::handle postscale, py::handle process_set) {
  std::optional<Plain> plain = find_plain(process_set, tensor, kInPlace);
  if (!plain) return py::none();
  const Call call(*plain->engine, Kind::kAllreduce, name);
  call.set_reduction(op, prescale, postscale);
  Started started(call, *plain, output_like(*plain, kInPlace), kBlocking);
  return kBlocking ? started.result() : py::cast(std::move(started));
}

template <bool kInPlace>
py::object broadcast(py::handle tensor, py::handle root, py::handle name, py::handle process_set) {
  std::optional<Plain> plain = find_plain(process_set, tensor, kInPlace);
  if (!plain) return py::none();
  const Call call(*plain->engine, Kind::kBroadcast, name);
  call.set_root(root);
  return Started(call, *plain, output_like(*plain, kInPlace), true).result();
}

py::object reducescatter(py::handle tensor, py::handle name, int op, py::handle prescale,
                         py::handle postscale, py::handle process_set) {
  std::optional<Plain> plain = find_plain(process_set, tensor, false);
  if (!plain || plain->layout.shape.empty()) return py::none();
  const Engine& engine = *plain->engine;
  const Call call(engine, Kind::kReducescatter, name);
  call.set_reduction(op, prescale, postscale);
  const std::size_t rows = engine.own_rows(plain->layout.rows());
  py::object output = plain->type->empty(tensor, plain->shape_with_rows(rows));
  return Started(call, *plain, std::move(output), true).result();
}

// An allgather, or an alltoall of equal parts. The core allocates the result.
template <Kind kKind>
py::object gather(py::handle tensor, py::handle name, py::handle process_set) {
  std::optional<Plain> plain = find_plain(process_set, tensor, false);
  if (!plain || plain->layout.shape.empty()) return py::none();
  const Call call(*plain->engine, kKind, name);
  call.request->signature.tensors.push_back(plain->layout);
  Operand& operand = call.request->operands.emplace_back(Operand{plain->data});
  Submission(*plain->engine, call.request, {plain->holder}, true).wait();
  const std::size_t bytes = operand.gathered_rows * plain->layout.row_bytes();
  return plain->type->adopt(as_array(std::move(operand.gathered), bytes), tensor,
                            plain->shape_with_rows(operand.gathered_rows));
}

void admit(py::object type, py::handle kind, py::object hold, py::object note_write) {
  tensor_types().push_back({std::move(type), kind.attr("empty"), kind.attr("adopt"),
                            std::move(hold), std::move(note_write)});
}

}  // namespace

void bind_shortcuts(py::module_& module) {
  py::module_ shortcut = module.def_submodule("shortcut");
  py::class_<Started>(shortcut, "Started")
      .def("done", &Started::done)
      .def("result", &Started::result);
  shortcut.def("admit", admit)
      .def("allreduce", allreduce<false, true>)
      .def("allreduce_", allreduce<true, true>)
      .def("allreduce_async", allreduce<false, false>)
      .def("allreduce_async_", allreduce<true, false>)
      .def("broadcast", broadcast<false>)
      .def("broadcast_", broadcast<true>)
      .def("reducescatter", reducescatter)
      .def("allgather", gather<Kind::kAllgather>)
      .def("alltoall", gather<Kind::kAlltoall>);
}

}  // namespace hvd
