#include "bindings/python/submission.h"

#include <deque>
#include <utility>

namespace py = pybind11;

namespace hvd {
namespace {

bool memory_is_in_use(const Request& request) { return !request.done || request.abandoned; }

// The buffers of requests that Python dropped early. An engine's thread never takes the GIL, so it
// is later submissions that release them. Guarded by the GIL, and never destroyed.
class Orphans {
 public:
  static Orphans& instance() {
    static auto* const orphans = new Orphans;
    return *orphans;
  }

  void adopt(RequestPtr request, Buffers buffers) {
    kept_.push_back({std::move(request), std::move(buffers)});
  }

  // Looks at the oldest two, which keeps ahead of adoptions at a constant cost.
  void release_some() {
    for (int i = 0; i < 2 && !kept_.empty(); ++i) {
      Orphan orphan = std::move(kept_.front());
      kept_.pop_front();
      if (memory_is_in_use(*orphan.request)) kept_.push_back(std::move(orphan));
    }
  }

 private:
  struct Orphan {
    RequestPtr request;
    Buffers buffers;
  };

  std::deque<Orphan> kept_;
};

void run_signal_handlers() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace

Submission::Submission(Engine& engine, RequestPtr request, Buffers buffers, bool blocking)
    : engine_(engine.shared_from_this()),
      request_(std::move(request)),
      buffers_(std::move(buffers)) {
  Orphans::instance().release_some();
  request_->will_be_awaited = true;
  engine_->submit(request_);
  if (!blocking) engine_->progress_in_background();
}

Submission::~Submission() {
  if (request_ == nullptr || !memory_is_in_use(*request_)) return;
  Orphans::instance().adopt(request_, std::move(buffers_));
  engine_->hurry();  // the other ranks still count on it
}

bool Submission::poll() const {
  if (request_->done) return true;
  engine_->hurry();
  return false;
}

void Submission::wait() const {
  static const Interrupt interrupt = run_signal_handlers;
  if (!request_->done) without_gil([&] { engine_->wait(*request_, interrupt); });
  if (!request_->error.empty()) throw Failure(request_->error);
}

}  // namespace hvd
