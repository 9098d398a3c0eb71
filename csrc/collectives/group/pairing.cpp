#include "collectives/group/pairing.h"

namespace hvd {

std::vector<Pairing::Step> Pairing::steps(int member) const {
  std::vector<Step> steps;
  const bool paired = member < 2 * pairs_;
  const int twin = member ^ 1;
  if (paired) {
    steps.push_back({Role::kSwap, twin, 0, {member, member + 1}, {twin, twin + 1}});
    if (member < twin) {
      steps.push_back({Role::kTakeResult, twin, 0});
      return steps;
    }
  }
  const int position = paired ? member / 2 : member - pairs_;
  std::size_t link = 1;
  for (int width = 1; width < positions_; width *= 2, ++link) {
    const auto block_around = [&](int inner) {
      const int start = inner / width * width;
      return Block{first_at(start), first_at(start + width)};
    };
    const int partner = position ^ width;
    steps.push_back({Role::kSwap, first_at(partner + 1) - 1, link, block_around(position),
                     block_around(partner)});
  }
  if (paired) steps.push_back({Role::kGiveResult, twin, 0});
  return steps;
}

// Each member's link to its lowest partner. Those links span all members, and have no cycle.
int Pairing::parent(int member) const {
  return member == 0 ? -1 : std::ranges::min(steps(member), {}, &Step::peer).peer;
}

std::vector<Pairing::Step> Pairing::steps_from_first(int member) const {
  std::vector<Step> tree;
  for (const Step& step : steps(member)) {
    if (step.role != Role::kSwap) continue;
    if (step.peer == parent(member)) {
      tree.insert(tree.begin(), {Role::kTakeResult, step.peer, step.link});
    } else if (parent(step.peer) == member) {
      tree.push_back({Role::kGiveResult, step.peer, step.link});
    }
  }
  return tree;
}

}  // namespace hvd
