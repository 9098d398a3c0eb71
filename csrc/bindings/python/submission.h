// A request as Python holds it, together with the objects whose memory it uses.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <exception>
#include <memory>

#include "engine/engine.h"

namespace hvd {

// Keeps a request's memory alive.
struct Buffers {
  Buffers(pybind11::handle in = {}, pybind11::handle out = {})  // NOLINT(*-explicit-*)
      : inputs(pybind11::reinterpret_borrow<pybind11::object>(in)),
        outputs(pybind11::reinterpret_borrow<pybind11::object>(out)) {}

  pybind11::object inputs, outputs;
};

class Submission {
 public:
  // Submits the request. Unless `blocking`, it then makes progress in the background.
  Submission(Engine& engine, RequestPtr request, Buffers buffers, bool blocking);
  Submission(Submission&&) = default;
  ~Submission();

  Request& request() const { return *request_; }

  // Whether the request is done. If not, sees that it will be without a wait.
  bool poll() const;

  // Waits without the GIL, running Python's signal handlers meanwhile. Throws the request's
  // failure.
  void wait() const;

 private:
  std::shared_ptr<Engine> engine_;
  RequestPtr request_;
  Buffers buffers_;
};

// Runs `work` without the GIL. pybind11's guard would retake it in a destructor, where the
// unwinding described below ends the process.
template <class Work>
void without_gil(Work work) {
  PyThreadState* state = PyEval_SaveThread();
  try {
    try {
      work();
    } catch (const std::exception&) {
      PyEval_RestoreThread(state);
      throw;
    }
    PyEval_RestoreThread(state);
  } catch (...) {
    // At its exit, Python unwinds a daemon thread that asks for the GIL, with no C++ exception.
    // Our callers would then free Python objects without it, so the thread stays here.
    while (!std::current_exception()) pause();
    throw;
  }
}

}  // namespace hvd
