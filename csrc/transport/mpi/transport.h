// MPI as a transport. Its few functions are found at run time, in whatever library mpi4py loaded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "transport/transport.h"

namespace hvd::mpi {

// An int in MPICH's ABI and a pointer in Open MPI's. Either travels in one register, and either
// fits where a request is stored.
using Handle = std::uintptr_t;

struct Binding {
  std::string extension;  // the path of mpi4py's extension module, which is already loaded
  Handle world;
  Handle byte;
  int any_source;
  std::size_t source_field;  // where an MPI_Status has MPI_SOURCE, counted in ints
  int highest_tag;
  bool thread_safe;  // if not, calls are serialised here: none of them blocks
};

// Once for the process, before the rest.
void bind(const Binding& binding);

// A channel is a tag of `comm`. It therefore costs no blocking call to create, and none of MPI's
// limited supply of communicators.
std::shared_ptr<Transport> open_transport(Handle comm, int rank, int size);

// Exit handlers that are installed later run before this one.
void finalize_at_exit();

}  // namespace hvd::mpi
