// Engine.submit: the one way from Python to the engine.
#include "engine/engine.h"

#include <pybind11/stl.h>

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "bindings/python/adapter.h"
#include "bindings/python/bindings.h"
#include "bindings/python/work.h"

namespace py = pybind11;
using namespace py::literals;

namespace hvd {
namespace {

Kind kind_named(std::string_view name) {
  for (int i = 0; i <= static_cast<int>(Kind::kJoin); ++i) {
    if (name_of(static_cast<Kind>(i)) == name) return static_cast<Kind>(i);
  }
  throw std::logic_error("an unknown kind of collective");
}

std::string utf8(py::handle text) {
  PyObject* encoded = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace");
  if (encoded == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::bytes>(encoded);
}

// The user's own arguments arrive unconverted, so that a wrong one is refused in the user's terms.
class Options {
 public:
  Options(const Engine& engine, Request& request) : engine_(engine), request_(request) {}

  void set_name(py::handle name) const {
    if (name.is_none()) return;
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
template <bool kBlocking>
py::object submit(Engine& engine, std::string_view kind, const py::list& inputs, py::handle outputs,
                  py::handle name, int op, py::handle prescale, py::handle postscale,
                  py::handle root, py::handle splits, bool grouped, bool joinable,
                  py::handle error) {
  auto request = std::make_shared<Request>();
  Signature& signature = request->signature;
  signature.kind = kind_named(kind);
  const Options options(engine, *request);
  options.set_name(name);
  signature.op = static_cast<Op>(op);
  signature.prescale = options.number<double>("prescale_factor", prescale);
  signature.postscale = options.number<double>("postscale_factor", postscale);
  signature.root = options.number<int>("root_rank", root);
  signature.joinable = joinable;
  request->grouped = grouped;
  if (!splits.is_none()) request->splits = splits.cast<std::vector<std::int64_t>>();
  if (!error.is_none()) {
    const auto [cause, text] = error.cast<std::pair<std::string, py::str>>();
    signature.error_cause = cause;
    signature.error = utf8(text);
  }
  Operands operands(engine, *request, inputs, outputs);
  if constexpr (kBlocking) return Work(engine, std::move(request), std::move(operands)).wait();
  auto work = std::make_unique<Work>(engine, std::move(request), std::move(operands));
  engine.progress_in_background();
  return py::cast(std::move(work));
}

// The engine's own rules, for use before there is a tensor.
void check_adasum(const std::vector<int>& members, int rank, bool is_global) {
  Request request;
  request.signature.kind = Kind::kAllreduce;
  request.signature.op = Op::kAdasum;
  check_arguments(request, {members, rank, is_global});
}

py::dict counters(const Engine& engine) {
  const auto [data_bytes, butterfly, direct_reads] = engine.protocol().counters();
  return py::dict("data_bytes"_a = data_bytes, "round_messages"_a = butterfly.messages,
                  "round_bytes"_a = butterfly.bytes, "direct_reads"_a = direct_reads,
                  "plain_tensors"_a = Tensor::plain_count());
}

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<Work>(module, "Work")
      .def("done", &Work::done)
      .def("wait", &Work::wait)
      .def("then", [](const py::object& self, const py::object& callback) {
        const py::object bound = py::module_::import("functools").attr("partial")(callback, self);
        self.cast<const Work&>().then(bound);
      });

  py::class_<Engine, std::shared_ptr<Engine>> engine(module, "Engine");
  engine.def_property_readonly("rank", &Engine::rank)
      .def_property_readonly("size", &Engine::size)
      .def_property_readonly("counters", counters);
  for (const auto& [name, function] :
       {std::pair("submit", &submit<false>), std::pair("run", &submit<true>)}) {
    engine.def(name, function, "kind"_a, "inputs"_a, "outputs"_a = py::none(),
               "name"_a = py::none(), "op"_a = static_cast<int>(Op::kSum), "prescale"_a = 1.0,
               "postscale"_a = 1.0, "root"_a = 0, "splits"_a = py::none(), "grouped"_a = false,
               "joinable"_a = false, "error"_a = py::none());
  }

  module.def("find_adapters_with", Adapter::find_with);
  module.def("check_adasum", check_adasum);
}

}  // namespace hvd
