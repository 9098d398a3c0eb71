#include "bindings/tensorflow/tensors.h"

#include <algorithm>
#include <array>
#include <utility>

namespace hvd::tf {
namespace {

// TensorFlow's code for each DType but the last, in the order of that enum.
constexpr auto kTypeCodes =
    std::to_array<TypeCode>({10, 6, 5, kInt32, 9, 4, 17, 22, 23, 19, 14, 1, 2, 8, 18});
static_assert(kTypeCodes.size() == kDTypes.size() - 1);

TypeCode type_code(const Layout& layout) {
  return kTypeCodes.at(static_cast<std::size_t>(layout.dtype));
}

int dimensions(const Layout& layout) { return static_cast<int>(layout.shape.size()); }

std::int32_t* allocate_integers(Context* context, int index, Extents shape) {
  const Layout layout{DType::kInt32, sizeof(std::int32_t), std::move(shape)};
  // The context keeps its outputs alive.
  return reinterpret_cast<std::int32_t*>(data_of(allocate_output(context, index, layout)));
}

}  // namespace

Tensor input(Context* context, int index) {
  RawTensor* tensor = nullptr;
  api().GetInput(context, index, &tensor, Checked());
  return Tensor(tensor);
}

Layout layout_of(const Tensor& tensor) {
  // The ops' definitions admit no other types.
  const auto position = std::ranges::find(kTypeCodes, api().TensorType(tensor.get()));
  const auto dtype = static_cast<DType>(position - kTypeCodes.begin());
  Layout layout{dtype, size_of(dtype), Extents(api().NumDims(tensor.get()))};
  for (int i = 0; i < dimensions(layout); ++i) layout.shape[i] = api().Dim(tensor.get(), i);
  return layout;
}

std::byte* data_of(const Tensor& tensor) {
  return static_cast<std::byte*>(api().TensorData(tensor.get()));
}

Tensor allocate_output(Context* context, int index, const Layout& layout) {
  return Tensor(api().AllocateOutput(context, index, type_code(layout), layout.shape.data(),
                                     dimensions(layout), layout.bytes(), Checked()));
}

std::pair<Tensor, bool> forward_or_allocate_output(Context* context, int index,
                                                   const Layout& layout) {
  int forwarded = -1;
  Tensor output(api().ForwardInputOrAllocateOutput(context, &index, 1, index, layout.shape.data(),
                                                   dimensions(layout), &forwarded, Checked()));
  return {std::move(output), forwarded == index};
}

void adopt_output(Context* context, int index, const Layout& layout, Allocation memory) {
  const auto release = [](void* data, std::size_t, void*) { FreeMemory()(data); };
  const Tensor tensor(api().NewTensor(type_code(layout), layout.shape.data(), dimensions(layout),
                                      memory.release(), layout.bytes(), release, nullptr));
  api().SetOutput(context, index, tensor.get(), Checked());
}

void set_output(Context* context, int index, int value) {
  *allocate_integers(context, index, {}) = value;
}

void set_output(Context* context, int index, std::span<const std::int64_t> values) {
  std::ranges::transform(values, allocate_integers(context, index, {std::ssize(values)}),
                         [](std::int64_t value) { return static_cast<std::int32_t>(value); });
}

PerRank<std::int64_t> integers_of(const Tensor& tensor) {
  const auto* first = reinterpret_cast<const std::int32_t*>(data_of(tensor));
  return {first, first + (layout_of(tensor).bytes() / sizeof(std::int32_t))};
}

}  // namespace hvd::tf
