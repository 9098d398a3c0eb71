#include "request/signature.h"

#include <climits>

#include "common/text.h"

namespace hvd {

std::size_t Layout::row_bytes() const {
  std::size_t bytes = item_bytes;
  for (std::size_t i = 1; i < shape.size(); ++i) bytes *= shape[i];
  return bytes;
}

void Layout::flatten() {
  std::int64_t elements = 1;
  for (const std::int64_t length : shape) elements *= length;
  shape = Extents(1, elements);
}

bool Layout::has_rows_like(const Layout& other) const {
  return dtype == other.dtype && item_bytes == other.item_bytes && on_device == other.on_device &&
         opaque_name == other.opaque_name && shape.size() == other.shape.size() &&
         (shape.empty() || std::equal(shape.begin() + 1, shape.end(), other.shape.begin() + 1));
}

std::string Layout::dtype_text() const {
  if (dtype != DType::kOpaque) return std::string(name_of(dtype));
  const std::string named = opaque_name.empty() ? "" : " (" + escaped(opaque_name) + ")";
  return "a " + std::to_string(item_bytes) + "-byte type" + named;
}

std::string Layout::shape_text(bool any_rows) const {
  if (!any_rows || shape.empty()) return list_text(shape);
  return (shape.size() > 1 ? "[*, " : "[*") + list_text(std::span(shape).subspan(1)).substr(1);
}

std::size_t Signature::bytes() const {
  std::size_t total = 0;
  for (const Layout& tensor : tensors) total += tensor.bytes();
  return total;
}

void Signature::write(Writer& out) const {
  out.number(static_cast<std::uint64_t>(kind));
  out.number(static_cast<std::uint64_t>(op));
  out.real(prescale);
  out.real(postscale);
  out.number(root);
  out.number((joinable ? 1 : 0) | (uneven ? 2 : 0) | (error.empty() ? 0 : 4) | (summons ? 8 : 0) |
             (has_outputs() ? 16 : 0));
  if (!error.empty()) {
    out.text(error);
    out.text(error_cause);
  }
  out.number(tensors.size());
  for (const Layout& tensor : tensors) {
    out.number(static_cast<std::uint64_t>(tensor.dtype));
    if (tensor.dtype == DType::kOpaque) {
      out.number(tensor.item_bytes);
      out.text(tensor.opaque_name);
    }
    out.number((tensor.on_device ? 1 : 0) | (tensor.may_overflow ? 2 : 0));
    out.number(tensor.shape.size());
    for (const std::int64_t length : tensor.shape) out.number(length);
  }
  for (const std::size_t rows : output_rows) out.number(rows);
}

Signature Signature::read(Reader& in) {
  Signature signature;
  signature.kind = in.choice(Kind::kJoin);
  signature.op = in.choice(Op::kXor);
  signature.prescale = in.real();
  signature.postscale = in.real();
  signature.root = in.index(INT_MAX);
  const int flags = in.index(31);
  signature.joinable = (flags & 1) != 0;
  signature.uneven = (flags & 2) != 0;
  signature.summons = (flags & 8) != 0;
  if ((flags & 4) != 0) {
    signature.error = in.text();
    signature.error_cause = in.text();
  }
  signature.tensors.resize(in.count());
  for (Layout& tensor : signature.tensors) {
    tensor.dtype = in.choice(DType::kOpaque);
    tensor.item_bytes = tensor.dtype == DType::kOpaque ? in.number() : size_of(tensor.dtype);
    if (tensor.dtype == DType::kOpaque) tensor.opaque_name = in.text();
    const int marks = in.index(3);
    tensor.on_device = (marks & 1) != 0;
    tensor.may_overflow = (marks & 2) != 0;
    tensor.shape.resize(in.number(Layout::kMostDimensions));
    std::size_t bytes = tensor.item_bytes;
    for (std::int64_t& length : tensor.shape) {
      length = static_cast<std::int64_t>(in.number(INT64_MAX));
      Reader::expect(!__builtin_mul_overflow(bytes, length, &bytes));
    }
  }
  if ((flags & 16) != 0) signature.output_rows.resize(signature.tensors.size());
  for (std::size_t& rows : signature.output_rows) rows = in.number();
  return signature;
}

}  // namespace hvd
