// A file that is a whole JSON array after every write, so that it loads while the job runs and
// however the job ends. A full disk ends the file, and not the job.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace hvd {

class TraceFile {
 public:
  // Empties the file. Throws std::system_error.
  explicit TraceFile(std::string path);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  const std::string& path() const { return path_; }
  bool is_full() const { return is_full_; }
  // Where the next events will go.
  std::size_t length() const { return length_; }

  // Each event has a comma before it.
  void append(std::string events);
  void overwrite(std::size_t offset, std::string_view text) const;

 private:
  bool write(std::size_t offset, std::string_view text) const;

  std::string path_;
  int file_;
  std::size_t length_ = 0;  // up to the closing bracket
  bool is_full_ = false;
};

}  // namespace hvd
