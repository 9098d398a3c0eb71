#include "transport/mpi/transport.h"

#include <dlfcn.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <mutex>

#include "common/errors.h"
#include "common/fork.h"

namespace hvd::mpi {
namespace {

struct alignas(std::uint64_t) Status : std::array<int, 16> {};  // roomier than any ABI's

struct Library {
  int (*isend)(const void*, int, Handle, int, int, Handle, Handle*) = nullptr;
  int (*irecv)(void*, int, Handle, int, int, Handle, Handle*) = nullptr;
  int (*iprobe)(int, int, Handle, int*, void*) = nullptr;
  int (*test)(Handle*, int*, void*) = nullptr;
  int (*cancel)(Handle*) = nullptr;
  int (*error_string)(int, char*, int*) = nullptr;
  int (*finalized)(int*) = nullptr;
  int (*finalize)() = nullptr;
  int (*abort)(Handle, int) = nullptr;
};

Library library;
Binding bound{};
std::mutex serializer;

// The program's own symbols come first, as they do for mpi4py, so that a preloaded profiler sees
// these calls. But not if they lead to another MPI, which was loaded later.
template <class Function>
void find(void* module, const char* name, Function& function) {
  const std::string wrapped = std::string("P") + name;
  const void* beneath = dlsym(RTLD_DEFAULT, wrapped.c_str());
  const bool is_same_mpi = beneath == nullptr || beneath == dlsym(module, wrapped.c_str());
  void* global = is_same_mpi ? dlsym(RTLD_DEFAULT, name) : nullptr;
  function = reinterpret_cast<Function>(global != nullptr ? global : dlsym(module, name));
  if (function == nullptr) throw Failure(std::string("init: the MPI library has no ") + name);
}

template <class Function, class... Arguments>
void call(const char* name, Function function, Arguments... arguments) {
  std::unique_lock lock(serializer, std::defer_lock);
  if (!bound.thread_safe) lock.lock();
  const int code = function(arguments...);
  if (code == 0) return;
  std::array<char, 8192> text{};
  int length = 0;
  library.error_string(code, text.data(), &length);
  throw Failure(
      ErrorKind::kPeerLost,
      std::string(name) + " failed: " + text.data() +
          "\nThis rank is cut off from the others. Check the network, and start the job again.");
}

int count_of(std::size_t bytes) {
  if (bytes > INT_MAX)
    throw Failure("a message of " + std::to_string(bytes) + " bytes is too long");
  return static_cast<int>(bytes);
}

bool running() {
  int finalized = 1;
  library.finalized(&finalized);
  return finalized == 0;
}

class MpiTransport final : public Transport {
 public:
  MpiTransport(Handle comm, int rank, int size) : Transport(rank, size), comm_(comm) {}

  int highest_channel() const override { return bound.highest_tag; }

  Token send(int channel, int peer, ByteView data) override {
    Handle request = 0;
    call("MPI_Isend", library.isend, data.data(), count_of(data.size()), bound.byte, peer, channel,
         comm_, &request);
    return request;
  }

  Token receive(int channel, int peer, ByteSpan data) override {
    Handle request = 0;
    call("MPI_Irecv", library.irecv, data.data(), count_of(data.size()), bound.byte, peer, channel,
         comm_, &request);
    return request;
  }

  // Not MPI_Irecv from MPI_ANY_SOURCE: in MPICH 5.0 over UCX, that swallows a message from another
  // host that came before it was posted. Nor MPI_Improbe, which some fabrics lack.
  std::optional<Token> receive_from_any(int channel, ByteSpan data) override {
    int found = 0;
    Status status;
    call("MPI_Iprobe", library.iprobe, bound.any_source, channel, comm_, &found, status.data());
    if (found == 0) return std::nullopt;
    return receive(channel, status[bound.source_field], data);
  }

  bool test(Token& transfer) override {
    int done = 0;
    Status status;
    call("MPI_Test", library.test, &transfer, &done, status.data());
    return done != 0;
  }

  bool abandon(Token& transfer, bool may_cancel) override {
    if (may_cancel) call("MPI_Cancel", library.cancel, &transfer);  // a send cannot be taken back
    return test(transfer);
  }

  bool is_open() const override { return running(); }

  void abort(int status) override { library.abort(bound.world, status); }

 private:
  Handle comm_;
};

}  // namespace

void bind(const Binding& binding) {
  void* module = dlopen(binding.extension.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (module == nullptr) throw Failure("init: " + binding.extension + " is not loaded");
  find(module, "MPI_Isend", library.isend);
  find(module, "MPI_Irecv", library.irecv);
  find(module, "MPI_Iprobe", library.iprobe);
  find(module, "MPI_Test", library.test);
  find(module, "MPI_Cancel", library.cancel);
  find(module, "MPI_Error_string", library.error_string);
  find(module, "MPI_Finalize", library.finalize);
  find(module, "MPI_Abort", library.abort);
  find(module, "MPI_Finalized", library.finalized);
  bound = binding;
}

std::shared_ptr<Transport> open_transport(Handle comm, int rank, int size) {
  return std::make_shared<MpiTransport>(comm, rank, size);
}

void finalize_at_exit() {
  std::atexit([] {
    if (!is_forked_child() && running()) library.finalize();
  });
}

}  // namespace hvd::mpi
