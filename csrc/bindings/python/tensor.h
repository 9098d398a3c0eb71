// A caller's tensor, as memory that the core can read and write.
//
// A *plain* tensor is contiguous, numeric and in host memory, and is read here directly: Python
// takes longer to prepare a small tensor than ranks take to exchange it. Any other goes through its
// adapter, which makes a buffer of it or explains why it cannot.
#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "bindings/python/adapter.h"
#include "bindings/python/gpu.h"
#include "request/request.h"

namespace hvd {

class Tensor {
 public:
  enum class Use : std::uint8_t {
    kRead,
    kWrite,
    kOwn,          // written, and out of the program's reach meanwhile, so that it needs no checks
    kGatherLater,  // read, and the pattern of a result that is made after the call has returned
  };

  // Fills in `layout`, and adds to `streams` the one that a GPU tensor must follow.
  void read(std::string_view operation, pybind11::handle given, Use use, Layout& layout,
            Streams& streams);

  // A new tensor like this one, which has `layout`, but for its rows if those are given.
  Tensor empty_like(const Layout& layout, std::optional<std::size_t> rows, Streams& streams) const;

  explicit operator bool() const { return adapter_ != nullptr; }
  std::byte* data() const { return data_; }
  bool is_plain() const { return plain_; }
  pybind11::object device() const { return adapter_->call(methods().device_of, given_); }

  // Each of these returns a request's result, once that is done.
  // The caller's own tensor, now holding what the core wrote.
  pybind11::object written(bool may_have_moved) const;
  // What `empty_like` made, as the kind of thing that the caller gave.
  pybind11::object filled() const;
  // The rows that the back end gathered for this input, which has `layout`.
  pybind11::object gathered(const Layout& layout, Operand& operand) const;

  // How many tensors were read without their adapter. Tests tell by this which path was taken.
  static std::uint64_t plain_count();

 private:
  bool read_if_plain(Use use, Layout& layout);
  void follow_move() const;
  void read_buffer(Layout* layout, Streams& streams);

  const Adapter* adapter_ = nullptr;
  pybind11::object given_, buffer_;
  pybind11::object owner_;  // of the memory
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;  // these two, of a plain tensor
  DType dtype_ = DType::kOpaque;
  bool plain_ = false, plain_numpy_ = false;  // the second needs no adapter at all
  bool own_ = false;
};

}  // namespace hvd
