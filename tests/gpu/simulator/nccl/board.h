// What a communicator's members share: who they are, and the notes that they post for each other.
// A note is a call's terms and then its input. It outlives its writer, so none waits to be read.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "order.h"

namespace simulator::nccl {

class Board {
 public:
  enum class State { kAbsent, kPresent, kFailed, kAborted, kFeedsJunk };

  struct Member {
    std::atomic<bool> claimed;
    std::atomic<State> state;  // the rest is valid once it has left kAbsent
    Turn joined;
    int size, device;
    std::int64_t version;
    std::size_t host;
  };

  // A rank's notes of one kind, in order: its collectives, or its sends to or receives from a peer.
  // Each lane has a stretch of the sparse file to itself, and only ever grows.
  struct Lane {
    std::atomic<std::uint64_t> end, read_by[kMostRanks];
  };

  static constexpr int kLanesPerRank = 1 + (2 * kMostRanks);

  struct Header {
    Member members[kMostRanks];
    Lane lanes[kMostRanks * kLanesPerRank];
  };

  using File = Shared<Header>;

  Board(std::unique_ptr<File> file, int rank, int size, int device)
      : file_(std::move(file)), rank_(rank), size_(size) {
    Member& own = member(rank);
    require(!own.claimed.exchange(true), "a rank joined twice");
    const char* host = std::getenv("NCCL_HOSTID");
    own.joined = Order::of(device).current();
    own.size = size;
    own.device = device;
    own.version = controls.nccl_version;
    own.host = std::hash<std::string_view>{}(host != nullptr ? host : "");
    own.state = State::kPresent;
    for (const Member& other : file_->header->members) {
      if (&other == &own || other.state == State::kAbsent) continue;
      require(other.size == size, "the ranks' sizes differ");
      require(other.version == own.version, "the ranks' versions differ");
      require(other.host != own.host || other.device != device, "two ranks on one device");
    }
  }

  Member& member(int rank) const { return file_->header->members[rank]; }

  void post(const Terms& terms, const std::byte* data, std::size_t bytes) {
    const int index = lane_index(rank_, terms.kind, terms.root);
    const Note note{terms, bytes};
    const off_t at = start(index) + lane(index).end;
    require(pwrite(file_->file, &note, sizeof(note), at) == sizeof(note) &&
                pwrite(file_->file, data, bytes, at + sizeof(note)) == static_cast<ssize_t>(bytes),
            "the host is out of memory");
    lane(index).end += sizeof(note) + bytes;
  }

  // The rest concern the note with which `peer` answers this rank's call.

  bool has_answer(const Terms& call, int peer) const {
    const Lane& from = lane(answers(call, peer));
    return from.read_by[rank_] < from.end;
  }

  Terms terms_of(const Terms& call, int peer) const { return note(answers(call, peer)).terms; }

  void read(const Terms& call, int peer, std::size_t offset, void* to, std::size_t bytes) const {
    fetch(answers(call, peer), sizeof(Note) + offset, to, bytes);
  }

  void discard(const Terms& call, int peer) {
    const int index = answers(call, peer);
    auto& read_by = lane(index).read_by;
    const std::uint64_t before = read_by[rank_];
    std::uint64_t unneeded = read_by[rank_] += sizeof(Note) + note(index).bytes;
    if (before / kFreedAtOnce == unneeded / kFreedAtOnce) return;
    if (call.is_collective()) unneeded = *std::min_element(read_by, read_by + size_);
    fallocate(file_->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start(index), unneeded);
  }

 private:
  static constexpr std::uint64_t kFreedAtOnce = 1 << 16;

  struct Note {
    Terms terms;
    std::size_t bytes;
  };

  static int lane_index(int writer, Kind kind, int peer) {
    return (writer * kLanesPerRank) + (kind < kSend ? 0 : 1 + (2 * peer) + (kind == kRecv));
  }
  int answers(const Terms& call, int peer) const {
    if (call.is_collective()) return lane_index(peer, call.kind, rank_);
    return lane_index(peer, call.kind == kSend ? kRecv : kSend, rank_);
  }
  static off_t start(int index) { return off_t{index + 1} << 40; }
  Lane& lane(int index) const { return file_->header->lanes[index]; }

  void fetch(int index, std::size_t offset, void* to, std::size_t bytes) const {
    const off_t at = start(index) + lane(index).read_by[rank_] + offset;
    require(pread(file_->file, to, bytes, at) == static_cast<ssize_t>(bytes),
            "a note is cut short");
  }

  Note note(int index) const {
    Note result{};
    fetch(index, 0, &result, sizeof(result));
    return result;
  }

  std::unique_ptr<File> file_;
  int rank_, size_;
};

}  // namespace simulator::nccl
