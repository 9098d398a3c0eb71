// Ranks submit names in their own orders and at their own pace, and then join. Each name must match
// once, in the very round after which every rank has submitted it or joined.
#include <algorithm>
#include <map>
#include <set>

#include "engine/matching/matcher.h"
#include "tests.h"

namespace hvd::tests {
namespace {

Bytes encoded_signature(Kind kind, int root) {
  Signature signature;
  signature.kind = kind;
  signature.root = root;
  Bytes message;
  Writer out(message);
  signature.write(out);
  return message;
}

// The plain way to the same answer. The ranks' signatures are told apart by `root`.
class Oracle {
 public:
  explicit Oracle(int size) : size_(size) {}

  using Roots = std::map<int, int>;  // by rank

  void submit(int rank, const std::string& name, int root) { table_[name][rank] = root; }

  std::map<std::string, Roots> take_matches() {
    const Roots joined = table_[std::string(kJoinName)];
    std::map<std::string, Roots> matches;
    for (const auto& [name, roots] : table_) {
      Roots present = joined;
      present.insert(roots.begin(), roots.end());
      if (std::ssize(present) == size_) matches[name] = roots;
    }
    for (const auto& [name, roots] : matches) table_.erase(name);
    return matches;
  }

 private:
  int size_;
  std::map<std::string, Roots> table_;
};

std::vector<std::string> random_script(Random& random, int names) {
  std::vector<std::string> script;
  for (int i = 0; i < names; ++i) {
    if (random.below(8) != 0) script.push_back(std::to_string(i));
  }
  std::ranges::shuffle(script, random);
  script.emplace_back(kJoinName);
  return script;
}

}  // namespace

void test_matcher(unsigned seed) {
  Random random(seed);
  const int size = 1 + random.below(9);
  const int names = random.below(30);
  const std::array<Bytes, 2> signature{encoded_signature(Kind::kBroadcast, 0),
                                       encoded_signature(Kind::kBroadcast, 1)};
  const Bytes join = encoded_signature(Kind::kJoin, 0);
  std::vector<std::vector<std::string>> scripts(size);
  for (auto& script : scripts) script = random_script(random, names);
  std::vector<std::size_t> next(size);

  Matcher matcher(size);
  Oracle oracle(size);
  for (bool all_joined = false; !all_joined;) {
    std::vector<EncodedAnnouncement> announcements;
    for (int rank = 0; rank < size; ++rank) {
      for (int news = random.below(5); news > 0 && next[rank] < scripts[rank].size(); --news) {
        const std::string& name = scripts[rank][next[rank]++];
        const int root = name != kJoinName && random.below(10) == 0 ? 1 : 0;
        announcements.push_back(
            {name, name == kJoinName ? join : signature[root], RankSet({rank, rank + 1})});
        oracle.submit(rank, name, root);
      }
    }
    std::map<std::string, Oracle::Roots> found;
    for (const Match& match : matcher.add(announcements)) {
      check(!all_joined && !found.contains(match.name));  // a join is the last of its round
      all_joined = match.name == kJoinName;
      for (const Announcement& announcement : match.announcements) {
        for (const int rank : (all_joined ? match.submitters : announcement.ranks).list()) {
          found[match.name][rank] = announcement.signature.root;
        }
      }
    }
    check(found == oracle.take_matches());
  }
}

}  // namespace hvd::tests
