#include "bindings/python/work.h"

#include <pybind11/stl.h>

#include <chrono>
#include <deque>
#include <utility>

#include "bindings/python/callbacks.h"
#include "bindings/python/gil.h"
#include "bindings/python/span.h"

namespace py = pybind11;

namespace hvd {
namespace {

bool memory_is_in_use(const Request& request) { return !request.done || request.abandoned; }

// The operands of requests that Python dropped early. An engine's thread never takes the GIL, so it
// is later submissions that release them. Guarded by the GIL, and never destroyed.
class Orphans {
 public:
  static Orphans& instance() {
    static auto* const orphans = new Orphans;
    return *orphans;
  }

  void adopt(RequestPtr request, Operands operands) {
    kept_.push_back({std::move(request), std::move(operands)});
  }

  std::size_t size() const { return kept_.size(); }

  void release_among_oldest(std::size_t count) {
    for (; count > 0 && !kept_.empty(); --count) {
      Orphan orphan = std::move(kept_.front());
      kept_.pop_front();
      if (memory_is_in_use(*orphan.request)) kept_.push_back(std::move(orphan));
    }
  }

 private:
  struct Orphan {
    RequestPtr request;
    Operands operands;
  };

  std::deque<Orphan> kept_;
};

// Sooner, and a usual wait for a slower rank runs Python; later, and so does a summons in another
// set.
constexpr std::chrono::milliseconds kLongWait(40);

py::handle waiting_callback;  // guarded by the GIL

}  // namespace

Work::Work(Engine& engine, RequestPtr request, py::handle inputs, py::handle outputs, Manner manner)
    : engine_(engine.shared_from_this()),
      request_(std::move(request)),
      operands_(engine, *request_, inputs, outputs, manner) {
  Orphans::instance().release_among_oldest(2);  // keeps ahead of adoptions at a constant cost
  request_->will_be_awaited = true;
  engine_->submit(request_);
}

Work::~Work() {
  if (!memory_is_in_use(*request_)) return;
  Orphans::instance().adopt(request_, std::move(operands_));
  engine_->hurry();  // the other ranks still count on it
}

void Work::release_dropped() {
  Orphans& orphans = Orphans::instance();
  orphans.release_among_oldest(orphans.size());
}

bool Work::done() const {
  if (request_->done) return true;
  engine_->hurry();
  between_turns();  // a caller that polls in a loop is waiting too
  return false;
}

void Work::while_waiting(py::object callback) {
  std::exchange(waiting_callback, callback.release()).dec_ref();
}

void Work::between_turns() const {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  if (!waiting_callback || engine_->is_interrupted()) return;
  const Protocol& protocol = engine_->protocol();
  if (Clock::now() - request_->submitted >= kLongWait || !protocol.summonses().empty()) {
    waiting_callback(engine_->absent_from(*request_));
  }
}

void Work::await_success() const {
  if (!request_->done) without_gil([&] { engine_->wait(*request_, [this] { between_turns(); }); });
  if (const std::optional<Failure>& error = request_->error) throw Failure(*error);
}

py::object Work::run() const {
  const Span span("", *request_);
  await_success();
  return operands_.results(*request_);
}

py::object Work::wait() {
  const Span span("wait ", *request_);
  await_success();
  std::unique_lock lock(making_results_, std::try_to_lock);
  if (!lock) without_gil([&] { lock.lock(); });
  if (!results_) results_ = operands_.results(*request_);
  return results_;
}

void Work::then(py::object callback) const {
  Callbacks& callbacks = Callbacks::instance();
  request_->when_done([&callbacks, owned = callback.release()] { callbacks.post(owned); });
  engine_->progress_in_background();
}

}  // namespace hvd
