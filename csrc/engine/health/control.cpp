#include "engine/health/control.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/text.h"

namespace hvd {
namespace {

// Holds a question with the longest name, and a goodbye from the most process sets.
constexpr std::size_t kLongestMessage = std::size_t{64} << 10;

std::vector<int> everyone(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

Control::Control(mpi::Handle comm, int rank, int size, Answerer answerer)
    : rank_(rank),
      size_(size),
      answerer_(std::move(answerer)),
      channel_(comm, kTag, everyone(size)),
      inbox_(kLongestMessage) {}

void Control::poll() {
  const std::scoped_lock lock(mutex_);
  while (std::ssize(goodbyes_) < size_ - 1) {
    if (!receiving_) receiving_ = channel_.receive_from_any(inbox_);
    if (!receiving_ || !receiving_->done()) break;
    receiving_.reset();
    handle(Reader(inbox_));
  }
  outgoing_.remove_if(
      [](Outgoing& sent) { return std::ranges::all_of(sent.transfers, &Transfer::done); });
}

void Control::resign(Serial set, std::uint64_t rounds, std::span<const int> ranks,
                     const std::string& why) {
  const std::scoped_lock lock(mutex_);
  Bytes message = begin(Topic::kResignation);
  Writer out(message);
  out.number(set);
  out.number(rounds);
  out.text(std::string_view(why).substr(0, kLongestMessage / 2));
  send(std::move(message), ranks);
}

void Control::say_goodbye(const std::map<Serial, std::uint64_t>& rounds) {
  const std::scoped_lock lock(mutex_);
  Bytes message = begin(Topic::kGoodbye);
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

std::optional<std::string> Control::obstacle(Serial set, std::uint64_t round,
                                             std::span<const int> members) {
  const std::scoped_lock lock(mutex_);
  const auto resignation = resignations_.find(set);
  if (resignation != resignations_.end() && resignation->second.rounds <= round) {
    return resignation->second.why;
  }
  std::vector<int> gone;
  for (auto& [rank, rounds] : goodbyes_) {
    if (std::ranges::binary_search(members, rank) && rounds[set] <= round) gone.push_back(rank);
  }
  if (gone.empty()) return std::nullopt;
  return "Horovod has been shut down on " + ranks_text(gone) +
         ", which exited or called shutdown before this collective. Have every rank make the same "
         "calls, or call join on those that finish early.";
}

std::vector<int> Control::remaining() {
  const std::scoped_lock lock(mutex_);
  std::vector<int> ranks = everyone(size_);
  std::erase_if(ranks, [&](int rank) { return goodbyes_.contains(rank); });
  return ranks;
}

void Control::ask(Serial set, std::string_view name, std::span<const int> ranks) {
  const std::scoped_lock lock(mutex_);
  Inquiry& inquiry = inquiries_[set];
  inquiry = {inquiry.number + 1, {{rank_, answerer_(set, name)}}};
  Bytes message = begin(Topic::kQuestion);
  Writer out(message);
  out.number(set);
  out.number(inquiry.number);
  out.text(name);
  send(std::move(message), ranks);
}

bool Control::all_have_answered(Serial set, std::span<const int> ranks) {
  const std::scoped_lock lock(mutex_);
  const Answers& answers = inquiries_[set].answers;
  return std::ranges::all_of(ranks, [&](int rank) { return answers.contains(rank); });
}

Answers Control::take_answers(Serial set) {
  const std::scoped_lock lock(mutex_);
  return std::exchange(inquiries_[set].answers, {});
}

bool Control::delivered() {
  poll();
  const std::scoped_lock lock(mutex_);
  return outgoing_.empty();
}

bool Control::all_have_left() {
  poll();
  const std::scoped_lock lock(mutex_);
  return left_ && outgoing_.empty() && std::ssize(goodbyes_) == size_ - 1;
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
  const Topic topic = in.choice(Topic::kAnswer);
  const int sender = in.index(size_ - 1);
  switch (topic) {
    case Topic::kResignation: {
      const Serial set = in.number();
      const std::uint64_t rounds = in.number();
      resignations_.try_emplace(set, Resignation{rounds, std::string(in.text())});
      return;
    }
    case Topic::kGoodbye: {
      if (in.number(1) != 0) loose_ends_ = true;
      auto& rounds = goodbyes_[sender];
      for (std::size_t left = in.count(); left > 0; --left) {
        const Serial set = in.number();
        rounds[set] = in.number();
      }
      return;
    }
    case Topic::kQuestion: return answer(sender, in);
    case Topic::kAnswer: return note_answer(sender, in);
  }
}

void Control::answer(int asker, Reader& in) {
  const Serial set = in.number();
  const std::uint64_t number = in.number();
  const Answer answer = answerer_(set, in.text());
  Bytes message = begin(Topic::kAnswer);
  Writer out(message);
  out.number(set);
  out.number(number);
  answer.write(out);
  send(std::move(message), {&asker, 1});
}

void Control::note_answer(int sender, Reader& in) {
  Inquiry& inquiry = inquiries_[in.number()];
  if (in.number() == inquiry.number) inquiry.answers[sender] = Answer::read(in);
}

}  // namespace hvd
