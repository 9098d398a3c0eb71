// One rank's engine, with no progress thread unless a test starts it, and a back end of the test's.
#include <atomic>
#include <future>
#include <thread>

#include "backends/native/native.h"
#include "engine/world.h"
#include "tests.h"
#include "transport/single.h"

namespace hvd::tests {
namespace {

// Takes the broadcasts, and writes 7 as their result.
class SevenBackend final : public Backend {
  struct Seven final : Communicator {
    void run(std::span<const Task> tasks) override {
      for (const Task& task : tasks) {
        check(!task.request->done);
        *task.request->operands[0].out = std::byte{7};
      }
    }
    bool abort() override { return true; }
  };

 public:
  bool supports(const Signature& signature) const override {
    return signature.kind == Kind::kBroadcast;
  }
  std::unique_ptr<Communicator> open(Group&) override { return std::make_unique<Seven>(); }
};

// Takes everything, and notes for how long a wait would go without sleeping.
struct Timekeeper final : Backend {
  struct Asker : Waiter {
    static SpinPolicy ask(const Waiter& waiter) { return (waiter.*&Asker::spin_policy)(); }
  };
  struct Noter final : Communicator {
    Noter(Group& own, std::promise<SpinPolicy>& into) : group(own), policy(into) {}
    void run(std::span<const Task>) override { policy.set_value(Asker::ask(group.waiter())); }
    bool abort() override { return true; }

    Group& group;
    std::promise<SpinPolicy>& policy;
  };

  bool supports(const Signature&) const override { return true; }
  std::unique_ptr<Communicator> open(Group& group) override {
    return std::make_unique<Noter>(group, policy);
  }

  std::promise<SpinPolicy> policy;
};

struct Call {
  Call(Engine& engine, Kind kind, bool on_device = false) {
    request->signature.kind = kind;
    request->signature.tensors.push_back({DType::kUInt8, 1, {1}, on_device});
    request->operands.push_back({&in, &out});
    engine.submit(request);
  }

  std::byte in{1}, out{0};
  const RequestPtr request = std::make_shared<Request>();
};

void submitting_completes_nothing(Engine& engine) {
  const Call call(engine, Kind::kAllreduce);
  int callbacks = 0;
  call.request->when_done([&] { ++callbacks; });
  check(!call.request->done && call.out == std::byte{0} && callbacks == 0);
  engine.wait(*call.request, [] {});
  call.request->when_done([&] { ++callbacks; });
  check(call.out == call.in && callbacks == 2);
}

void each_task_goes_to_the_first_backend_that_supports_it(Engine& engine) {
  const Call first(engine, Kind::kBroadcast), second(engine, Kind::kReducescatter),
      third(engine, Kind::kBroadcast);
  engine.wait(*third.request, [] {});
  check(first.out == std::byte{7} && second.out == std::byte{1} && third.out == std::byte{7});
}

// `hurry` is all that a poll does.
template <class Start>
void only_another_thread_completes(Engine& engine, Start start) {
  const Call call(engine, Kind::kAllreduce);
  const auto completer = std::make_shared<std::promise<std::thread::id>>();
  call.request->when_done([completer] { completer->set_value(std::this_thread::get_id()); });
  start(call.request);
  check(completer->get_future().get() != std::this_thread::get_id() && call.out == call.in);
}

void the_progress_thread_stays_awake_only_for_a_gpu(const Settings& settings, bool on_device) {
  const auto timekeeper = std::make_shared<Timekeeper>();
  World world(std::make_shared<SingleTransport>(), {timekeeper}, settings);
  const auto engine = world.add_engine(0, {0}, {0}, nullptr);
  const Call call(*engine, Kind::kAllreduce, on_device);
  std::future<SpinPolicy> policy = timekeeper->policy.get_future();
  engine->hurry();
  check((policy.get().yield > Clock::duration{}) == on_device);
  world.stop();
}

}  // namespace

void test_engine() {
  // Under this algorithm nothing travels inline, past the back ends.
  const Settings settings{.tuning = {Algorithm::kRing},
                          .fusion_bytes = 1024,
                          .alarms = {Seconds(3600), Seconds(3600), false}};
  const auto with_engine = [&](auto test) {
    World world(std::make_shared<SingleTransport>(),
                {std::make_shared<SevenBackend>(), native_backend()}, settings);
    test(*world.add_engine(0, {0}, {0}, nullptr));
    world.stop();
  };
  with_engine(submitting_completes_nothing);
  with_engine(each_task_goes_to_the_first_backend_that_supports_it);
  with_engine([](Engine& engine) {
    only_another_thread_completes(engine, [&](const RequestPtr&) { engine.hurry(); });
  });
  with_engine([](Engine& engine) {
    only_another_thread_completes(
        engine, [&](const RequestPtr& request) { engine.wait_in_background(request, [] {}); });
  });
  the_progress_thread_stays_awake_only_for_a_gpu(settings, true);
  the_progress_thread_stays_awake_only_for_a_gpu(settings, false);
}

}  // namespace hvd::tests
