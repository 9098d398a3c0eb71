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

// What to do about `error`, or null if it is no shortage of memory.
const char* shortage_mend(const py::error_already_set& error) {
  // By name, which is the same in torch and in CuPy.
  if (error.type().attr("__name__").cast<std::string>() == "OutOfMemoryError") {
    return "the GPU is out of memory. Free some, or work in place on contiguous data. ";
  }
  // torch has no class for a shortage on the host.
  if (error.matches(PyExc_MemoryError) || py::str(error.value()).contains("DefaultCPUAllocator")) {
    return "the host is out of memory. Free some, or work in place on contiguous data. ";
  }
  return nullptr;
}

}  // namespace

// Throws a local error as a Failure, in words for all ranks.
class Operands::Reader {
 public:
  Reader(const Engine& engine, Request& request, bool blocking, bool exclusive)
      : engine_(engine),
        request_(request),
        kind_(request.signature.kind),
        blocking_(blocking),
        exclusive_(exclusive) {}

  void read(py::handle input, py::handle output, Pair& pair) {
    const bool in_place =
        output.is(input) && (kind_ == Kind::kAllreduce || kind_ == Kind::kBroadcast);
    Layout& layout = request_.signature.tensors.emplace_back();
    using enum Tensor::Use;
    const bool gathers_later = gathers(kind_) && !output && !blocking_;
    const Tensor::Use written = exclusive_ ? kOwn : kWrite;
    const Tensor::Use use = in_place ? written : gathers_later ? kGatherLater : kRead;
    pair.input = Tensor(name_of(kind_), input, use, layout, streams_);
    pair.is_callers = static_cast<bool>(output);
    const bool splits_rows = gathers(kind_) || kind_ == Kind::kReducescatter;
    if (in_place || (splits_rows && layout.shape.empty())) {  // the engine refuses a 0-d tensor
      return request_.operands.push_back({pair.input.data(), pair.input.data()});
    }
    if (pair.is_callers) {
      pair.output = read_output(output, layout);
    } else if (kind_ == Kind::kReducescatter) {
      pair.output = pair.input.empty_like(layout, engine_.own_rows(layout.rows()), streams_);
    } else if (!gathers(kind_)) {
      pair.output = pair.input.empty_like(layout, std::nullopt, streams_);
    }
    request_.operands.push_back({pair.input.data(), pair.output.data()});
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
  Tensor read_output(py::handle output, Layout wanted) {
    Layout layout;
    Tensor tensor;
    try {
      tensor = Tensor(name_of(kind_), output, Tensor::Use::kWrite, layout, streams_);
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_ValueError) && !error.matches(PyExc_TypeError)) throw;
      refuse("out cannot be written. " + std::string(py::str(error.value())));
    }
    if (kind_ == Kind::kReducescatter) {
      wanted.shape[0] = static_cast<std::int64_t>(engine_.own_rows(wanted.rows()));
    } else if (gathers(kind_)) {  // the rows are checked once they are known
      wanted.shape[0] = static_cast<std::int64_t>(layout.rows());
      request_.signature.output_rows.push_back(layout.rows());
    }
    if (layout != wanted) {
      refuse("out is " + describe(layout, false) + ", and the result " +
             describe(wanted, gathers(kind_)) + ". Pass one that fits, or none.");
    }
    return tensor;
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    throw Failure(ErrorKind::kLocal, engine_.rank_context().explain(kind_, problem));
  }

  const Engine& engine_;
  Request& request_;
  Kind kind_;
  bool blocking_, exclusive_;
  Streams streams_;
};

Operands::Operands(const Engine& engine, Request& request, py::handle inputs, py::handle outputs,
                   bool blocking, bool exclusive)
    : blocking_(blocking) {
  Signature& signature = request.signature;
  const auto carry = [&](std::string error) {
    signature.error = std::move(error);
    signature.tensors.clear();
    signature.output_rows.clear();
    request.operands.clear();
  };
  try {
    Reader reader(engine, request, blocking, exclusive);
    const auto count = static_cast<std::size_t>(PyList_GET_SIZE(inputs.ptr()));
    // Tied weights list a tensor twice, and in place it must be reduced once.
    std::optional<std::unordered_set<PyObject*>> seen;
    if (outputs.is(inputs) && count > 1 && !exclusive) seen.emplace(count);
    for (std::size_t i = 0; i < count; ++i) {
      const py::handle input = item(inputs, i);
      if (seen && !seen->insert(input.ptr()).second) continue;
      reader.read(input, outputs ? item(outputs, i) : py::handle(), pairs_.emplace_back());
    }
    // A list kept for each of thousands of pending tensors would keep Python's collector busy.
    if (outputs.is(inputs) && (blocking || count > 1)) {
      in_place_ = py::reinterpret_borrow<py::list>(inputs);
    }
    if (request.grouped) reader.require_one_device(pairs_);
    reader.follow_streams();
  } catch (const Failure& failure) {
    carry(failure.what());
  } catch (const py::error_already_set& error) {
    const char* mend = shortage_mend(error);
    if (mend == nullptr) throw;
    carry(
        engine.rank_context().explain(signature.kind, mend + std::string(py::str(error.value()))));
  }
}

py::object Operands::results(Request& request) const {
  if (in_place_) {
    for (const Pair& pair : pairs_) pair.input.written(!blocking_);
    return in_place_;
  }
  py::list results(pairs_.size());
  for (std::size_t i = 0; i < pairs_.size(); ++i) {
    const auto& [input, output, is_callers] = pairs_[i];
    if (is_callers) {
      results[i] = (output ? output : input).written(!blocking_);
    } else if (output) {
      results[i] = output.filled();
    } else {
      results[i] = input.gathered(request.signature.tensors[i], request.operands[i]);
    }
  }
  if (request.signature.kind == Kind::kAlltoall) results.append(as_tuple(request.received_splits));
  if (request.signature.kind == Kind::kJoin) results.append(request.last_to_join);
  return results;
}

}  // namespace hvd
