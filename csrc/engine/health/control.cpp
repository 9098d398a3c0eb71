#include "engine/health/control.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/text.h"

namespace hvd {
namespace {

// Holds a question with the longest name, and a departure from the most process sets.
constexpr std::size_t kLongestMessage = std::size_t{64} << 10;

std::vector<int> everyone(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

Control::Control(Transport& transport, Reporter reporter)
    : rank_(transport.rank()),
      size_(transport.size()),
      reporter_(std::move(reporter)),
      channel_(transport, kChannel, everyone(size_)),
      inbox_(kLongestMessage) {}

void Control::poll() {
  const std::scoped_lock lock(mutex_);
  while (std::ssize(departures_) < size_ - 1) {
    if (!receiving_) receiving_ = channel_.receive_from_any(inbox_);
    if (!receiving_ || !receiving_->done()) break;
    receiving_.reset();
    handle(Reader(inbox_));
  }
  outgoing_.remove_if(
      [](Outgoing& sent) { return std::ranges::all_of(sent.transfers, &Transfer::done); });
}

void Control::abort(ContextId set, std::uint64_t rounds, std::span<const int> ranks,
                    const Failure& why) {
  const std::scoped_lock lock(mutex_);
  Bytes message = begin(Topic::kAbort);
  Writer out(message);
  out.number(set);
  out.number(rounds);
  out.number(static_cast<std::uint64_t>(why.kind()));
  out.text(std::string_view(why.what()).substr(0, kLongestMessage / 2));
  send(std::move(message), ranks);
}

void Control::leave(const std::map<ContextId, std::uint64_t>& rounds) {
  const std::scoped_lock lock(mutex_);
  Bytes message = begin(Topic::kLeave);
  Writer out(message);
  out.number(loose_ends_ ? 1 : 0);
  out.number(rounds.size());
  for (const auto& [set, count] : rounds) {
    out.number(set);
    out.number(count);
  }
  send(std::move(message), everyone(size_));
  left_ = true;
}

std::optional<Failure> Control::abort_reason(ContextId set, std::uint64_t round,
                                             std::span<const int> members) {
  const std::scoped_lock lock(mutex_);
  const auto aborted = aborts_.find(set);
  if (aborted != aborts_.end() && aborted->second.rounds <= round) {
    return aborted->second.why;
  }
  std::vector<int> gone;
  for (auto& [rank, rounds] : departures_) {
    if (std::ranges::binary_search(members, rank) && rounds[set] <= round) gone.push_back(rank);
  }
  if (gone.empty()) return std::nullopt;
  return Failure(
      ErrorKind::kPeerLost,
      "Horovod has been shut down on " + ranks_text(gone) +
          ", which exited or called shutdown before this collective. Have every rank make the same "
          "calls, or call join on those that finish early.");
}

std::vector<int> Control::remaining() {
  const std::scoped_lock lock(mutex_);
  std::vector<int> ranks = everyone(size_);
  std::erase_if(ranks, [&](int rank) { return departures_.contains(rank); });
  return ranks;
}

void Control::ask(ContextId set, std::string_view name, std::span<const int> ranks) {
  const std::scoped_lock lock(mutex_);
  Inquiry& inquiry = inquiries_[set];
  inquiry = {inquiry.number + 1, {{rank_, reporter_(set, name)}}};
  Bytes message = begin(Topic::kQuery);
  Writer out(message);
  out.number(set);
  out.number(inquiry.number);
  out.text(name);
  send(std::move(message), ranks);
}

bool Control::all_have_answered(ContextId set, std::span<const int> ranks) {
  const std::scoped_lock lock(mutex_);
  const Statuses& statuses = inquiries_[set].statuses;
  return std::ranges::all_of(ranks, [&](int rank) { return statuses.contains(rank); });
}

Statuses Control::take_statuses(ContextId set) {
  const std::scoped_lock lock(mutex_);
  return std::exchange(inquiries_[set].statuses, {});
}

bool Control::delivered() {
  poll();
  const std::scoped_lock lock(mutex_);
  return outgoing_.empty();
}

bool Control::all_have_left() {
  poll();
  const std::scoped_lock lock(mutex_);
  return left_ && outgoing_.empty() && std::ssize(departures_) == size_ - 1;
}

Bytes Control::begin(Topic topic) const {
  Bytes message;
  Writer out(message);
  out.number(static_cast<std::uint64_t>(topic));
  out.number(rank_);
  return message;
}

void Control::send(Bytes message, std::span<const int> ranks) {
  if (left_) return;
  Outgoing& sent = outgoing_.emplace_back(Outgoing{std::move(message), {}});
  for (const int rank : ranks) {
    if (rank != rank_) sent.transfers.push_back(channel_.send(rank, sent.message));
  }
}

void Control::handle(Reader in) {
  const Topic topic = in.choice(Topic::kStatus);
  const int sender = in.index(size_ - 1);
  switch (topic) {
    case Topic::kAbort: {
      const ContextId set = in.number();
      const std::uint64_t rounds = in.number();
      const ErrorKind kind = in.choice(ErrorKind::kOther);
      aborts_.try_emplace(set, Abort{rounds, {kind, std::string(in.text())}});
      return;
    }
    case Topic::kLeave: {
      if (in.number(1) != 0) loose_ends_ = true;
      auto& rounds = departures_[sender];
      for (std::size_t left = in.count(); left > 0; --left) {
        const ContextId set = in.number();
        rounds[set] = in.number();
      }
      return;
    }
    case Topic::kQuery: return send_status(sender, in);
    case Topic::kStatus: return note_status(sender, in);
  }
}

void Control::send_status(int asker, Reader& in) {
  const ContextId set = in.number();
  const std::uint64_t number = in.number();
  const Status status = reporter_(set, in.text());
  Bytes message = begin(Topic::kStatus);
  Writer out(message);
  out.number(set);
  out.number(number);
  status.write(out);
  send(std::move(message), {&asker, 1});
}

void Control::note_status(int sender, Reader& in) {
  Inquiry& inquiry = inquiries_[in.number()];
  if (in.number() == inquiry.number) inquiry.statuses[sender] = Status::read(in);
}

}  // namespace hvd
