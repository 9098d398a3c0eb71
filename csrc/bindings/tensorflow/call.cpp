#include "bindings/tensorflow/call.h"

#include <new>
#include <tuple>
#include <utility>

#include "bindings/tensorflow/interrupts.h"
#include "bindings/tensorflow/ops.h"
#include "bindings/tensorflow/tensors.h"
#include "request/arguments.h"

namespace hvd::tf {
namespace {

// Horovod's `run` decorators know a lost rank by the class of the error and the op's type in it.
Error lost(Kind kind, const std::string& message) {
  return {Code::kUnknown, message + " [" + op_type(kind) + "]"};
}

// Tells apart the runs of one node that may be pending together. A frame's id is a hash of its
// loop's name and of the enclosing loops' iterations.
std::string place_in_loops(const Attributes& attributes, Context* context) {
  const std::int64_t iteration = api().GetIterId(context);
  const std::uint64_t frame = attributes.by_frame ? api().GetFrameId(context) : 0;
  std::string place;
  if (iteration > 0) place.append("@").append(std::to_string(iteration));
  if (frame != 0) place.append("#").append(std::to_string(frame));
  return place;
}

// The exception that is being handled, in the class that Horovod gives it.
Error current_error(const Signature& signature) {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const Unsupported& error) {
    return {Code::kUnimplemented, error.what()};
  } catch (const std::invalid_argument& error) {
    return {Code::kInvalidArgument, error.what()};
  } catch (const std::bad_alloc&) {
    return {Code::kResourceExhausted, std::string(name_of(signature.kind)) + ": out of memory."};
  } catch (const std::exception& error) {
    const bool is_bad_op = signature.kind == Kind::kReducescatter && signature.op == Op::kAdasum;
    return is_bad_op ? Error(Code::kAborted, error.what()) : lost(signature.kind, error.what());
  }
}

}  // namespace

Call::Call(const Attributes& attributes, Context* context, std::function<void()> done)
    : attributes_(attributes), context_(context), done_(std::move(done)) {
  request_->signature = attributes.signature;
}

void Call::submit(Engine& engine) {
  if (!attributes_.eager) request_->name = attributes_.name + place_in_loops(attributes_, context_);
  int operands = api().NumInputs(context_);
  if (request_->signature.kind == Kind::kAlltoall) {
    request_->splits = integers_of(input(context_, --operands));
  }
  for (int i = 0; i < operands; ++i) add_operand(i, engine);
  engine.submit(request_);
  request_->when_done([self = shared_from_this()] { self->complete(); });
}

void Call::add_operand(int index, const Engine& engine) {
  request_->signature.tensors.push_back(layout_of(input(context_, index)));
  const Layout& layout = request_->signature.tensors.back();
  Operand& operand = request_->operands.emplace_back();
  const auto hold = [&](Tensor tensor) {
    return data_of(tensors_.emplace_back(std::move(tensor)));
  };
  const Kind kind = request_->signature.kind;
  if (kind == Kind::kAllreduce || kind == Kind::kBroadcast) {
    auto [output, is_input] = forward_or_allocate_output(context_, index, layout);
    operand.out = hold(std::move(output));
    if (is_input) {
      operand.in = operand.out;
      return;
    }
  } else if (kind == Kind::kReducescatter && !layout.shape.empty()) {  // the engine refuses 0-d
    Layout share = layout;
    share.shape[0] = static_cast<std::int64_t>(engine.own_rows(layout.rows()));
    operand.out = hold(allocate_output(context_, index, share));
  }
  operand.in = hold(input(context_, index));
}

void Call::wait(Engine& engine) {
  engine.wait(*request_, [this] { give_up_after_ctrl_c(); });
}

void Call::wait_in_background(Engine& engine) {
  engine.wait_in_background(request_,
                            [self = shared_from_this()] { self->give_up_after_ctrl_c(); });
}

void Call::give_up_after_ctrl_c() {
  if (!should_give_up(start_)) return;
  const Error interrupted(Code::kCancelled, "interrupted by Ctrl-C.");
  if (!answered_.exchange(true)) answer_with(interrupted);
  throw Error(interrupted);
}

void Call::fail() {
  if (!answered_.exchange(true)) answer_with(current_error(request_->signature));
}

void Call::complete() {
  if (request_->abandoned) {
    for (Tensor& tensor : tensors_) std::ignore = tensor.release();  // it may yet be touched
  }
  tensors_.clear();  // so that the next op may overwrite an output
  if (answered_.exchange(true)) return;
  try {
    check_outcome();
    set_outputs();
  } catch (const std::exception&) {
    return answer_with(current_error(request_->signature));
  }
  done_();
}

void Call::check_outcome() const {
  const std::optional<Failure>& error = request_->error;
  if (!error) return;
  if (error->leaves_set_usable()) {
    throw Error(Code::kFailedPrecondition, error->what() + attributes_.advice);
  }
  throw lost(request_->signature.kind, error->what());
}

void Call::set_outputs() {
  const Kind kind = request_->signature.kind;
  if (kind == Kind::kJoin) set_output(context_, 0, request_->last_to_join);
  if (kind == Kind::kAlltoall) set_output(context_, 1, request_->received_splits);
  if (!gathers(kind)) return;
  for (int i = 0; i < std::ssize(request_->operands); ++i) {
    Operand& operand = request_->operands[i];
    Layout layout = request_->signature.tensors[i];
    layout.shape[0] = static_cast<std::int64_t>(operand.gathered_rows);
    adopt_output(context_, i, layout, std::move(operand.owned));
  }
}

void Call::answer_with(const Error& error) {
  api().OpKernelContext_Failure(context_, status_of(error).get());
  done_();
}

}  // namespace hvd::tf
