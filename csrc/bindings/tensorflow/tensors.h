// A kernel's inputs and outputs, in the engine's terms. Every function throws Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "bindings/tensorflow/c_api.h"
#include "common/bytes.h"
#include "request/signature.h"

namespace hvd::tf {

Tensor input(Context* context, int index);
Layout layout_of(const Tensor& tensor);
std::byte* data_of(const Tensor& tensor);

Tensor allocate_output(Context* context, int index, const Layout& layout);
// Reuses the input of the same index if nothing else refers to it, a Tensor of ours included.
// The flag says whether it did.
std::pair<Tensor, bool> forward_or_allocate_output(Context* context, int index,
                                                   const Layout& layout);
// Makes `memory` the output, without a copy.
void adopt_output(Context* context, int index, const Layout& layout, Allocation memory);

// An int32 output: a scalar, or a vector.
void set_output(Context* context, int index, int value);
void set_output(Context* context, int index, std::span<const std::int64_t> values);

// The elements of an int32 tensor.
PerRank<std::int64_t> integers_of(const Tensor& tensor);

}  // namespace hvd::tf
