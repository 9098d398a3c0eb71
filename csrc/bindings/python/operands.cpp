#include "bindings/python/operands.h"

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <unordered_set>
#include <utility>

#include "bindings/python/buffers.h"
#include "common/text.h"

namespace py = pybind11;

namespace hvd {
namespace {

py::handle item(py::handle list, std::size_t index) {
  PyObject* found = PyList_GetItem(list.ptr(), static_cast<py::ssize_t>(index));
  if (found == nullptr) throw py::error_already_set();
  return found;
}

std::string describe(const Layout& tensor, bool any_rows) {
  return tensor.dtype_text() + " " + tensor.shape_text(any_rows) +
         (tensor.on_device ? " on the GPU" : " on the CPU");
}

// By name, which is the same in torch and in CuPy.
bool is_gpu_shortage(const py::error_already_set& error) {
  return error.type().attr("__name__").cast<std::string>() == "OutOfMemoryError";
}

// If `error` is one that the other ranks may not share, the words that go before it. Otherwise
// null.
const char* local_preface(const py::error_already_set& error) {
  if (is_gpu_shortage(error)) {
    return "the GPU is out of memory. Free some, or work in place on contiguous data. ";
  }
  // torch has no class for a shortage on the host.
  if (error.matches(PyExc_MemoryError) || py::str(error.value()).contains("DefaultCPUAllocator")) {
    return "the host is out of memory. Free some, or work in place on contiguous data. ";
  }
  const py::object ours = py::module_::import("hvd.exceptions").attr("HorovodInternalError");
  return error.matches(ours) ? "" : nullptr;
}

}  // namespace

// Throws a local error as a Failure, in words for all ranks.
class Operands::Reader {
 public:
  Reader(const Engine& engine, Request& request, Manner manner)
      : engine_(engine), request_(request), kind_(request.signature.kind), manner_(manner) {}

  void read(py::handle input, py::handle output, Pair& pair) {
    const bool splits_rows = gathers(kind_) || kind_ == Kind::kReducescatter;
    const bool in_place = output.is(input) && !splits_rows;
    Layout& layout = request_.signature.tensors.emplace_back();
    using enum Tensor::Use;
    const bool gathers_later = gathers(kind_) && !output && !manner_.blocking;
    const Tensor::Use written = manner_.exclusive ? kOwn : kWrite;
    const Tensor::Use use = in_place ? written : gathers_later ? kGatherLater : kRead;
    const std::string_view operation = kind_ != Kind::kMessage ? name_of(kind_)
                                       : in_place              ? "recv"
                                                               : "send";
    pair.input.read(operation, input, use, layout, streams_);
    if (manner_.flat) layout.flatten();
    pair.is_callers = static_cast<bool>(output);
    const bool will_be_refused = splits_rows && layout.shape.empty();
    if (in_place || kind_ == Kind::kMessage || will_be_refused) {
      return request_.operands.push_back({pair.input.data(), pair.input.data()});
    }
    if (pair.is_callers) {
      read_output(output, layout, pair.output);
    } else if (kind_ == Kind::kReducescatter) {
      pair.output = pair.input.empty_like(layout, engine_.own_rows(layout.rows()), streams_);
    } else if (kind_ == Kind::kReduce && !layout.on_device && !is_root()) {
      return discard_output(layout, pair);
    } else if (!gathers(kind_)) {
      pair.output = pair.input.empty_like(layout, std::nullopt, streams_);
    } else if (layout.on_device && request_.splits.empty() && !request_.signature.has_splits()) {
      return offer_output(layout, pair);
    }
    request_.operands.push_back({pair.input.data(), pair.output.data()});
  }

  // Joins further rows to the input that has been read.
  void read_part(py::handle given, Tensor& part) {
    Layout layout;
    part.read(name_of(kind_), given, Tensor::Use::kRead, layout, streams_);
    if (manner_.flat) layout.flatten();
    Layout& whole = request_.signature.tensors[0];
    if (!layout.has_rows_like(whole)) throw std::logic_error("parts with unlike rows");
    whole.shape[0] += layout.shape[0];
    Operand& operand = request_.operands[0];
    if (operand.parts.empty()) operand.parts.push_back(operand.in);
    operand.parts.push_back(part.data());
  }

  void require_one_device(std::span<const Pair> pairs) const {
    if (std::ranges::all_of(pairs, &Tensor::is_plain, &Pair::input)) return;
    const py::str first = pairs[0].input.device();
    for (std::size_t i = 1; i < pairs.size(); ++i) {
      if (const py::str device = pairs[i].input.device(); !device.equal(first)) {
        refuse("tensor 0 of the group is on " + std::string(first) + " and tensor " +
               std::to_string(i) + " on " + std::string(device) +
               ". Make one group for each device.");
      }
    }
  }

  // Orders the request after all that is in the caller's streams now.
  void follow_streams() const {
    try {
      for (const Stream stream : streams_) {
        request_.after.push_back(current_device().record(stream));
      }
    } catch (const std::runtime_error& error) {
      refuse(error.what());
    }
  }

 private:
  bool is_root() const { return request_.signature.root == engine_.rank_context().rank; }

  // Our own memory has far fewer page faults than a library's.
  void discard_output(const Layout& input, const Pair& pair) {
    Operand& operand = request_.operands.emplace_back();
    operand.in = pair.input.data();
    try {
      operand.out = (operand.owned = allocate(input.bytes())).get();
    } catch (const std::bad_alloc&) {
      refuse("the host is out of memory. Free some, or reduce less at a time.");
    }
  }

