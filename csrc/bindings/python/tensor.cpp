#include "bindings/python/tensor.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "bindings/python/buffers.h"

namespace py = pybind11;

namespace hvd {
namespace {

// Copying a longer result takes more time than a library does to adopt its memory, and a shorter
// one less.
constexpr std::size_t kMostCopiedBytes = std::size_t{16} << 10;

std::uint64_t plain_tensors = 0;  // guarded by the GIL

bool writes(Tensor::Use use) { return use == Tensor::Use::kWrite || use == Tensor::Use::kOwn; }

[[noreturn]] void refuse_change() {
  throw py::value_error(
      "synchronize: a tensor changed its dtype, size, strides or device while its collective was "
      "pending. Synchronize before changing it.");
}

Extents with_rows(const Layout& layout, std::size_t rows) {
  Extents shape = layout.shape;
  shape[0] = static_cast<std::int64_t>(rows);
  return shape;
}

}  // namespace

void Tensor::read(std::string_view operation, py::handle given, Use use, Layout& layout,
                  Streams& streams) {
  adapter_ = &Adapter::of(operation, given);
  given_ = py::reinterpret_borrow<py::object>(given);
  plain_ = adapter_->may_be_plain() && read_if_plain(use, layout);
  if (plain_) {
    ++plain_tensors;
    return;
  }
  buffer_ = adapter_->call(methods().buffer, py::str(operation), given_, py::bool_(writes(use)));
  read_buffer(&layout, streams);
}

bool Tensor::read_if_plain(Use use, Layout& layout) {
  data_ = borrow_if_plain(given_, writes(use), layout);
  if (data_ == nullptr) return false;
  buffer_ = given_;
  plain_numpy_ = is_numpy(given_);
  own_ = use == Use::kOwn;
  if (plain_numpy_ || own_) return true;
  // `model.half()` changes a tensor's dtype in place. An adapter's buffer would keep the old one.
  if (use == Use::kGatherLater) return false;
  bytes_ = layout.bytes();
  dtype_ = layout.dtype;
  owner_ = adapter_->call(methods().hold, given_, py::int_(bytes_));
  return !owner_.is_none();
}

void Tensor::read_buffer(Layout* layout, Streams& streams) {
  owner_ = adapter_->call(methods().exported, buffer_);
  data_ = is_gpu_buffer(owner_) ? borrow_from_gpu(owner_, layout, streams) : borrow(owner_, layout);
}

Tensor Tensor::empty_like(const Layout& layout, std::optional<std::size_t> rows,
                          Streams& streams) const {
  Tensor output;
  output.adapter_ = adapter_;
  output.given_ = given_;
  output.plain_ = plain_;
  if (plain_numpy_) {
    output.buffer_ =
        rows ? numpy_like(given_, with_rows(layout, *rows)) : numpy_like(given_, layout.shape);
  } else if (rows) {
    output.buffer_ = adapter_->call(methods().empty, buffer_, as_tuple(with_rows(layout, *rows)));
  } else {
    output.buffer_ = adapter_->call(methods().empty, buffer_);
  }
  if (plain_) {
    Layout made;
    output.data_ = borrow(output.buffer_, rows ? &made : nullptr);
    if (rows && made.dtype != layout.dtype) refuse_change();
  } else {
    output.read_buffer(nullptr, streams);
  }
  return output;
}

py::object Tensor::written(bool may_have_moved) const {
  if (!plain_) return adapter_->call(methods().write_back, buffer_, given_);
  if (plain_numpy_ || own_) return given_;
  if (may_have_moved && address_of(given_) != data_) follow_move();
  adapter_->call(methods().note_writes, py::make_tuple(given_));
  return given_;
}

// The caller has given the tensor other memory, as by assigning to its `data`. An owner that has
// itself moved, as for `share_memory_`, took its contents along and freed the old memory.
void Tensor::follow_move() const {
  const py::int_ address(reinterpret_cast<std::uintptr_t>(data_));
  if (!adapter_->call(methods().still_holds, owner_, address).cast<bool>()) return;
  Layout now;
  std::byte* data = borrow_if_plain(given_, true, now);
  if (data == nullptr || now.dtype != dtype_ || now.bytes() != bytes_) refuse_change();
  std::memmove(data, data_, bytes_);
}

py::object Tensor::filled() const {
  return plain_ ? buffer_ : adapter_->call(methods().result, buffer_, given_);
}

py::object Tensor::gathered(const Layout& layout, Operand& operand) const {
  const std::size_t rows = operand.gathered_rows;
  const std::size_t bytes = rows * layout.row_bytes();
  if (!layout.on_device && bytes > kMostCopiedBytes) {
    const py::object memory = as_array(std::move(operand.owned), bytes);
    py::object output =
        adapter_->call(methods().adopt, memory, buffer_, as_tuple(with_rows(layout, rows)));
    return plain_ ? std::move(output) : adapter_->call(methods().result, output, given_);
  }
  // A GPU's result is copied at any size, because a library tracks the streams of its own memory
  // only.
  Streams streams;
  const Tensor output = empty_like(layout, rows, streams);
  if (layout.on_device) {
    move_on_device(streams[0], std::move(operand.owned_on_device), bytes, output.data_);
  } else {
    std::copy_n(operand.owned.get(), bytes, output.data_);
  }
  return output.filled();
}

std::uint64_t Tensor::plain_count() { return plain_tensors; }

}  // namespace hvd
