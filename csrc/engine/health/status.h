// What a rank says of itself when another asks why a wait is so long.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/wire.h"

namespace hvd {

struct Status {
  bool has_it = false;   // the request that was asked about is pending
  bool is_new = false;   // and so lately, that the others may not have heard
  bool blocked = false;  // a caller has been waiting for seconds, and nothing has matched
  // The labels of a few requests in any process set, each list in the order of submission.
  std::vector<std::string> pending, finished;
  // Where its threads are, if it is set to tell. Each line starts with a newline.
  std::string stacks;

  void write(Writer& out) const;
  static Status read(Reader& in);
};

using Statuses = std::map<int, Status>;  // by global rank

// A line for each group of `ranks` that are in the same state. Each line starts with a newline.
std::string status_text(const Statuses& statuses, const std::vector<int>& ranks);

}  // namespace hvd
