#include "bindings/tensorflow/kernels.h"

#include <memory>

#include "bindings/tensorflow/attributes.h"
#include "bindings/tensorflow/call.h"
#include "bindings/tensorflow/done.h"
#include "bindings/tensorflow/ops.h"
#include "bindings/tensorflow/tensors.h"
#include "bindings/tensorflow/world_view.h"

namespace hvd::tf {
namespace {

template <class State, auto... kArguments>
void* create(Construction* node) {
  try {
    return new State(node, kArguments...);
  } catch (const Error& error) {
    api().OpKernelConstruction_Failure(node, status_of(error).get());
    return nullptr;
  }
}

template <class State>
void destroy(void* state) {
  delete static_cast<State*>(state);
}

void run_collective(void* state, Context* context, DoneCallback* done) {
  const auto& attributes = *static_cast<const Attributes*>(state);
  const bool eager = attributes.eager;  // the answer, and the kernel's end, may come at any time
  const auto call = std::make_shared<Call>(attributes, context, keep(done));
  try {
    const std::string_view operation = name_of(attributes.signature.kind);
    const auto world = current_world(operation);
    Engine& engine = world->engine(attributes.process_set, operation);
    call->submit(engine);
    if (eager) {
      call->wait(engine);
    } else {
      call->wait_in_background(engine);
    }
  } catch (const std::exception&) {
    call->fail();
  }
}

// Tracing refuses XLA, but XLA may be given a function that was traced earlier. Its error quotes a
// node's attributes, `xla` among them, only if it has found a kernel that does not match.
void register_decoys_for_xla(const std::string& type) {
  for (const char* device : {"XLA_CPU_JIT", "XLA_GPU_JIT"}) {
    KernelBuilder* kernel = api().NewKernelBuilder(type.c_str(), device, nullptr, nullptr, nullptr);
    api().KernelBuilder_TypeConstraint(kernel, "decoy", kInt32, Checked());
    api().RegisterKernelBuilder(type.c_str(), kernel, Checked());
  }
}

template <Kind kKind>
void register_collective() {
  define_collective(kKind);
  const std::string type = op_type(kKind);
  register_decoys_for_xla(type);
  KernelBuilder* kernel = api().NewAsyncKernelBuilder(
      type.c_str(), "CPU", create<Attributes, kKind>, run_collective, destroy<Attributes>);
  api().RegisterKernelBuilder(type.c_str(), kernel, Checked());
}

class Query {
 public:
  explicit Query(Construction* node)
      : question_(string_attribute(node, "question")),
        process_set_(int_attribute(node, "process_set_id")) {}

  int answer() const {
    const std::string operation = question_ + "_op";
    const auto world = current_world(operation);
    if (question_ == "rank") return world->rank;
    if (question_ == "local_rank") return world->local_rank;
    if (question_ == "local_size") return world->local_size;
    const ProcessSet& set = world->process_set(process_set_, operation);
    return question_ == "size" ? set.size : static_cast<int>(set.engine != nullptr);
  }

 private:
  std::string question_;
  int process_set_;
};

void run_query(void* state, Context* context) {
  try {
    set_output(context, 0, static_cast<const Query*>(state)->answer());
  } catch (const Error& error) {
    api().OpKernelContext_Failure(context, status_of(error).get());
  }
}

void register_query() {
  define_query();
  register_decoys_for_xla(kQueryOp);
  KernelBuilder* kernel =
      api().NewKernelBuilder(kQueryOp, "CPU", create<Query>, run_query, destroy<Query>);
  api().RegisterKernelBuilder(kQueryOp, kernel, Checked());
}

}  // namespace

void register_kernels(const std::string& library) {
  static bool registered = false;  // TensorFlow ends the process at a second definition
  if (registered) return;
  bind_api(library);
  registered = true;
  register_collective<Kind::kAllreduce>();
  register_collective<Kind::kReducescatter>();
  register_collective<Kind::kAllgather>();
  register_collective<Kind::kBroadcast>();
  register_collective<Kind::kAlltoall>();
  register_collective<Kind::kJoin>();
  register_query();
}

}  // namespace hvd::tf
