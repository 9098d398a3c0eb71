#include "request/request.h"

#include <utility>

#include "common/text.h"

namespace hvd {

void Request::when_done(std::function<void()> callback) {
  {
    const std::scoped_lock lock(mutex_);
    if (!done) return callbacks_.push_back(std::move(callback));
  }
  callback();
}

void Request::complete() {
  std::unique_lock lock(mutex_);
  const auto callbacks = std::exchange(callbacks_, {});
  done.store(true, std::memory_order_release);
  lock.unlock();
  for (const auto& callback : callbacks) callback();
}

std::string label(std::string_view name, Kind kind) {
  return name.starts_with(kUnnamed) ? std::string(name_of(kind)) + "." + escaped(name)
                                    : escaped(name);
}

}  // namespace hvd
