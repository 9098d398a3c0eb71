#include "engine/health/courier.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "collectives/group/pairing.h"

namespace hvd {
namespace {

constexpr std::size_t kTallyBytesPerRank = 16;

std::vector<int> everyone(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<int> tree_neighbours(int rank, int size) {
  std::vector<int> ranks;
  for (const Pairing::Step& step : Pairing(size).steps_from_first(rank)) ranks.push_back(step.peer);
  return ranks;
}

}  // namespace

Courier::Courier(Transport& transport, Recipient recipient)
    : rank_(transport.rank()),
      size_(transport.size()),
      branches_(tree_neighbours(rank_, size_)),
      recipient_(std::move(recipient)),
      channel_(transport, kChannel, everyone(size_)),
      inbox_(kLongestMessage + (size_ * kTallyBytesPerRank)) {}

template <class Work>
void Courier::attempt(Work work) {
  if (failure_) return;
  try {
    work();
  } catch (const Failure& failure) {
    failure_.emplace(ErrorKind::kPeerLost, failure.what());
  }
}

void Courier::poll() {
  attempt([&] {
    while (expects_more()) {
      if (!receiving_) receiving_ = channel_.receive_from_any(inbox_);
      if (!receiving_ || !receiving_->done()) break;
      receiving_.reset();
      open(Reader(inbox_));
    }
    outgoing_.remove_if(
        [](Outgoing& sent) { return std::ranges::all_of(sent.transfers, &Transfer::done); });
  });
}

void Courier::tell(ByteView message, std::span<const int> ranks) {
  if (has_left_) return;
  for (const int rank : ranks) ++told_[rank];
  send(Route::kDirect, message, ranks, rank_);
}

void Courier::tell_all(ByteView message) {
  if (!has_left_) send(Route::kRelayed, message, branches_, rank_);
}

void Courier::tell_all_finally(ByteView message) {
  if (std::exchange(has_left_, true)) return;
  Bytes contents;
  Writer out(contents);
  out.number(told_.size());
  for (const auto& [rank, count] : told_) {
    out.number(rank);
    out.number(count);
  }
  contents.insert(contents.end(), message.begin(), message.end());
  send(Route::kRelayedLast, contents, branches_, rank_);
}

void Courier::send(Route route, ByteView contents, std::span<const int> ranks, int except) {
  attempt([&] {
    Outgoing& sent = outgoing_.emplace_back();
    Writer out(sent.packet);
    out.number(static_cast<std::uint64_t>(route));
    out.number(rank_);
    out.bytes(contents);
    for (const int rank : ranks) {
      if (rank != except) sent.transfers.push_back(channel_.send(rank, sent.packet));
    }
  });
}

void Courier::open(Reader packet) {
  const Route route = packet.choice(Route::kRelayedLast);
  const int sender = packet.index(size_ - 1);
  const ByteView contents = packet.bytes();
  if (route == Route::kDirect) {
    ++heard_;
  } else {
    send(route, contents, branches_, sender);
  }
  Reader in(contents);
  if (route == Route::kRelayedLast) {
    ++last_words_;
    for (std::size_t left = in.count(); left > 0; --left) {
      const int rank = in.index(size_ - 1);
      const std::uint64_t count = in.number();
      if (rank == rank_) due_ += count;
    }
  }
  recipient_(in);
}

}  // namespace hvd
