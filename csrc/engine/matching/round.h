// A matching round, in which the members learn what each has newly submitted.
//
// A round is *unanimous* if all submitted the same requests in the same order, as they usually do.
// Its message then stays one rank's list, and small tensors travel in it as payloads. Otherwise
// those are dropped, and the message becomes a list of *announcements*, each saying which ranks
// asked for what. To keep the payloads, partial sums of different subsets would have to travel.
//
// A message also says who came last, which takes no clock: of two partners' blocks, the later is
// the one whose message had to be waited for.
//
// Cost: one butterfly. The message grows with the number of distinct requests, not of ranks.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "collectives/group/group.h"
#include "engine/matching/payloads.h"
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
  // What a message says of the members that it speaks for.
  struct Header {
    bool unanimous, is_traced;
    int last_to_arrive;  // of those that had news, as the sender saw it; or -1
  };

  explicit Round(Group& group) : group_(group), payloads_(group) {}

  // If any member `traces`, the round is traced on all.
  void open(std::span<const RequestPtr> news, bool traces);
  bool is_open() const { return open_; }

  // Goes as far as it can without waiting, and returns true when the round is over.
  bool advance();

  // These are for a round that is over, until the next opens.
  Header outcome() const;
  std::vector<EncodedAnnouncement> announcements() const;
  // In a unanimous round: writes the results of the news' request `index`, if it was inline.
  bool deliver(std::size_t index) const;

 private:
  void merge(Block own, ByteView other, Block others);
  void merge_payloads(Payloads::Half lower, Payloads::Half upper);

  Group& group_;
  bool open_ = false;
  Bytes message_, next_message_, signature_;
  Payloads payloads_;
  std::size_t payloads_at_ = 0;  // within a unanimous message
};

}  // namespace hvd
