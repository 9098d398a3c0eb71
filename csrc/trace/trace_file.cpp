#include "trace/trace_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "common/text.h"

namespace hvd {

constexpr std::string_view kClosing = "\n]\n";

TraceFile::TraceFile(std::string path)
    : path_(std::move(path)),
      file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (file_ < 0) throw std::system_error(errno, std::generic_category());
}

TraceFile::~TraceFile() { close(file_); }

void TraceFile::append(std::string events) {
  if (is_full_ || events.empty()) return;
  if (length_ == 0) events[0] = '[';
  if (write(length_, events.append(kClosing))) {
    length_ += events.size() - kClosing.size();
    return;
  }
  is_full_ = true;
  const bool whole = ftruncate(file_, static_cast<off_t>(length_)) == 0 && write(length_, kClosing);
  std::fprintf(stderr, "[hvd] the timeline %s %s: it cannot be written to. Is the disk full?\n",
               escaped(path_).c_str(), whole ? "ends here" : "is cut short");
}

void TraceFile::overwrite(std::size_t offset, std::string_view text) const {
  if (offset + text.size() <= length_) write(offset, text);
}

bool TraceFile::write(std::size_t offset, std::string_view text) const {
  return pwrite(file_, text.data(), text.size(), static_cast<off_t>(offset)) == std::ssize(text);
}

}  // namespace hvd
