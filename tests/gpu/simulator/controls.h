// What tests set and read. runtime.py declares the same fields.
#pragma once

#include <cstdint>

struct Controls {
  std::int64_t capacity;  // the most that one allocation may ask for
  std::int64_t refuses_sharing, refuses_opening, refuses_pinning, refuses_events, refuses_kernels;
  std::int64_t fakes_peer_access;  // an opened IPC handle leads to memory of this process's own
  std::int64_t driver_version, finds_no_gpu;
  std::int64_t reaches_host_memory;  // so that CPU tensors can pass for a GPU's
  std::int64_t holds;                // while set, streams stop where `hold` was called

  std::int64_t nccl_version;
  std::int64_t nccl_fails_init;  // 1: at once, with no communicator; 2: when it is polled
  std::int64_t nccl_fails_launch;
  std::int64_t nccl_network_fault;      // kernels stand still; 1: in silence; 2: with an error
  std::int64_t nccl_withholds_results;  // kernels let their peers' end, but do not end themselves
  std::int64_t nccl_abort_feeds_junk;   // the peers' kernels then end, rather than hang
  std::int64_t nccl_abort_blocks;
  std::int64_t nccl_abort_awaits_peers;  // as the real one does for those of its host
  std::int64_t nccl_delay_us;            // the longest random delay in a call

  std::int64_t launches, library_bytes, allocations;
  std::int64_t unselected_polls;  // which would each have had to select the device
  std::int64_t first_peer_read;   // the GPU whose memory the last launch that read any began with

  std::int64_t nccl_launches, nccl_reductions, nccl_sends, nccl_communicators, nccl_aborts;
  std::int64_t nccl_sent_bytes_to[8];  // by rank in the communicator
};

extern "C" [[gnu::visibility("default")]] Controls controls;
