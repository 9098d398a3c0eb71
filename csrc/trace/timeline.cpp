#include "trace/timeline.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "common/text.h"

namespace hvd {
namespace {

constexpr std::string_view kClosing = "\n]\n";

std::string named(std::string_view name) { return R"("name": ")" + std::string(name) + '"'; }

std::string kind_text(const Signature& signature) {
  std::string text(signature.op == Op::kAdasum ? "adasum" : name_of(signature.kind));
  std::ranges::transform(text, text.begin(), [](char c) { return std::toupper(c); });
  return text;
}

std::string metadata(std::uint64_t pid, const std::string& arguments) {
  const std::string start = R"({"ph": "M", "pid": )" + std::to_string(pid) + ", ";
  return start + named("process_name") + R"(, "args": {)" + arguments + "}},\n" + start +
         named("process_sort_index") + R"(, "args": {"sort_index": )" + std::to_string(pid) + "}}";
}

template <class Duration>
std::string micros(Duration duration) {
  return std::to_string(std::chrono::duration_cast<std::chrono::microseconds>(duration).count());
}

}  // namespace

void Timeline::start(const std::string& path, bool marks_rounds) {
  const std::scoped_lock lock(mutex_);
  marks_rounds_ = marks_rounds;
  if (recording_ && path == path_) return;
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (file < 0) throw std::system_error(errno, std::generic_category());
  if (file_ >= 0) close(file_);
  file_ = file;
  path_ = path;
  length_ = last_pid_ = 0;
  pids_.clear();
  rows_.clear();
  start_ = Clock::now();
  recording_ = true;
  const auto epoch = std::chrono::system_clock::now().time_since_epoch();
  append("[\n" + metadata(0, R"("start_time_since_epoch_in_micros": )" + micros(epoch)));
}

void Timeline::stop() {
  const std::scoped_lock lock(mutex_);
  recording_ = false;
  if (file_ >= 0) close(std::exchange(file_, -1));
}

void Timeline::round_opened() {
  const std::scoped_lock lock(mutex_);
  if (marks_rounds_) append(event('i', 0, named("CYCLE_START") + R"(, "s": "g")"));
}

void Timeline::submitted(const Request& request) {
  const std::scoped_lock lock(mutex_);
  const std::string name = label(request);
  std::string events;
  const auto known = pids_.find(name);
  const std::uint64_t pid = known != pids_.end() ? known->second : ++last_pid_;
  if (known == pids_.end()) {
    events = ",\n" + metadata(pid, named(name));
    const bool is_numbered =
        name.find(kUnnamed) != std::string::npos || request.signature.kind == Kind::kMessage;
    if (!is_numbered) pids_.emplace(name, pid);
  }
  rows_[&request] = {pid, 1};
  append(events + event('B', pid, named("NEGOTIATE_" + kind_text(request.signature))));
}

void Timeline::announced(const Request& request, std::span<const int> ranks) {
  const std::scoped_lock lock(mutex_);
  const auto row = rows_.find(&request);
  if (row == rows_.end()) return;  // submitted before the recording began
  std::string events;
  for (const int rank : ranks) {
    events += event('X', row->second.pid, named(std::to_string(rank)) + R"(, "dur": 0)");
  }
  append(events);
}

void Timeline::started(const Request& request) {
  const std::scoped_lock lock(mutex_);
  const auto row = rows_.find(&request);
  if (row == rows_.end()) return;
  const std::uint64_t pid = row->second.pid;
  const std::string kind = kind_text(request.signature);
  const std::string activity = kind == "BROADCAST" ? "BCAST"
                               : kind == "ADASUM"  ? "ADASUM_ALLREDUCE"
                                                   : kind;
  row->second.depth = 2;
  append(event('E', pid, "") + event('B', pid, named(kind)) +
         event('B', pid, named("MPI_" + activity)));
}

void Timeline::finished(const Request& request) {
  const std::scoped_lock lock(mutex_);
  const auto row = rows_.extract(&request);
  if (row.empty()) return;
  std::string arguments;
  if (!request.signature.tensors.empty()) {
    const Layout& tensor = request.signature.tensors[0];
    arguments = R"("args": {"dtype": ")" + tensor.dtype_text() + R"(", "shape": ")" +
                list_text(tensor.shape) + R"("})";
  }
  const auto [pid, depth] = row.mapped();
  const std::string inner = depth > 1 ? event('E', pid, "") : "";
  append(inner + event('E', pid, arguments));
}

std::string Timeline::event(char phase, std::uint64_t pid, std::string_view rest) const {
  return std::string(",\n{\"ph\": \"") + phase + R"(", "pid": )" + std::to_string(pid) +
         R"(, "ts": )" + micros(Clock::now() - start_) + (rest.empty() ? "" : ", ") +
         std::string(rest) + "}";
}

void Timeline::append(const std::string& events) {
  if (!recording_) return;
  const auto write = [&](const std::string& text) {
    return pwrite(file_, text.data(), text.size(), static_cast<off_t>(length_)) == std::ssize(text);
  };
  if (write(events + std::string(kClosing))) {
    length_ += events.size();
    return;
  }
  // A full disk ends the recording, not the job. What was recorded stays loadable.
  recording_ = false;
  const bool whole =
      ftruncate(file_, static_cast<off_t>(length_)) == 0 && write(std::string(kClosing));
  std::fprintf(stderr, "[hvd] the timeline %s %s: it cannot be written to. Is the disk full?\n",
               escaped(path_).c_str(), whole ? "ends here" : "is cut short");
}

}  // namespace hvd
