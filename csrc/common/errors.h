#pragma once

#include <stdexcept>

namespace hvd {

// A collective that could not be done, through no bug of ours. Python's HorovodInternalError.
class Failure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace hvd
