#include "engine/health/control.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/text.h"

namespace hvd {

Control::Control(Transport& transport, Reporter reporter, Addressee addressee)
    : rank_(transport.rank()),
      size_(transport.size()),
      reporter_(std::move(reporter)),
      addressee_(std::move(addressee)),
      courier_(transport, [this](Reader in) { handle(in); }) {}

void Control::poll() {
  const std::scoped_lock lock(mutex_);
  courier_.poll();
}

void Control::abort(ContextId set, const Abort& notice, std::span<const int> partners) {
  const std::scoped_lock lock(mutex_);
  const Bytes message = abort_message(set, notice);
  courier_.tell(message, partners);
  courier_.tell_all(message);  // for a member in mid-transfer, whose partners may be done
}

void Control::pass_on(ContextId set, const Abort& notice, std::span<const int> partners) {
  const std::scoped_lock lock(mutex_);
  aborts_.insert({set, {rank_, notice}});
  courier_.tell(abort_message(set, notice), partners);
}

void Control::leave(const std::map<ContextId, std::uint64_t>& rounds,
                    const std::set<int>& partners) {
  const std::scoped_lock lock(mutex_);
  Bytes message = begin(Topic::kLeave);
  Writer out(message);
  out.number(loose_ends_ ? 1 : 0);
  out.number(rounds.size());
  for (const auto& [set, count] : rounds) {
    out.number(set);
    // Where the end of a set is known already, this must not overtake the news of its cause.
    const auto [first, end] = aborts_.equal_range(set);
    const bool passed_on =
        std::any_of(first, end, [&](const auto& known) { return known.second.first == rank_; });
    out.number(passed_on ? UINT64_MAX : count);
  }
  courier_.tell(message, std::vector(partners.begin(), partners.end()));
  courier_.tell_all_finally(message);
}

std::optional<Control::Abort> Control::abort_reason(ContextId set, std::uint64_t round,
                                                    std::span<const int> members) {
  const std::scoped_lock lock(mutex_);
  const auto is_member = [&](int rank) {
    return std::ranges::find(members, rank) != members.end();
  };
  for (auto [at, end] = aborts_.equal_range(set); at != end; ++at) {
    const auto& [sender, notice] = at->second;
    if (notice.rounds <= round && is_member(sender)) return notice;
  }
  if (departures_.empty()) return std::nullopt;
  std::vector<int> gone;
  for (const int rank : members) {
    const auto departure = departures_.find(rank);
    if (departure != departures_.end() && departure->second[set] <= round) gone.push_back(rank);
  }
  if (gone.empty()) return std::nullopt;
  return Abort{departures_[gone[0]][set],
               {ErrorKind::kPeerLost,
                "Horovod has been shut down on " + ranks_text(gone) +
                    ", which exited or called shutdown before this collective. Have every rank "
                    "make the same calls, or call join on those that finish early."}};
}

std::optional<Failure> Control::failure() {
  const std::scoped_lock lock(mutex_);
  return courier_.failure();
}

std::vector<int> Control::remaining() {
  const std::scoped_lock lock(mutex_);
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (!departures_.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Control::ask(ContextId set, std::string_view name, std::span<const int> ranks) {
  const std::scoped_lock lock(mutex_);
  Inquiry& inquiry = inquiries_[set];
  inquiry = {inquiry.number + 1, {{rank_, reporter_(set, name)}}, Clock::now()};
  Bytes message = begin(Topic::kQuery);
  Writer out(message);
  out.number(set);
  out.number(inquiry.number);
  out.text(name);
  courier_.tell(message, ranks);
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

Clock::time_point Control::last_question(ContextId set) {
  const std::scoped_lock lock(mutex_);
  return inquiries_[set].last_question;
}

void Control::post(Parcel kind, ByteView contents) {
  const std::scoped_lock lock(mutex_);
  if (rank_ == 0) return addressee_(rank_, kind, contents);
  ++parcel_balance_;
  do {
    const ByteView part = contents.first(std::min(contents.size(), Courier::kLongestMessage / 2));
    contents = contents.subspan(part.size());
    Bytes message = begin(Topic::kParcel);
    Writer out(message);
    out.number(static_cast<std::uint64_t>(kind));
    out.bytes(part);
    out.number(contents.size());
    courier_.tell(message, std::array{0});
  } while (!contents.empty());
}

bool Control::delivered() {
  poll();
  const std::scoped_lock lock(mutex_);
  return courier_.delivered();
}

bool Control::all_have_left() {
  poll();
  const std::scoped_lock lock(mutex_);
  return courier_.finished() && !courier_.failure();
}

Bytes Control::begin(Topic topic) const {
  Bytes message;
  Writer out(message);
  out.number(static_cast<std::uint64_t>(topic));
  out.number(rank_);
  return message;
}

Bytes Control::abort_message(ContextId set, const Abort& notice) const {
  Bytes message = begin(Topic::kAbort);
  Writer out(message);
  out.number(set);
  out.number(notice.rounds);
  out.number(static_cast<std::uint64_t>(notice.why.kind()));
  out.text(std::string_view(notice.why.what()).substr(0, Courier::kLongestMessage / 2));
  return message;
}

void Control::handle(Reader in) {
  const Topic topic = in.choice(Topic::kStatus);
  const int sender = in.index(size_ - 1);
  switch (topic) {
    case Topic::kAbort: {
      const ContextId set = in.number();
      const std::uint64_t rounds = in.number();
      const ErrorKind kind = in.choice(ErrorKind::kOther);
      aborts_.insert({set, {sender, {rounds, {kind, std::string(in.text())}}}});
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
    case Topic::kParcel: return take_parcel(sender, in);
    case Topic::kQuery: return send_status(sender, in);
    case Topic::kStatus: return note_status(sender, in);
  }
}

void Control::take_parcel(int sender, Reader& in) {
  const Parcel kind = in.choice(Parcel::kLedger);
  const ByteView part = in.bytes();
  Bytes& contents = partial_parcels_[sender];
  contents.insert(contents.end(), part.begin(), part.end());
  if (const bool has_more = in.number() > 0; has_more) return;
  addressee_(sender, kind, partial_parcels_.extract(sender).mapped());
  --parcel_balance_;
}

void Control::send_status(int asker, Reader& in) {
  const ContextId set = in.number();
  const std::uint64_t number = in.number();
  inquiries_[set].last_question = Clock::now();
  const Status status = reporter_(set, in.text());
  Bytes message = begin(Topic::kStatus);
  Writer out(message);
  out.number(set);
  out.number(number);
  status.write(out);
  courier_.tell(message, {&asker, 1});
}

void Control::note_status(int sender, Reader& in) {
  Inquiry& inquiry = inquiries_[in.number()];
  if (in.number() == inquiry.number) inquiry.statuses[sender] = Status::read(in);
}

}  // namespace hvd
