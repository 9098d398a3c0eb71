#include "transport/tcp/watch.h"

#include <span>
#include <system_error>
#include <utility>

namespace hvd::tcp {
namespace {

using namespace std::chrono_literals;

// In this time the ranks finish the work that the lost one had done its part of, and the news of
// the true cause overtakes that of its effects. Longer would only delay a recovery.
constexpr auto kGrace = 250ms;

constexpr Watch::Loss kGoodbye{-1, 0};

void tell(const Socket& socket, const Watch::Loss& news) {
  try {
    socket.write(std::as_bytes(std::span(&news, 1)));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): a read will find it too
  }
}

}  // namespace

void Watch::add(int neighbour, Socket socket) {
  const std::scoped_lock lock(mutex_);
  if (is_confirmed_) tell(socket, loss_);
  neighbours_.push_back({neighbour, std::move(socket)});
}

void Watch::add_descriptors(std::vector<pollfd>& descriptors) {
  const std::scoped_lock lock(mutex_);
  for (const Neighbour& each : neighbours_)
    descriptors.push_back({each.socket.descriptor(), POLLIN, 0});
}

void Watch::listen() {
  const std::scoped_lock lock(mutex_);
  for (auto at = neighbours_.begin(); at != neighbours_.end();)
    at = hear(*at) ? std::next(at) : neighbours_.erase(at);
}

// Whether the neighbour is still there.
bool Watch::hear(Neighbour& neighbour) {
  const ByteSpan news = std::as_writable_bytes(std::span(&neighbour.news, 1));
  try {
    neighbour.bytes_read += neighbour.socket.read(news.subspan(neighbour.bytes_read));
  } catch (const std::system_error& error) {
    confirm({neighbour.rank, error.code().value()});
    return false;
  }
  if (neighbour.bytes_read < news.size()) return true;
  neighbour.bytes_read = 0;
  if (neighbour.news.rank == kGoodbye.rank) return false;
  confirm(neighbour.news);
  return true;
}

void Watch::suspect(Loss loss) {
  const std::scoped_lock lock(mutex_);
  if (!has_noticed_) note(loss);
}

std::optional<Watch::Loss> Watch::loss() {
  if (!has_noticed_) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  if (Clock::now() - noticed_ < kGrace) return std::nullopt;
  confirm(loss_);
  return loss_;
}

void Watch::say_goodbye() {
  const std::scoped_lock lock(mutex_);
  for (const Neighbour& each : neighbours_) tell(each.socket, kGoodbye);
}

void Watch::close() {
  const std::scoped_lock lock(mutex_);
  neighbours_.clear();
}

void Watch::note(Loss loss) {
  loss_ = loss;
  if (!has_noticed_.exchange(true)) noticed_ = Clock::now();
}

void Watch::confirm(Loss loss) {
  if (std::exchange(is_confirmed_, true)) return;
  note(loss);
  for (const Neighbour& each : neighbours_) tell(each.socket, loss);
}

}  // namespace hvd::tcp
