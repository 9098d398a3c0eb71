#include "bindings/python/callbacks.h"

#include "bindings/python/gil.h"
#include "common/fork.h"

namespace py = pybind11;

namespace hvd {
namespace {

// Shorter, and ordinary callbacks lose their order; longer, and those that wait for others crawl.
constexpr std::chrono::milliseconds kLongCallback(50);

Callbacks* started = nullptr;

}  // namespace

Callbacks& Callbacks::instance() {
  if (started == nullptr) {
    started = new Callbacks;
    started->add_thread();
  }
  return *started;
}

void Callbacks::await_all(Seconds patience) {
  if (started == nullptr || is_forked_child()) return;
  Callbacks& self = *started;
  without_gil([&] {
    std::unique_lock lock(self.mutex_);
    self.ended_.wait_for(lock, patience, [&] { return self.ready_.empty() && self.running_ == 0; });
  });
}

void Callbacks::post(py::handle callback) {
  const std::scoped_lock lock(mutex_);
  ready_.push_back(callback);
  posted_.notify_one();
}

void Callbacks::add_thread() {
  ++spare_threads_;
  py::module_::import("threading")
      .attr("Thread")(py::arg("target") = py::cpp_function([this] { serve(); }),
                      py::arg("name") = "hvd callbacks", py::arg("daemon") = true)
      .attr("start")();
}

void Callbacks::serve() {
  for (;;) {
    py::handle next;
    without_gil([&] { next = take_next(); });
    if (--spare_threads_ == 0) call_unraisably(py::cpp_function([this] { add_thread(); }));
    call_unraisably(next);
    next.dec_ref();
    ++spare_threads_;
    const std::scoped_lock lock(mutex_);
    --running_;
    ended_.notify_all();
  }
}

py::handle Callbacks::take_next() {
  std::unique_lock lock(mutex_);
  while (ready_.empty() || (running_ > 0 && Clock::now() < last_start_ + kLongCallback)) {
    if (ready_.empty()) {
      posted_.wait(lock);
    } else {
      posted_.wait_until(lock, last_start_ + kLongCallback);
    }
  }
  const py::handle next = ready_.front();
  ready_.pop_front();
  ++running_;
  last_start_ = Clock::now();
  if (!ready_.empty()) posted_.notify_one();
  return next;
}

}  // namespace hvd
