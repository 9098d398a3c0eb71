// The few MPI functions that the core uses, found at run time in whatever library mpi4py loaded.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/bytes.h"

namespace hvd::mpi {

// An int in MPICH's ABI and a pointer in Open MPI's. Either travels in one register, and either
// fits where a request is stored.
using Handle = std::uintptr_t;

struct Binding {
  std::string extension;  // the path of mpi4py's extension module, which is already loaded
  Handle world;
  Handle byte;
  int any_source;
  int highest_tag;
  bool thread_safe;  // if not, calls are serialised here: none of them blocks
};

void bind(const Binding& binding);

int highest_tag();

// These throw Failure. A message holds less than 2 GiB.
Handle isend(Handle comm, int peer, int tag, ByteView data);
Handle irecv(Handle comm, int peer, int tag, ByteSpan data);
// From any rank, if a message is there.
std::optional<Handle> irecv_arrived(Handle comm, int tag, ByteSpan data);
bool test(Handle& request);
void cancel(Handle& request);

// Whether MPI is bound and not yet finalised.
bool running();
void finalize();
[[noreturn]] void abort(int status);

}  // namespace hvd::mpi
