#include "bindings/tensorflow/courier.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "common/fork.h"

namespace hvd::tf {

struct Courier::Queue {
  // Waiting for the oldest call completes whichever others are ready meanwhile.
  void serve() {
    while (const std::shared_ptr<Call> call = take()) call->wait(*engine);
  }

  std::shared_ptr<Call> take() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return closed || !calls.empty(); });
    if (calls.empty()) return nullptr;
    std::shared_ptr<Call> call = std::move(calls.front());
    calls.pop_front();
    return call;
  }

  std::shared_ptr<Engine> engine;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::shared_ptr<Call>> calls;
  bool started = false, closed = false;
};

Courier::Courier(std::shared_ptr<Engine> engine) : queue_(std::make_shared<Queue>()) {
  queue_->engine = std::move(engine);
}

Courier::~Courier() {
  if (is_forked_child()) return;
  const std::scoped_lock lock(queue_->mutex);
  queue_->closed = true;
  queue_->changed.notify_one();
}

Engine& Courier::engine() const { return *queue_->engine; }

void Courier::see_through(std::shared_ptr<Call> call) {
  std::unique_lock lock(queue_->mutex);
  // Detached, because an answer can run the rest of the graph, and so end this object, right there.
  if (!queue_->started) std::thread([queue = queue_] { queue->serve(); }).detach();
  queue_->started = true;
  queue_->calls.push_back(std::move(call));
  lock.unlock();
  queue_->changed.notify_one();
}

}  // namespace hvd::tf