  // If all ranks have equal rows, the result goes straight into the library's own memory. Otherwise
  // this may be far too large, so it is no fault if there is no room for it.
  void offer_output(const Layout& input, Pair& pair) {
    Operand& operand = request_.operands.emplace_back();
    operand.in = pair.input.data();
    const std::size_t rows = input.rows() * (kind_ == Kind::kAllgather ? engine_.size() : 1);
    try {
      pair.offered = std::make_shared<Tensor>(pair.input.empty_like(input, rows, streams_));
      operand.out = pair.offered->data();
      const auto withdraw = [weak = std::weak_ptr(pair.offered)] {
        if (const auto offered = weak.lock()) *offered = {};
      };
      operand.offer = std::make_shared<Offer>(Offer{rows, withdraw});
    } catch (const py::error_already_set& error) {
      if (!is_gpu_shortage(error)) throw;
    }
  }

  void read_output(py::handle output, const Layout& input, Tensor& tensor) {
    Layout layout;
    try {
      tensor.read(name_of(kind_), output, Tensor::Use::kWrite, layout, streams_);
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_ValueError) && !error.matches(PyExc_TypeError)) throw;
      refuse("out cannot be written. " + std::string(py::str(error.value())));
    }
    if (manner_.flat) layout.flatten();
    // A gather's rows are checked once they are known.
    if (gathers(kind_)) request_.signature.output_rows.push_back(layout.rows());
    const std::size_t rows = gathers(kind_)                  ? layout.rows()
                             : kind_ == Kind::kReducescatter ? engine_.own_rows(input.rows())
                                                             : input.rows();
    if (layout.rows() != rows || !layout.has_rows_like(input)) {
      Layout wanted = input;
      if (!wanted.shape.empty()) wanted.shape[0] = static_cast<std::int64_t>(rows);
      refuse("out is " + describe(layout, false) + ", and the result " +
             describe(wanted, gathers(kind_)) + ". Pass one that fits, or none.");
    }
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    throw Failure(ErrorKind::kLocal, engine_.rank_context().explain(kind_, problem));
  }

  const Engine& engine_;
  Request& request_;
  Kind kind_;
  Manner manner_;
  Streams streams_;
};

Operands::Operands(const Engine& engine, Request& request, py::handle inputs, py::handle outputs,
                   Manner manner)
    : manner_(manner) {
  Signature& signature = request.signature;
  const auto carry = [&](std::string error) {
    signature.error = std::move(error);
    signature.tensors.clear();
    signature.output_rows.clear();
    request.operands.clear();
  };
  try {
    Reader reader(engine, request, manner);
    if (manner.bare) {
      reader.read(inputs, outputs, pairs_.emplace_back());
    } else {
      read_lists(reader, inputs, outputs);
    }
    if (request.grouped) reader.require_one_device(pairs_);
    reader.follow_streams();
  } catch (const Failure& failure) {
    carry(failure.what());
  } catch (const py::error_already_set& error) {
    const char* preface = local_preface(error);
    if (preface == nullptr) throw;
    carry(engine.rank_context().explain(signature.kind,
                                        preface + std::string(py::str(error.value()))));
  }
}

void Operands::read_lists(Reader& reader, py::handle inputs, py::handle outputs) {
  const auto count = static_cast<std::size_t>(PyList_GET_SIZE(inputs.ptr()));
  if (manner_.in_parts) {
    reader.read(item(inputs, 0), outputs ? item(outputs, 0) : py::handle(), pairs_.emplace_back());
    for (std::size_t i = 1; i < count; ++i)
      reader.read_part(item(inputs, i), later_parts_.emplace_back());
    return;
  }
  // Tied weights list a tensor twice, and in place it must be reduced once.
  std::optional<std::unordered_set<PyObject*>> seen;
  if (outputs.is(inputs) && count > 1 && !manner_.exclusive) seen.emplace(count);
  for (std::size_t i = 0; i < count; ++i) {
    const py::handle input = item(inputs, i);
    if (seen && !seen->insert(input.ptr()).second) continue;
    reader.read(input, outputs ? item(outputs, i) : py::handle(), pairs_.emplace_back());
  }
  if (outputs.is(inputs)) in_place_ = py::reinterpret_borrow<py::list>(inputs);
}

py::object Operands::result(Request& request, std::size_t index) const {
  const auto& [input, output, offered, is_callers] = pairs_[index];
  Operand& operand = request.operands[index];
  if (operand.offer_fits()) return offered->filled();
  if (offered) *offered = {};
  if (is_callers) return (output ? output : input).written(!manner_.blocking);
  if (output) return output.filled();
  if (!gathers(request.signature.kind)) return py::none();  // it was sent, or discarded
  return input.gathered(request.signature.tensors[index], operand);
}

py::object Operands::results(Request& request) const {
  if (manner_.bare) return result(request, 0);
  if (in_place_) {
    for (const Pair& pair : pairs_) pair.input.written(!manner_.blocking);
    return in_place_;
  }
  py::list results(pairs_.size());
  for (std::size_t i = 0; i < pairs_.size(); ++i) results[i] = result(request, i);
  if (request.signature.kind == Kind::kAlltoall) results.append(as_tuple(request.received_splits));
  if (request.signature.kind == Kind::kJoin) results.append(request.last_to_join);
  return results;
}

}  // namespace hvd
