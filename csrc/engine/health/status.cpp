#include "engine/health/status.h"

#include <utility>

#include "common/text.h"

namespace hvd {
namespace {

// Beyond this, a report on a large job would scroll its first lines away.
constexpr std::size_t kMostLines = 16;

std::string joined(const std::vector<std::string>& labels) {
  std::string text;
  for (const std::string& label : labels) text += (text.empty() ? "" : ", ") + label;
  return text;
}

std::string state(const Answers& answers, int rank) {
  const auto found = answers.find(rank);
  if (found == answers.end()) return "no answer, so busy outside hvd, stopped or cut off";
  const Answer& answer = found->second;
  return (answer.pending.empty() ? "nothing pending" : "waiting for " + joined(answer.pending)) +
         "; last finished " + (answer.finished.empty() ? "nothing" : joined(answer.finished));
}

}  // namespace

void Answer::write(Writer& out) const {
  for (const bool flag : {has_it, stalled, blocked}) out.number(flag ? 1 : 0);
  for (const auto* labels : {&pending, &finished}) {
    out.number(labels->size());
    for (const std::string& label : *labels) out.text(label);
  }
}

Answer Answer::read(Reader& in) {
  Answer answer;
  for (bool* flag : {&answer.has_it, &answer.stalled, &answer.blocked}) *flag = in.number(1) != 0;
  for (auto* labels : {&answer.pending, &answer.finished}) {
    labels->resize(in.count());
    for (std::string& label : *labels) label = in.text();
  }
  return answer;
}

std::string whereabouts(const Answers& answers, const std::vector<int>& ranks) {
  std::map<std::string, std::vector<int>> by_state;
  for (const int rank : ranks) by_state[state(answers, rank)].push_back(rank);
  std::map<std::vector<int>, std::string> lines;
  for (auto& [text, group] : by_state) lines.emplace(std::move(group), text);

  std::string text;
  std::size_t shown = 0;
  for (const auto& [group, line] : lines) {
    if (shown++ == kMostLines) {
      return text + "\n  and " + std::to_string(lines.size() - kMostLines) + " more groups";
    }
    text += "\n  " + ranks_text(group) + ": " + line;
  }
  return text;
}

}  // namespace hvd
