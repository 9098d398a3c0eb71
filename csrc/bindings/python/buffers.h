// Reading where a Python array keeps its data, without linking to the library that it comes from.
#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "request/signature.h"

namespace hvd {

// The data of a C-contiguous NumPy array, DLPack capsule, or tensor with DLPack's C exchange table.
// It lives as long as `buffer` does. Fills in `layout`, if given.
std::byte* borrow(pybind11::handle buffer, Layout* layout);

// Likewise for any array, or tensor with the exchange table; but null unless it is contiguous,
// numeric, in host memory and, if it is to be `written`, writable.
std::byte* borrow_if_plain(pybind11::handle tensor, bool written, Layout& layout);

// Where a tensor with the exchange table has its data now; null if it has none.
const std::byte* address_of(pybind11::handle tensor);

bool is_numpy(pybind11::handle tensor);

// A new NumPy array with the dtype of the array `like`.
pybind11::object numpy_like(pybind11::handle like, std::span<const std::int64_t> shape);

pybind11::tuple as_tuple(std::span<const std::int64_t> numbers);

// A NumPy array of bytes that owns `memory`.
pybind11::object as_array(Allocation memory, std::size_t bytes);

}  // namespace hvd
