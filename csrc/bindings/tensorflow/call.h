// One run of a collective's kernel: its request, the tensors that this uses, and its answer to
// TensorFlow.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bindings/tensorflow/attributes.h"
#include "bindings/tensorflow/c_api.h"
#include "engine/engine.h"

namespace hvd::tf {

class Call : public std::enable_shared_from_this<Call> {
 public:
  Call(const Attributes& attributes, Context* context, std::function<void()> done);

  // Allocates the outputs and submits the request, or throws. The call then lives until the request
  // is done, and answers by itself.
  void submit(Engine& engine);
  // Drives the engine until the call has its answer. After Ctrl-C that is a failure, this
  // throws, and the request stays with the engine.
  void wait(Engine& engine);
  // The same on the engine's own thread: a graph's kernel must not block TensorFlow's.
  void wait_in_background(Engine& engine);
  // Answers with the exception that is being handled.
  void fail();

 private:
  void add_operand(int index, const Engine& engine);
  void give_up_after_ctrl_c();
  void complete();
  void check_outcome() const;
  void set_outputs();
  void answer_with(const Error& error);

  // TensorFlow may destroy these two once it has the answer.
  const Attributes& attributes_;
  Context* const context_;

  const std::function<void()> done_;
  const Clock::time_point start_ = Clock::now();
  const RequestPtr request_ = std::make_shared<Request>();
  std::vector<Tensor> tensors_;
  std::atomic<bool> answered_ = false;
};

}  // namespace hvd::tf
