// The encoding of what engines tell each other. All hosts have the same byte order.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "common/bytes.h"
#include "common/errors.h"

namespace hvd {

class Writer {
 public:
  explicit Writer(Bytes& out) : out_(out) {}

  // Seven bits a byte: the usual message then fits the cache line that announces it.
  void number(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) out_.push_back(static_cast<std::byte>(value | 0x80));
    out_.push_back(static_cast<std::byte>(value));
  }

  void real(double value) { number(std::bit_cast<std::uint64_t>(value) ^ kOne); }

  void bytes(ByteView value) {
    number(value.size());
    out_.insert(out_.end(), value.begin(), value.end());
  }

  void text(std::string_view value) { bytes(std::as_bytes(std::span(value))); }

  // Most reals are scale factors of 1, which this makes one byte long.
  static constexpr auto kOne = std::bit_cast<std::uint64_t>(1.0);

 private:
  Bytes& out_;
};

// Trusts nothing: whatever is out of bounds is a Failure.
class Reader {
 public:
  explicit Reader(ByteView in) : in_(in) {}

  bool empty() const { return in_.empty(); }

  std::uint64_t number(std::uint64_t most = UINT64_MAX) {
    std::uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      expect(shift < 64);
      const auto byte = static_cast<std::uint64_t>(take(1)[0]);
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) break;
    }
    expect(value <= most);
    return value;
  }

  int index(int most) { return static_cast<int>(number(most)); }

  template <class Enum>
  Enum choice(Enum last) {
    return static_cast<Enum>(number(static_cast<std::uint64_t>(last)));
  }

  // The length of a list whose items take at least a byte each.
  std::size_t count() { return number(in_.size()); }

  double real() { return std::bit_cast<double>(number() ^ Writer::kOne); }

  ByteView bytes() { return take(count()); }

  std::string_view text() {
    const ByteView value = bytes();
    return {reinterpret_cast<const char*>(value.data()), value.size()};
  }

  static void expect(bool condition) {
    if (!condition) throw Failure("received a malformed message. Do all ranks run the same hvd?");
  }

 private:
  ByteView take(std::size_t length) {
    expect(length <= in_.size());
    const ByteView taken = in_.first(length);
    in_ = in_.subspan(length);
    return taken;
  }

  ByteView in_;
};

}  // namespace hvd
