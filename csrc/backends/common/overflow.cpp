#include "backends/common/overflow.h"

#include <algorithm>

namespace hvd {

void look_for_overflow(Group& group, DeviceMemory& device, Request& request) {
  Signature& signature = request.signature;
  const auto is_unseen = [](const Layout& tensor) {
    return tensor.on_device && tensor.dtype == DType::kFloat16;
  };
  if (group.size() == 1 || std::ranges::none_of(signature.tensors, is_unseen)) return;

  std::byte* found = device.scratch(0);
  *found = std::byte{0};
  for (std::size_t i = 0; i < signature.tensors.size(); ++i) {
    const Layout& tensor = signature.tensors[i];
    if (!is_unseen(tensor)) continue;
    const int least = least_unsafe_float16(signature.reduction(tensor, group.size()));
    device.search(request.operands[i].in, tensor.bytes(), least, found);
  }
  device.finish();

  Bytes verdict{*found};
  group.merge(verdict, [](Bytes& ours, Block, ByteView theirs, Block) { ours[0] |= theirs[0]; });
  signature.may_overflow |= verdict[0] != std::byte{0};
}

}  // namespace hvd
