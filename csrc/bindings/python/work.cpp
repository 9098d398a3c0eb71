#include "bindings/python/work.h"

#include <pybind11/stl.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <utility>

#include "bindings/python/gil.h"
#include "common/fork.h"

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

// For the same reason, Python's callbacks have a thread of their own. It starts at the first, and
// sleeps while there is none to call. Never destroyed.
class CallbackThread {
 public:
  // These two need the GIL.
  static bool has_started() { return thread != nullptr; }
  static CallbackThread& instance() {
    if (thread == nullptr) {
      thread = new CallbackThread;
      const py::cpp_function serve([] { thread->serve(); });
      py::module_::import("threading")
          .attr("Thread")(py::arg("target") = serve, py::arg("name") = "hvd callbacks",
                          py::arg("daemon") = true)
          .attr("start")();
    }
    return *thread;
  }

  // Takes over a reference. For any thread, with or without the GIL.
  void post(py::handle callback) {
    const std::scoped_lock lock(mutex_);
    ready_.push_back(callback);
    posted_.notify_one();
  }

 private:
  [[noreturn]] void serve() {
    for (;;) {
      py::handle next;
      without_gil([&] {
        std::unique_lock lock(mutex_);
        posted_.wait(lock, [&] { return !ready_.empty(); });
        next = ready_.front();
        ready_.pop_front();
      });
      call_unraisably(next);
      next.dec_ref();
    }
  }

  static inline CallbackThread* thread = nullptr;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<py::handle> ready_;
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

void Work::after_callbacks(py::object callback) {
  if (CallbackThread::has_started() && !is_forked_child()) {
    CallbackThread::instance().post(callback.release());
  } else {
    callback();
  }
}

void Work::between_turns() const {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  if (!waiting_callback || engine_->is_interrupted()) return;
  const Protocol& protocol = engine_->protocol();
  if (Clock::now() - request_->submitted >= kLongWait || !protocol.summonses().empty()) {
    waiting_callback(protocol.absent_from(request_->name));
  }
}

void Work::await_success() const {
  if (!request_->done) without_gil([&] { engine_->wait(*request_, [this] { between_turns(); }); });
  if (const std::optional<Failure>& error = request_->error) throw Failure(*error);
}

py::object Work::run() const {
  await_success();
  return operands_.results(*request_);
}

py::object Work::wait() {
  await_success();
  std::unique_lock lock(making_results_, std::try_to_lock);
  if (!lock) without_gil([&] { lock.lock(); });
  if (!results_) results_ = operands_.results(*request_);
  return results_;
}

void Work::then(py::object callback) const {
  CallbackThread& thread = CallbackThread::instance();
  request_->when_done([&thread, owned = callback.release()] { thread.post(owned); });
  engine_->hurry();
}

}  // namespace hvd
