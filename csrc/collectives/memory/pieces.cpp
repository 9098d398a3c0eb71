#include "collectives/memory/pieces.h"

namespace hvd {

Range share_of(std::size_t total, std::size_t parts, std::size_t index) {
  const std::size_t lines = ceil_div(total, kCacheLine);
  const auto edge = [&](std::size_t i) { return std::min(total, lines * i / parts * kCacheLine); };
  return {edge(index), edge(index + 1)};
}

void Pieces::append(Piece piece) {
  if (piece.bytes == 0) return;
  ends_.push_back(size() + piece.bytes);
  pieces_.push_back(piece);
}

void Pieces::append(const Pieces& other, Range range) {
  other.for_each(range, [&](Piece piece, std::size_t) { append(piece); });
}

Piece Pieces::direct(const Memory& memory, Range range) const {
  Piece whole{nullptr, nullptr, range.size()};
  for_each(range, [&](Piece piece, std::size_t) {
    if (memory.is_host() && piece.bytes == range.size()) whole = piece;
  });
  return whole;
}

void Pieces::gather(Memory& memory, Range range, std::byte* to) const {
  for_each(range,
           [&](Piece piece, std::size_t at) { memory.copy(piece.in, piece.bytes, to + at); });
}

void Pieces::scatter(Memory& memory, Range range, const std::byte* from, std::size_t whole) const {
  for_each(range, [&](Piece piece, std::size_t at) {
    memory.deliver(from + at, piece.bytes, piece.out, whole);
  });
}

void Pieces::keep(Memory& memory, Range range, std::size_t whole) const {
  for_each(range, [&](Piece piece, std::size_t) { piece.keep(memory, std::max(whole, size())); });
}

ByteView Pieces::view(Memory& memory, Range range, std::byte* spare) const {
  if (const std::byte* in = direct(memory, range).in) return {in, range.size()};
  gather(memory, range, spare);
  return {spare, range.size()};
}

Pieces Pieces::results() const {
  Pieces next = *this;
  for (Piece& piece : next.pieces_) piece.in = piece.out;
  return next;
}

Chunks split_each(std::span<const Piece> tensors, std::size_t count) {
  Chunks chunks(count);
  for (const Piece& tensor : tensors) {
    for (std::size_t i = 0; i < count; ++i) {
      chunks[i].append(tensor.slice(share_of(tensor.bytes, count, i)));
    }
  }
  return chunks;
}

std::size_t total_bytes(std::span<const Piece> pieces) {
  std::size_t total = 0;
  for (const Piece& piece : pieces) total += piece.bytes;
  return total;
}

std::size_t segment_count(std::span<const Pieces> chunks, std::size_t segment_bytes) {
  std::size_t longest = 0;
  for (const Pieces& chunk : chunks) longest = std::max(longest, chunk.size());
  return ceil_div(longest, segment_bytes);
}

}  // namespace hvd
