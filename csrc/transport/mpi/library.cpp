#include "transport/mpi/library.h"

#include <dlfcn.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <mutex>

#include "common/errors.h"

namespace hvd::mpi {
namespace {

using Status = std::array<std::uint64_t, 8>;  // roomier than any ABI's

struct Library {
  int (*isend)(const void*, int, Handle, int, int, Handle, Handle*) = nullptr;
  int (*irecv)(void*, int, Handle, int, int, Handle, Handle*) = nullptr;
  int (*improbe)(int, int, Handle, int*, Handle*, void*) = nullptr;
  int (*imrecv)(void*, int, Handle, Handle*, Handle*) = nullptr;
  int (*test)(Handle*, int*, void*) = nullptr;
  int (*cancel)(Handle*) = nullptr;
  int (*error_string)(int, char*, int*) = nullptr;
  int (*finalized)(int*) = nullptr;
  int (*finalize)() = nullptr;
  int (*abort)(Handle, int) = nullptr;
  Handle world = 0;
  Handle byte = 0;
  int any_source = 0;
  int highest_tag = INT_MAX;
  bool thread_safe = true;
};

Library library;
std::mutex serializer;

template <class Function>
void find(void* module, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(module, name));
  if (function == nullptr) throw Failure(std::string("init: the MPI library has no ") + name);
}

template <class Function, class... Arguments>
void call(const char* name, Function function, Arguments... arguments) {
  std::unique_lock lock(serializer, std::defer_lock);
  if (!library.thread_safe) lock.lock();
  const int code = function(arguments...);
  if (code == 0) return;
  std::array<char, 8192> text{};
  int length = 0;
  library.error_string(code, text.data(), &length);
  throw Failure(std::string(name) + " failed: " + text.data());
}

int count_of(std::size_t bytes) {
  if (bytes > INT_MAX)
    throw Failure("a message of " + std::to_string(bytes) + " bytes is too long");
  return static_cast<int>(bytes);
}

}  // namespace

void bind(const Binding& binding) {
  void* module = dlopen(binding.extension.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (module == nullptr) throw Failure("init: " + binding.extension + " is not loaded");
  find(module, "MPI_Isend", library.isend);
  find(module, "MPI_Irecv", library.irecv);
  find(module, "MPI_Improbe", library.improbe);
  find(module, "MPI_Imrecv", library.imrecv);
  find(module, "MPI_Test", library.test);
  find(module, "MPI_Cancel", library.cancel);
  find(module, "MPI_Error_string", library.error_string);
  find(module, "MPI_Finalize", library.finalize);
  find(module, "MPI_Abort", library.abort);
  find(module, "MPI_Finalized", library.finalized);
  library.world = binding.world;
  library.byte = binding.byte;
  library.any_source = binding.any_source;
  library.highest_tag = binding.highest_tag;
  library.thread_safe = binding.thread_safe;
}

int highest_tag() { return library.highest_tag; }

Handle isend(Handle comm, int peer, int tag, ByteView data) {
  Handle request = 0;
  call("MPI_Isend", library.isend, data.data(), count_of(data.size()), library.byte, peer, tag,
       comm, &request);
  return request;
}

Handle irecv(Handle comm, int peer, int tag, ByteSpan data) {
  Handle request = 0;
  call("MPI_Irecv", library.irecv, data.data(), count_of(data.size()), library.byte, peer, tag,
       comm, &request);
  return request;
}

// Not MPI_Irecv from MPI_ANY_SOURCE: in MPICH 5.0 over UCX, that swallows a message from another
// host that came before it was posted.
std::optional<Handle> irecv_arrived(Handle comm, int tag, ByteSpan data) {
  int found = 0;
  Handle message = 0, request = 0;
  Status status;
  call("MPI_Improbe", library.improbe, library.any_source, tag, comm, &found, &message,
       status.data());
  if (found == 0) return std::nullopt;
  call("MPI_Imrecv", library.imrecv, data.data(), count_of(data.size()), library.byte, &message,
       &request);
  return request;
}

bool test(Handle& request) {
  int done = 0;
  Status status;
  call("MPI_Test", library.test, &request, &done, status.data());
  return done != 0;
}

void cancel(Handle& request) { call("MPI_Cancel", library.cancel, &request); }

bool running() {
  int finalized = 1;
  if (library.finalized != nullptr) library.finalized(&finalized);
  return finalized == 0;
}

void finalize() { library.finalize(); }

void abort(int status) {
  library.abort(library.world, status);
  std::_Exit(status);
}

}  // namespace hvd::mpi
