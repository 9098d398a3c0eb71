// A simulated GPU's memory. Its addresses lie in pages that nothing may touch, so host code that
// does is killed; kernels reach the data by way of `resolve`, which checks every range.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>

namespace simulator {

// For what a real GPU would punish with wrong data, or only now and then.
[[noreturn]] inline void fault(const char* what) {
  std::fprintf(stderr, "simulated GPU: %s\n", what);
  std::abort();
}

class AddressSpace {
 public:
  static constexpr std::size_t kAlignment = 256;

  // Gives `data` an address on `device`. None is used twice, so a use after `remove` is caught.
  std::byte* add(int device, std::shared_ptr<std::byte> data, std::size_t bytes) {
    std::byte* address = next_;
    next_ += ((bytes / kAlignment) + 2) * kAlignment;
    blocks_[address] = {device, std::move(data), bytes};
    return address;
  }

  // Lets kernels reach host memory at its own address.
  void add_in_place(int device, const std::shared_ptr<std::byte>& data, std::size_t bytes) {
    blocks_[data.get()] = {device, data, bytes};
  }

  std::size_t remove(const std::byte* address) {
    const auto block = blocks_.extract(address);
    if (!block) fault("freed what is no allocation");
    return block.mapped().bytes;
  }

  bool is_device_address(const std::byte* address) const {
    return first_ <= address && address < first_ + kSpan;
  }

  bool is_in_a_block(const std::byte* address) const {
    auto found = blocks_.upper_bound(address);
    if (found == blocks_.begin()) return false;
    const auto& [start, block] = *--found;
    return address < start + block.bytes;
  }

  std::byte* resolve(int device, const std::byte* address, std::size_t bytes) const {
    auto found = blocks_.upper_bound(address);
    if (found == blocks_.begin()) fault("a kernel touched memory that the GPU cannot reach");
    const auto& [start, block] = *--found;
    if (address + bytes > start + block.bytes) fault("a kernel touched memory beyond any buffer");
    if (block.device != device) fault("a kernel touched another GPU's memory");
    return block.data.get() + (address - start);
  }

 private:
  static constexpr std::size_t kSpan = std::size_t{1} << 40;

  struct Block {
    int device;
    std::shared_ptr<std::byte> data;
    std::size_t bytes;
  };

  std::byte* first_ = static_cast<std::byte*>(
      mmap(nullptr, kSpan, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::byte* next_ = first_;
  std::map<const std::byte*, Block> blocks_;
};

}  // namespace simulator
