#include "backends/common/overflow.h"

#include <algorithm>
#include <vector>

namespace hvd {

void look_for_overflow(Group& group, DeviceMemory& device, std::span<const Task> tasks,
                       std::initializer_list<Op> ops) {
  if (group.size() == 1) return;
  std::vector<Layout*> searched;  // since the last `settle`, each with a byte of scratch

  const auto settle = [&] {
    device.finish();
    const std::byte* const found = device.scratch(0);
    Bytes verdicts(found, found + searched.size());
    group.merge(verdicts, [](Bytes& ours, Block, ByteView theirs, Block) {
      for (std::size_t i = 0; i < ours.size(); ++i) ours[i] |= theirs[i];
    });
    for (std::size_t i = 0; i < searched.size(); ++i) {
      searched[i]->may_overflow = verdicts[i] != std::byte{0};
    }
    searched.clear();
  };

  for_each_tensor(tasks, true, [&](const Task& task, std::size_t i) {
    Signature& signature = task.request->signature;
    Layout& tensor = signature.tensors[i];
    if (tensor.dtype != DType::kFloat16 || std::ranges::count(ops, signature.op) == 0) return;
    std::byte* const found = device.scratch(0) + searched.size();
    *found = std::byte{0};
    const int least = least_unsafe_float16(signature.reduction(tensor, group.size()));
    device.search(task.request->operands[i].in, tensor.bytes(), least, found);
    searched.push_back(&tensor);
    if (searched.size() == device.segment_bytes()) settle();
  });
  if (!searched.empty()) settle();
}

}  // namespace hvd
