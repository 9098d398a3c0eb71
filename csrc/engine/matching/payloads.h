// Small tensors that travel *inline* in a unanimous round, so that they are finished when they are
// matched.
//
// Each has room of its own in the message, as long at every step. A reduction's holds the running
// sum, and a broadcast's the root's tensor once that has come by. A gather's has a part for each
// rank's input, in the order of their places, of which the message's block is filled.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "collectives/algorithms/doubling.h"
#include "collectives/group/group.h"
#include "request/request.h"

namespace hvd {

class Payloads {
 public:
  explicit Payloads(const Group& group) : group_(group) {}

  // Takes as many of the news as fit, from the first, and returns how much room they need.
  std::size_t choose(std::span<const RequestPtr> news);
  std::size_t requests() const { return ends_.size(); }

  // These are given the start of that room.
  void begin(std::byte* own) const;
  void merge(std::byte* own, Block own_block, const std::byte* other, Block other_block) const;
  // Writes the results of request `index`, whose match has been checked.
  void deliver(std::size_t index, const std::byte* merged) const;

 private:
  struct Payload {
    Request* request;
    std::size_t index;  // among its tensors
    RunningSum sum;     // but for a reduction, only its tensor counts
    std::size_t offset;

    Kind kind() const { return request->signature.kind; }
  };

  bool may_travel(const Signature& signature) const;
  int root_place(const Payload& payload) const;
  void deliver_rows(const Payload& payload, const std::byte* sum) const;
  void deliver_parts(const Payload& payload, const std::byte* parts) const;

  const Group& group_;
  std::vector<Payload> payloads_;
  std::vector<std::size_t> ends_;  // of each request's payloads
};

}  // namespace hvd
