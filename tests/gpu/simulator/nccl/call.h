// One call to NCCL, and the memory that it touches. The values are those of nccl.h.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include "../driver.h"

namespace simulator::nccl {

inline constexpr int kMostRanks = 8;

enum Result { kSuccess = 0, kCudaError = 1, kSystemError = 2, kRemoteError = 6, kInProgress = 7 };
enum Op : int { kSum, kProd, kMax, kMin, kOps };
enum Type : int { kI8, kU8, kI32, kU32, kI64, kU64, kF16, kF32, kF64, kBF16, kTypes };
inline constexpr std::array<std::size_t, kTypes> kWidths{1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

enum Kind { kInit, kAllReduce, kReduceScatter, kReduce, kAllGather, kBroadcast, kSend, kRecv };

inline void require(bool holds, const char* otherwise) {
  if (!holds) fault((std::string("NCCL: ") + otherwise).c_str());
}

// What the members must agree on.
struct Terms {
  Kind kind;
  std::size_t count = 0;
  Type type = kU8;
  Op op = kSum;
  int root = 0;              // or the peer
  std::size_t in_group = 0;  // how many collectives were launched together

  bool reduces() const { return kind == kAllReduce || kind == kReduceScatter || kind == kReduce; }
  bool is_collective() const { return kind != kSend && kind != kRecv; }
  std::size_t bytes() const { return count * kWidths[type]; }

  void check_against(const Terms& peer) const {
    require(!is_collective() || kind == peer.kind, "the ranks' calls differ");
    require(count == peer.count, "the ranks' counts differ");
    require(type == peer.type, "the ranks' types differ");
    require(op == peer.op, "the ranks' ops differ");
    require(!is_collective() || root == peer.root, "the ranks' roots differ");
    require(in_group == peer.in_group, "the ranks' groups differ");
  }
};

struct Buffer {
  const std::byte* address = nullptr;
  std::size_t bytes = 0;  // 0 if this rank's call does not use it

  bool overlaps(const Buffer& other) const {
    return bytes != 0 && other.bytes != 0 && address < other.address + other.bytes &&
           other.address < address + bytes;
  }
  std::byte* on(int device) const { return bytes == 0 ? nullptr : reach(device, address, bytes); }
};

struct Call : Terms {
  Buffer in, out;
};

inline Call checked_call(const Terms& terms, const void* in, void* out, int rank, int size,
                         int device) {
  require(terms.type >= 0 && terms.type < kTypes, "no such type in 2.14");
  require(terms.op >= 0 && terms.op < kOps, "no such op, or ncclAvg, which is not simulated");
  require(terms.root >= 0 && terms.root < size, "no such root or peer");
  const Kind kind = terms.kind;
  const std::size_t part = terms.bytes();
  const bool reads = kind != kRecv && (kind != kBroadcast || rank == terms.root);
  const bool writes = kind != kSend && (kind != kReduce || rank == terms.root);
  const Call call{
      terms,
      {static_cast<const std::byte*>(in), reads * part * (kind == kReduceScatter ? size : 1)},
      {static_cast<std::byte*>(out), writes * part * (kind == kAllGather ? size : 1)}};
  for (const Buffer& buffer : {call.in, call.out}) {
    if (buffer.bytes == 0) continue;
    require(is_for_kernels(buffer.address), "a host pointer");
    require(reinterpret_cast<std::uintptr_t>(buffer.address) % kWidths[terms.type] == 0,
            "a misaligned buffer");
    buffer.on(device);  // checks the range, while the caller is still on the stack
  }
  const bool in_place = call.in.address + (kind == kReduceScatter ? rank * part : 0) ==
                        call.out.address + (kind == kAllGather ? rank * part : 0);
  require(in_place || !call.in.overlaps(call.out), "buffers overlap, but not in place");
  return call;
}

// A group's calls run at the same time.
inline void check_independent(const Call& call, const std::vector<Call>& others) {
  for (const Call& other : others) {
    require(!call.out.overlaps(other.out) && !call.out.overlaps(other.in) &&
                !call.in.overlaps(other.out),
            "a call's output overlaps a buffer of another in its group");
  }
}

}  // namespace simulator::nccl
