// What is written reads back; what is cut short or damaged is a Failure or stays within bounds.
#include <set>

#include "engine/health/status.h"
#include "request/rank_set.h"
#include "request/signature.h"
#include "tests.h"

namespace hvd::tests {
namespace {

constexpr int kRanks = 300;

Signature random_signature(Random& random) {
  Signature signature;
  signature.kind = static_cast<Kind>(random.below(static_cast<int>(Kind::kJoin) + 1));
  signature.op = static_cast<Op>(random.below(kOpNames.size()));
  signature.prescale = random.below(2) != 0 ? 1 : 1.0 / (1 + random.below(99));
  signature.root = random.below(1 << 30);
  signature.joinable = random.below(2) != 0;
  signature.uneven = random.below(2) != 0;
  signature.error.assign(random.below(3), 'x');
  if (!signature.error.empty()) signature.error_cause.assign(random.below(3), 'y');
  signature.summons = random.below(2) != 0;
  signature.tensors.resize(random.below(4));
  for (Layout& tensor : signature.tensors) {
    tensor.on_device = random.below(2) != 0;
    tensor.may_overflow = random.below(2) != 0;
    tensor.dtype = static_cast<DType>(random.below(static_cast<int>(DType::kOpaque) + 1));
    tensor.item_bytes = tensor.dtype == DType::kOpaque ? random.below(500) : size_of(tensor.dtype);
    tensor.shape.resize(random.below(4));
    for (std::int64_t& length : tensor.shape) length = random.below(1 << random.below(16));
  }
  if (random.below(2) != 0)
    signature.output_rows =
        SmallVector<std::size_t, 1>(signature.tensors.size(), random.below(999));
  return signature;
}

template <class Value>
Bytes encoded(const Value& value) {
  Bytes message;
  Writer out(message);
  value.write(out);
  return message;
}

// `read` decodes a message and checks the bounds of what it got.
template <class Read>
void damage(const Bytes& message, Random& random, Read read) {
  const auto is_refused = [&](const Bytes& bytes) {
    try {
      Reader in(bytes);
      read(in);
      return false;
    } catch (const Failure&) {
      return true;
    }
  };
  check(!is_refused(message));
  check(is_refused({message.begin(), message.begin() + random.below(message.size())}));
  Bytes changed = message;
  for (int i = 0; i < 20; ++i) {
    const auto at = changed.begin() + random.below(changed.size());
    if (random.below(4) == 0) {
      changed.insert(at, random.below(12), std::byte{0xff});  // makes a number huge
    } else {
      *at = static_cast<std::byte>(random());
    }
    is_refused(changed);
  }
}

void test_signature(Random& random) {
  const Signature signature = random_signature(random);
  const Bytes message = encoded(signature);
  Reader whole(message);
  check(Signature::read(whole) == signature && whole.empty());
  damage(message, random, [](Reader& in) {
    const Signature read = Signature::read(in);
    check(read.kind <= Kind::kJoin && read.op <= Op::kXor && read.root >= 0);
    check(!read.has_outputs() || read.output_rows.size() == read.tensors.size());
    for (const Layout& tensor : read.tensors) {
      check(tensor.dtype <= DType::kOpaque && tensor.shape.size() <= Layout::kMostDimensions);
      check(std::ranges::all_of(tensor.shape, [](std::int64_t length) { return length >= 0; }));
    }
  });
}

void test_rank_set(Random& random) {
  RankSet set;
  std::set<int> expected;
  for (int blocks = 1 + random.below(20); blocks > 0; --blocks) {
    const int first = random.below(kRanks);
    const int end = std::min(kRanks, first + 1 + random.below(20));
    set.add(RankSet(Block{first, end}));
    for (int rank = first; rank < end; ++rank) expected.insert(rank);
  }
  const Bytes message = encoded(set);
  Reader whole(message);
  check(std::ranges::equal(RankSet::read(whole, kRanks).list(), expected));
  damage(message, random, [](Reader& in) {
    const std::vector<int> ranks = RankSet::read(in, kRanks).list();
    check(std::ranges::is_sorted(ranks) && ranks.front() >= 0 && ranks.back() < kRanks);
  });
}

void test_status(Random& random) {
  Status status;
  status.blocked = random.below(2) != 0;
  status.pending.assign(random.below(4), std::string(random.below(200), 'p'));
  status.finished.assign(random.below(4), std::string(random.below(200), 'f'));
  const Bytes message = encoded(status);
  Reader whole(message);
  const Status read = Status::read(whole);
  check(read.blocked == status.blocked && read.pending == status.pending &&
        read.finished == status.finished);
  damage(message, random, Status::read);
}

}  // namespace

void test_decoder(unsigned seed) {
  Random random(seed);
  test_signature(random);
  test_rank_set(random);
  test_status(random);
}

}  // namespace hvd::tests
