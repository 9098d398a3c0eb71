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

std::string state(const Statuses& statuses, int rank) {
  const auto found = statuses.find(rank);
  if (found == statuses.end()) return "no answer";
  const Status& status = found->second;
  return (status.pending.empty() ? "nothing pending" : "waiting for " + joined(status.pending)) +
         "; last finished " + (status.finished.empty() ? "nothing" : joined(status.finished)) +
         status.stacks;
}

}  // namespace

void Status::write(Writer& out) const {
  for (const bool flag : {has_it, is_new, blocked}) out.number(flag ? 1 : 0);
  for (const auto* labels : {&pending, &finished}) {
    out.number(labels->size());
    for (const std::string& label : *labels) out.text(label);
  }
  out.text(stacks);
}

Status Status::read(Reader& in) {
  Status status;
  for (bool* flag : {&status.has_it, &status.is_new, &status.blocked}) *flag = in.number(1) != 0;
  for (auto* labels : {&status.pending, &status.finished}) {
    labels->resize(in.count());
    for (std::string& label : *labels) label = in.text();
  }
  status.stacks = in.text();
  return status;
}

std::string status_text(const Statuses& statuses, const std::vector<int>& ranks) {
  std::map<std::string, std::vector<int>> by_state;
  for (const int rank : ranks) by_state[state(statuses, rank)].push_back(rank);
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
