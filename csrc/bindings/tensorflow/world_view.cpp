#include "bindings/tensorflow/world_view.h"

#include <mutex>

#include "common/text.h"

namespace hvd::tf {
namespace {

struct Published {
  std::mutex mutex;
  std::shared_ptr<const WorldView> world;
};

// Never destroyed, since TensorFlow's threads may outlive static objects.
Published& published() {
  static auto* const instance = new Published;
  return *instance;
}

Error bad_argument(std::string_view operation, int rank, const std::string& problem) {
  return {Code::kInvalidArgument, explain(operation, rank, problem)};
}

}  // namespace

const ProcessSet& WorldView::process_set(int id, std::string_view operation) const {
  const auto found = process_sets.find(id);
  if (found != process_sets.end()) return found->second;
  throw bad_argument(operation, rank,
                     "no process set has the id " + std::to_string(id) +
                         ". Pass the set to init or add_process_set first.");
}

Engine& WorldView::engine(int id, std::string_view operation) const {
  if (const auto& found = process_set(id, operation).engine) return *found;
  throw bad_argument(operation, rank,
                     "this rank is not a member of process set " + std::to_string(id) +
                         ". Check included() before the call.");
}

void publish(std::shared_ptr<const WorldView> world) {
  const std::scoped_lock lock(published().mutex);
  published().world.swap(world);
}

std::shared_ptr<const WorldView> current_world(std::string_view operation) {
  const std::scoped_lock lock(published().mutex);
  if (published().world) return published().world;
  throw Error(
      Code::kFailedPrecondition,
      std::string(operation) + ": Horovod has not been initialized; call hvd.init() first.");
}

}  // namespace hvd::tf
