// transport/mpi_library.h among threads. A rank's `comm` is its own number.
//
// A long send completes only when it is received, and its memory is read only then. That is the
// least that MPI promises, so a buffer that is reused or freed too early shows.
#include <algorithm>
#include <climits>
#include <list>
#include <mutex>

#include "tests.h"
#include "transport/mpi/library.h"

namespace hvd::mpi {
namespace {

constexpr std::size_t kEagerBytes = 256;

struct Envelope {
  int from, to, tag;
  bool operator==(const Envelope&) const = default;
};
struct Send {
  Envelope envelope;
  ByteView data;
  Bytes copy;
  bool* done;
};
struct Receive {
  Envelope envelope;
  ByteSpan data;
  bool* done;
};

std::mutex mutex;
std::list<Send> sends;
std::list<Receive> receives;
std::list<bool> flags;  // what request handles point to

bool* new_flag(bool done) { return &flags.emplace_back(done); }

void deliver(std::list<Send>::iterator send, ByteSpan into) {
  tests::check(send->data.size() <= into.size());
  std::ranges::copy(send->data, into.begin());
  *send->done = true;
  sends.erase(send);
}

}  // namespace

int highest_tag() { return INT_MAX; }

Handle isend(Handle comm, int peer, int tag, ByteView data) {
  const std::scoped_lock lock(mutex);
  const Envelope envelope{static_cast<int>(comm), peer, tag};
  bool* const done = new_flag(data.size() <= kEagerBytes);
  Send& send = sends.emplace_back(Send{envelope, data, {}, done});
  if (*done) send.data = send.copy = Bytes(data.begin(), data.end());
  const auto receive = std::ranges::find(receives, envelope, &Receive::envelope);
  if (receive != receives.end()) {
    deliver(std::prev(sends.end()), receive->data);
    *receive->done = true;
    receives.erase(receive);
  }
  return reinterpret_cast<Handle>(done);
}

Handle irecv(Handle comm, int peer, int tag, ByteSpan data) {
  const std::scoped_lock lock(mutex);
  const Envelope envelope{peer, static_cast<int>(comm), tag};
  const auto send = std::ranges::find(sends, envelope, &Send::envelope);
  bool* const done = new_flag(send != sends.end());
  if (*done) {
    deliver(send, data);
  } else {
    receives.push_back({envelope, data, done});
  }
  return reinterpret_cast<Handle>(done);
}

std::optional<Handle> irecv_arrived(Handle comm, int tag, ByteSpan data) {
  const std::scoped_lock lock(mutex);
  const auto send = std::ranges::find_if(sends, [&](const Send& candidate) {
    return candidate.envelope == Envelope{candidate.envelope.from, static_cast<int>(comm), tag};
  });
  if (send == sends.end()) return std::nullopt;
  deliver(send, data);
  return reinterpret_cast<Handle>(new_flag(true));
}

bool test(Handle& request) {
  const std::scoped_lock lock(mutex);
  return *reinterpret_cast<bool*>(request);
}

void cancel(Handle& request) {
  const std::scoped_lock lock(mutex);
  auto* const done = reinterpret_cast<bool*>(request);
  receives.remove_if([&](const Receive& receive) { return receive.done == done; });
  *done = true;
}

// Ends a job, so that the next starts with nothing in flight.
void finalize() {
  const std::scoped_lock lock(mutex);
  tests::check(receives.empty());
  sends.clear();
  flags.clear();
}

}  // namespace hvd::mpi
