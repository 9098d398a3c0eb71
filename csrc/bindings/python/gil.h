#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <exception>

namespace hvd {

// Runs `work` without the GIL. pybind11's guard would retake it in a destructor, where the
// unwinding described below ends the process.
template <class Function>
void without_gil(Function work) {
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

// For a thread that has nobody to raise to. Needs the GIL.
inline void call_unraisably(pybind11::handle callback) {
  PyObject* result = PyObject_CallNoArgs(callback.ptr());
  if (result == nullptr) PyErr_WriteUnraisable(callback.ptr());
  Py_XDECREF(result);
}

}  // namespace hvd
