// Engine.submit: the one way from Python to the engine.
#include "engine/engine.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "bindings/python/adapter.h"
#include "bindings/python/bindings.h"
#include "bindings/python/callbacks.h"
#include "bindings/python/fast_call.h"
#include "bindings/python/gil.h"
#include "bindings/python/span.h"
#include "bindings/python/work.h"

namespace py = pybind11;
using namespace py::literals;

namespace hvd {
namespace {

bool is_given(py::handle value) { return value && !value.is_none(); }

bool is_list(py::handle value) { return PyList_Check(value.ptr()) != 0; }

Kind kind_named(py::handle text) {
  py::ssize_t length = 0;
  const char* letters = PyUnicode_AsUTF8AndSize(text.ptr(), &length);
  if (letters == nullptr) throw py::error_already_set();
  const std::string_view name(letters, length);
  for (int i = 0; i <= static_cast<int>(Kind::kJoin); ++i) {
    if (name_of(static_cast<Kind>(i)) == name) return static_cast<Kind>(i);
  }
  throw std::logic_error("an unknown kind of collective");
}

std::string utf8(py::handle text) {
  if (PyUnicode_IS_COMPACT_ASCII(text.ptr())) return text.cast<std::string>();
  PyObject* encoded = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace");
  if (encoded == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::bytes>(encoded);
}

// The user's own arguments arrive unconverted, so that a wrong one is refused in the user's terms.
class UserArguments {
 public:
  UserArguments(const Engine& engine, Request& request) : engine_(engine), request_(request) {}

  void set_name(py::handle name) const {
    if (!PyUnicode_Check(name.ptr())) refuse("name", name, "a string, or None");
    request_.name = utf8(name);
  }

  template <class Number>
  Number number(const char* what, py::handle value) const {
    try {
      return value.cast<Number>();
    } catch (const py::cast_error&) {
      refuse(what, value, std::is_integral_v<Number> ? "a rank" : "a number");
    }
  }

 private:
  [[noreturn]] void refuse(const char* what, py::handle value, const char* mend) const {
    const std::string problem =
        std::string(what) + " is " + std::string(py::repr(value)) + ". Pass " + mend + ".";
    throw py::type_error(engine_.rank_context().explain(request_.signature.kind, problem));
  }

  const Engine& engine_;
  Request& request_;
};

// A blocking call needs neither a Python object for its work nor the progress thread, and each of
// those costs about as much as a small allreduce.
template <bool kBlocking, bool kBare>
struct Submit {
  static constexpr std::array kParameters{"kind",     "inputs",    "outputs",   "name",   "op",
                                          "prescale", "postscale", "root",      "splits", "grouped",
                                          "joinable", "summons",   "exclusive", "error",  "flat",
                                          "ordered",  "in_parts"};

  static py::object call(py::handle self,
                         const std::array<py::handle, kParameters.size()>& values) {
    const auto& [kind, inputs, outputs, name, op, prescale, postscale, root, splits, grouped,
                 joinable, summons, exclusive, error, flat, ordered, in_parts] = values;
    auto& engine = unwrap<Engine>(self);
    auto request = std::make_shared<Request>();
    Signature& signature = request->signature;
    signature.kind = kind_named(kind);
    const UserArguments user(engine, *request);
    if (is_given(name)) user.set_name(name);
    if (op) signature.op = op.is_none() ? Op::kAverage : static_cast<Op>(op.cast<int>());
    if (prescale) signature.prescale = user.number<double>("prescale_factor", prescale);
    if (postscale) signature.postscale = user.number<double>("postscale_factor", postscale);
    if (root) signature.root = user.number<int>("root_rank", root);
    if (is_given(splits)) {
      for (const py::handle split : splits) request->splits.push_back(split.cast<std::int64_t>());
    }
    request->grouped = grouped.ptr() == Py_True;
    request->ordered = ordered.ptr() == Py_True;
    signature.joinable = joinable.ptr() == Py_True;
    signature.summons = summons.ptr() == Py_True;
    if (is_given(error)) {
      const auto [cause, text] = error.cast<std::pair<std::string, py::str>>();
      signature.error_cause = cause;
      signature.error = utf8(text);
    }
    if (!inputs || !(kBare || (is_list(inputs) && (!is_given(outputs) || is_list(outputs))))) {
      throw std::logic_error("tensors that are not in a list");
    }
    const py::handle into = is_given(outputs) ? outputs : py::handle();
    const Manner manner{kBlocking, kBare, exclusive.ptr() == Py_True, flat.ptr() == Py_True,
                        in_parts.ptr() == Py_True};
    if constexpr (kBlocking) return Work(engine, std::move(request), inputs, into, manner).run();
    auto work = std::make_unique<Work>(engine, request, inputs, into, manner);
    const Span span("start ", *request);
    if (!manner.exclusive || !engine.may_linger()) engine.progress_in_background();
    return py::cast(std::move(work));
  }
};

struct Wait {
  static constexpr std::array<const char*, 0> kParameters{};

  static py::object call(py::handle self, std::span<const py::handle> /*values*/) {
    return unwrap<Work>(self).wait();
  }
};

// The engine's own rules, for use before there is a tensor.
void check_adasum(const std::vector<int>& members, int rank, bool is_global, int adasum_hosts) {
  Request request;
  request.signature.kind = Kind::kAllreduce;
  request.signature.op = Op::kAdasum;
  request.signature.tensors.push_back({.dtype = DType::kFloat32, .shape = {}, .on_device = true});
  check_arguments(request, {members, rank, is_global, adasum_hosts});
}

// Those of the set's summonses that any of `ranks` has issued.
py::list summonses_from(const Engine& engine, const std::vector<int>& ranks) {
  py::list names;
  for (const auto& [name, issuers] : engine.protocol().summonses()) {
    if (std::ranges::find_first_of(issuers, ranks) != issuers.end()) names.append(name);
  }
  return names;
}

py::dict counters(const Engine& engine) {
  const auto [data_bytes, butterfly, direct_transfers] = engine.protocol().counters();
  return py::dict("data_bytes"_a = data_bytes, "round_messages"_a = butterfly.messages,
                  "round_bytes"_a = butterfly.bytes, "direct_transfers"_a = direct_transfers,
                  "inline_requests"_a = engine.protocol().inline_requests(),
                  "plain_tensors"_a = Tensor::plain_count());
}

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<Work> work(module, "Work");
  FastCall<Wait>::define(work, "wait");
  work.def("done", &Work::done).def("then", [](const py::object& self, const py::object& callback) {
    const py::object bound = py::module_::import("functools").attr("partial")(callback, self);
    self.cast<const Work&>().then(bound);
  });

  py::class_<Engine, std::shared_ptr<Engine>> engine(module, "Engine");
  engine.def_property_readonly("rank", &Engine::rank)
      .def_property_readonly("size", &Engine::size)
      .def_property_readonly("counters", counters)
      .def_property_readonly("global_rank",
                             [](const Engine& self) { return self.rank_context().rank; })
      .def("summonses_from", summonses_from)
      .def("set_timeout", [](Engine& self, double seconds) { self.set_timeout(Seconds(seconds)); })
      .def("pair_with", [](Engine& self, int peer) { return self.pairs().with(peer); })
      .def("is_offered", [](Engine& self, const std::string& name) {
        bool is_offered = false;
        without_gil([&] { is_offered = self.is_offered(name); });
        return is_offered;
      });
  FastCall<Submit</*kBlocking=*/false, /*kBare=*/false>>::define(engine, "submit");
  FastCall<Submit</*kBlocking=*/false, /*kBare=*/true>>::define(engine, "submit_one");
  FastCall<Submit</*kBlocking=*/true, /*kBare=*/false>>::define(engine, "run");
  FastCall<Submit</*kBlocking=*/true, /*kBare=*/true>>::define(engine, "run_one");

  module.def("find_adapters_with", Adapter::find_with);
  module.def("begin_spans_with", Span::begin_with);
  module.def("while_waiting", Work::while_waiting);
  module.def("await_callbacks", [](double seconds) { Callbacks::await_all(Seconds(seconds)); });
  module.def("check_adasum", check_adasum);
}

}  // namespace hvd
