#include "bindings/python/tensor.h"

#include <utility>

#include "bindings/python/buffers.h"

namespace py = pybind11;

namespace hvd {
namespace {

std::uint64_t plain_tensors = 0;  // guarded by the GIL

}  // namespace

Tensor::Tensor(std::string_view operation, py::handle given, bool written, Layout& layout,
               Streams& streams)
    : adapter_(&Adapter::of(operation, given)), given_(py::reinterpret_borrow<py::object>(given)) {
  plain_ = adapter_->may_be_plain() && read_if_plain(written, layout);
  if (plain_) {
    ++plain_tensors;
    return;
  }
  buffer_ = adapter_->call(methods().buffer, py::str(operation), given_, py::bool_(written));
  read_buffer(&layout, streams);
}

bool Tensor::read_if_plain(bool written, Layout& layout) {
  data_ = borrow_if_plain(given_, written, layout);
  if (data_ == nullptr) return false;
  buffer_ = given_;
  owner_ = is_numpy(given_) ? given_ : adapter_->call(methods().hold, given_);
  return !owner_.is_none();
}

void Tensor::read_buffer(Layout* layout, Streams& streams) {
  owner_ = adapter_->call(methods().exported, buffer_);
  data_ = is_gpu_buffer(owner_) ? borrow_from_gpu(owner_, layout, streams) : borrow(owner_, layout);
}

Tensor Tensor::empty_like(py::handle shape, Streams& streams) const {
  Tensor output;
  output.adapter_ = adapter_;
  output.given_ = given_;
  output.plain_ = plain_;
  output.buffer_ = adapter_->call(methods().empty, buffer_, shape);
  if (plain_) {
    output.data_ = borrow(output.buffer_, nullptr);
  } else {
    output.read_buffer(nullptr, streams);
  }
  return output;
}

py::object Tensor::written() const {
  if (!plain_) return adapter_->call(methods().write_back, buffer_, given_);
  if (!is_numpy(given_)) adapter_->call(methods().note_write, given_);
  return given_;
}

py::object Tensor::filled() const {
  return plain_ ? buffer_ : adapter_->call(methods().result, buffer_, given_);
}

py::object Tensor::gathered(const Layout& layout, Operand& operand) const {
  const std::size_t bytes = operand.gathered_rows * layout.row_bytes();
  const py::tuple shape = shape_with_rows(layout, operand.gathered_rows);
  if (layout.on_device) {
    // A copy, because a library tracks the streams of its own allocations only.
    Streams streams;
    const Tensor output = empty_like(shape, streams);
    move_on_device(streams[0], std::move(operand.owned_on_device), bytes, output.data_);
    return output.filled();
  }
  py::object output =
      adapter_->call(methods().adopt, as_array(std::move(operand.owned), bytes), buffer_, shape);
  return plain_ ? std::move(output) : adapter_->call(methods().result, output, given_);
}

std::uint64_t Tensor::plain_count() { return plain_tensors; }

py::tuple shape_with_rows(const Layout& layout, std::size_t rows) {
  py::tuple shape(layout.shape.size());
  shape[0] = rows;
  for (std::size_t i = 1; i < layout.shape.size(); ++i) shape[i] = layout.shape[i];
  return shape;
}

}  // namespace hvd
