// A matching round, in which the members learn what each has newly submitted.
//
// A round is *unanimous* if all submitted the same requests in the same order, as they usually do.
// Its message then stays one rank's list, and small allreduces travel *inline* in it, summed on the
// way, so that they are finished when they are matched. Otherwise the sums are dropped, and the
// message becomes a list of *announcements*, each saying which ranks asked for what.
//
// Cost: one butterfly. The message grows with the number of distinct requests, not of ranks.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "collectives/algorithms/doubling.h"
#include "collectives/group/group.h"
#include "request/rank_set.h"
#include "request/request.h"

namespace hvd {

struct EncodedAnnouncement {
  std::string_view name;
  ByteView signature;  // encoded, so that equal bytes mean equal signatures
  RankSet ranks;
};

class Round {
 public:
  explicit Round(Group& group) : group_(group) {}

  void open(std::span<const RequestPtr> news);
  bool is_open() const { return open_; }

  // Goes as far as it can without waiting, and returns true when the round is over.
  bool advance();

  // These are for a round that is over, until the next opens.
  bool unanimous() const;
  std::vector<EncodedAnnouncement> announcements() const;
  // In a unanimous round: writes the inline results, and returns how many of the news, counting
  // from the first, were inline.
  std::size_t deliver() const;

 private:
  struct InlinePayload {
    RunningSum sum;
    std::size_t offset;  // among the sums
  };

  bool try_inline(const Request& request);
  void merge(Block own, ByteView other, Block others);

  Group& group_;
  bool open_ = false;
  Bytes message_, signature_;
  std::size_t sums_at_ = 0, sums_bytes_ = 0;  // within a unanimous message
  std::vector<InlinePayload> payloads_;
  std::size_t inline_requests_ = 0;
};

}  // namespace hvd
