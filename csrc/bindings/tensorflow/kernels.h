#pragma once

#include <string>

namespace hvd::tf {

// Registers the ops and their kernels with the TensorFlow that has loaded `library`, or throws.
// The kernels are for the CPU: TensorFlow copies other devices' tensors to them and back.
void register_kernels(const std::string& library);

}  // namespace hvd::tf
