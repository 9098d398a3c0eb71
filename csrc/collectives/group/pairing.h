// Who meets whom in recursive doubling among n members.
//
// At each step a member swaps states with a partner, and both merge them the same way, so that the
// *block* of consecutive members that a state speaks for doubles. If n is no power of two, the
// first few pairs merge beforehand and one of each sits out until it is sent the result.
//
// Cost: log2(n) steps, or floor(log2(n)) + 2, each carrying one state.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace hvd {

struct Block {
  int first, end;
};

class Pairing {
 public:
  enum class Role : std::uint8_t { kSwap, kGiveResult, kTakeResult };

  struct Step {
    Role role;
    int peer;
    std::size_t link;  // the same number at both ends, below `link_count`
    Block own{}, other{};
  };

  explicit Pairing(int size)
      : size_(size),
        positions_(static_cast<int>(std::bit_floor(static_cast<unsigned>(size)))),
        pairs_(size - positions_) {}

  std::size_t link_count() const { return std::bit_width(static_cast<unsigned>(size_)); }

  std::vector<Step> steps(int member) const;
  // The steps by which what member 0 holds reaches all, along a tree of the same links.
  std::vector<Step> steps_from_first(int member) const;

  // Calls merge(lower, upper) for all of the members' merges, each after those that it needs. A
  // block goes by its first member, so the last call is for block 0.
  template <class Merge>
  void fold(Merge merge) const {
    for (int pair = 0; pair < pairs_; ++pair) merge(2 * pair, (2 * pair) + 1);
    for (int width = 1; width < positions_; width *= 2) {
      for (int at = 0; at < positions_; at += 2 * width) merge(first_at(at), first_at(at + width));
    }
  }

 private:
  int first_at(int position) const { return position + std::min(position, pairs_); }
  int parent(int member) const;

  // The doubling runs among a power of two of *positions*. The first `pairs_` of them hold two
  // members each, of which the second speaks for both.
  int size_, positions_, pairs_;
};

}  // namespace hvd
