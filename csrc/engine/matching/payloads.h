// Small tensors that travel *inline* in a unanimous round, so that they are finished when they are
// matched.
//
// A message has what its block knows of each, one after the other: a reduction's running sum, a
// gather's inputs in the order of their places, and a broadcast's tensor if the root is in it.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "collectives/algorithms/sums.h"
#include "collectives/group/group.h"
#include "request/request.h"

namespace hvd {

class Payloads {
 public:
  static constexpr std::size_t kAlignment = 8;  // enough for the sums of any dtype

  explicit Payloads(const Group& group) : group_(group) {}

  // Takes as many of the news as fit, from the first.
  void choose(std::span<const RequestPtr> news);
  std::size_t requests() const { return ends_.size(); }

  // Of all the payloads of a block.
  std::size_t length(Block block) const;

  struct Half {
    const std::byte* payloads;
    Block block;
  };

  void begin(std::byte* own) const;
  void merge(Half lower, Half upper, std::byte* both) const;
  // Writes the results of request `index`, whose match has been checked.
  void deliver(std::size_t index, const std::byte* all) const;

 private:
  struct Payload {
    Request* request;
    std::size_t index;  // among its tensors
    Kind kind;
    Piece tensor;
    Sums sums;
    int root_place;
    std::size_t offset;  // in the message of all ranks

    std::size_t length(Block block) const;
    std::size_t padded(Block block) const { return round_up(length(block), kAlignment); }
  };

  bool may_travel(const Signature& signature) const;
  Payload payload_of(Request& request, std::size_t index, std::size_t offset) const;
  void deliver_rows(const Payload& payload, const std::byte* sum) const;
  void deliver_parts(const Payload& payload, const std::byte* parts) const;

  const Group& group_;
  std::vector<Payload> payloads_;
  std::vector<std::size_t> ends_;  // of each request's payloads
};

}  // namespace hvd
