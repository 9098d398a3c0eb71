#include "bindings/tensorflow/job.h"

#include <mutex>

#include "common/text.h"

namespace hvd::tf {
namespace {

struct Published {
  std::mutex mutex;
  std::shared_ptr<const Job> job;
};

// Never destroyed, since TensorFlow's threads may outlive static objects.
Published& published() {
  static auto* const instance = new Published;
  return *instance;
}

Error refusal(std::string_view operation, int rank, const std::string& problem) {
  return {Code::kInvalidArgument, explain(operation, rank, problem)};
}

}  // namespace

const ProcessSet& Job::process_set(int id, std::string_view operation) const {
  const auto found = process_sets.find(id);
  if (found != process_sets.end()) return found->second;
  throw refusal(operation, rank,
                "no process set has the id " + std::to_string(id) +
                    ". Pass the set to init or add_process_set first.");
}

Courier& Job::courier(int id, std::string_view operation) const {
  if (const auto& found = process_set(id, operation).courier) return *found;
  throw refusal(operation, rank,
                "this rank is not a member of process set " + std::to_string(id) +
                    ". Check included() before the call.");
}

void publish(std::shared_ptr<const Job> job) {
  const std::scoped_lock lock(published().mutex);
  published().job.swap(job);
}

std::shared_ptr<const Job> current_job(std::string_view operation) {
  const std::scoped_lock lock(published().mutex);
  if (published().job) return published().job;
  throw Error(
      Code::kFailedPrecondition,
      std::string(operation) + ": Horovod has not been initialized; call hvd.init() first.");
}

}  // namespace hvd::tf
