#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace hvd {

// How a request can end without a result. hvd/exceptions.py has a class for each.
enum class ErrorKind : std::uint8_t {
  // Every member gets these two, and the process set stays usable.
  kMismatch,  // the ranks asked for different things
  kLocal,     // some rank could not do its part
  // After these, the process set takes no more requests.
  kPeerLost,
  kTimeout,
  kShutDown,  // on this rank
  kOther,     // this rank broke off a transfer; or, outside a request, a call was refused
};

// A collective that could not be done, through no bug of ours. Python's HorovodInternalError.
class Failure : public std::runtime_error {
 public:
  explicit Failure(const std::string& text) : Failure(ErrorKind::kOther, text) {}
  Failure(ErrorKind kind, const std::string& text, std::string cause = {})
      : std::runtime_error(text), kind_(kind), cause_(std::move(cause)) {}

  ErrorKind kind() const { return kind_; }
  bool leaves_set_usable() const { return kind_ <= ErrorKind::kLocal; }
  // Of a local error: what the front end that submitted it calls its class.
  const std::string& cause() const { return cause_; }

 private:
  ErrorKind kind_;
  std::string cause_;
};

}  // namespace hvd
