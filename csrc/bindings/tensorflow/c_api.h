// The part of TensorFlow's stable C API that the kernels use, found in the process at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace hvd::tf {

struct Construction;
struct Context;
struct DoneCallback;
struct KernelBuilder;
struct OpBuilder;
struct RawShape;
struct RawStatus;
struct RawTensor;
struct ShapeContext;

struct StringView {
  const char* data;
  std::size_t size;
};

// NOLINTNEXTLINE(performance-enum-size): a C enum
enum class Code : int {
  kOk = 0,
  kCancelled = 1,
  kUnknown = 2,
  kInvalidArgument = 3,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kUnimplemented = 12,
};

using TypeCode = int;
inline constexpr TypeCode kInt32 = 3;

using Create = void*(Construction*);
using Compute = void(void*, Context*);
using ComputeAsync = void(void*, Context*, DoneCallback*);
using Destroy = void(void*);
using InferShapes = void(ShapeContext*, RawStatus*);

// Each name is the function's own, less "TF_".
#define HVD_TF_FUNCTIONS(X)                                                                  \
  X(NewStatus, RawStatus*())                                                                 \
  X(DeleteStatus, void(RawStatus*))                                                          \
  X(SetStatus, void(RawStatus*, Code, const char*))                                          \
  X(GetCode, Code(const RawStatus*))                                                         \
  X(Message, const char*(const RawStatus*))                                                  \
  X(NewTensor, RawTensor*(TypeCode, const std::int64_t*, int, void*, std::size_t,            \
                          void (*)(void*, std::size_t, void*), void*))                       \
  X(DeleteTensor, void(RawTensor*))                                                          \
  X(TensorType, TypeCode(const RawTensor*))                                                  \
  X(NumDims, int(const RawTensor*))                                                          \
  X(Dim, std::int64_t(const RawTensor*, int))                                                \
  X(TensorData, void*(const RawTensor*))                                                     \
  X(NewOpDefinitionBuilder, OpBuilder*(const char*))                                         \
  X(OpDefinitionBuilderAddAttr, void(OpBuilder*, const char*))                               \
  X(OpDefinitionBuilderAddInput, void(OpBuilder*, const char*))                              \
  X(OpDefinitionBuilderAddOutput, void(OpBuilder*, const char*))                             \
  X(OpDefinitionBuilderSetIsStateful, void(OpBuilder*, bool))                                \
  X(OpDefinitionBuilderSetShapeInferenceFunction, void(OpBuilder*, InferShapes*))            \
  X(RegisterOpDefinition, void(OpBuilder*, RawStatus*))                                      \
  X(NewShapeHandle, RawShape*())                                                             \
  X(DeleteShapeHandle, void(RawShape*))                                                      \
  X(ShapeInferenceContextNumInputs, std::int64_t(ShapeContext*))                             \
  X(ShapeInferenceContextGetInput, void(ShapeContext*, int, RawShape*, RawStatus*))          \
  X(ShapeInferenceContextSetOutput, void(ShapeContext*, int, RawShape*, RawStatus*))         \
  X(ShapeInferenceContextScalar, RawShape*(ShapeContext*))                                   \
  X(ShapeInferenceContextVectorFromSize, RawShape*(ShapeContext*, std::size_t))              \
  X(ShapeInferenceContextSubshape,                                                           \
    void(ShapeContext*, RawShape*, std::int64_t, std::int64_t, RawShape*, RawStatus*))       \
  X(ShapeInferenceContextConcatenateShapes,                                                  \
    void(ShapeContext*, RawShape*, RawShape*, RawShape*, RawStatus*))                        \
  X(NewKernelBuilder, KernelBuilder*(const char*, const char*, Create*, Compute*, Destroy*)) \
  X(NewAsyncKernelBuilder,                                                                   \
    KernelBuilder*(const char*, const char*, Create*, ComputeAsync*, Destroy*))              \
  X(KernelBuilder_TypeConstraint, void(KernelBuilder*, const char*, TypeCode, RawStatus*))   \
  X(RegisterKernelBuilder, void(const char*, KernelBuilder*, RawStatus*))                    \
  X(RunAsyncOpKernelDoneCallback, void(DoneCallback*))                                       \
  X(OpKernelConstruction_GetName, StringView(Construction*))                                 \
  X(OpKernelConstruction_GetAttrSize,                                                        \
    void(Construction*, const char*, std::int32_t*, std::int32_t*, RawStatus*))              \
  X(OpKernelConstruction_GetAttrString,                                                      \
    void(Construction*, const char*, char*, std::size_t, RawStatus*))                        \
  X(OpKernelConstruction_GetAttrInt32,                                                       \
    void(Construction*, const char*, std::int32_t*, RawStatus*))                             \
  X(OpKernelConstruction_GetAttrFloat, void(Construction*, const char*, float*, RawStatus*)) \
  X(OpKernelConstruction_GetAttrBool,                                                        \
    void(Construction*, const char*, unsigned char*, RawStatus*))                            \
  X(OpKernelConstruction_Failure, void(Construction*, RawStatus*))                           \
  X(OpKernelContext_Failure, void(Context*, RawStatus*))                                     \
  X(GetFrameId, std::uint64_t(Context*))                                                     \
  X(GetIterId, std::int64_t(Context*))                                                       \
  X(NumInputs, int(Context*))                                                                \
  X(GetInput, void(Context*, int, RawTensor**, RawStatus*))                                  \
  X(SetOutput, void(Context*, int, const RawTensor*, RawStatus*))                            \
  X(AllocateOutput,                                                                          \
    RawTensor*(Context*, int, TypeCode, const std::int64_t*, int, std::size_t, RawStatus*))  \
  X(ForwardInputOrAllocateOutput,                                                            \
    RawTensor*(Context*, const int*, int, int, const std::int64_t*, int, int*, RawStatus*))

struct Api {
#define HVD_TF_DECLARE(name, ...) std::add_pointer_t<__VA_ARGS__> name;
  HVD_TF_FUNCTIONS(HVD_TF_DECLARE)
#undef HVD_TF_DECLARE
};

// Finds the functions in a libtensorflow_framework that the process has loaded, or throws.
void bind_api(const std::string& library);
const Api& api();

// A failure that Python will see as the tf.errors class of its code.
class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  Code code() const { return code_; }

 private:
  Code code_;
};

template <auto kDelete>
struct Deleter {
  void operator()(auto* object) const { (api().*kDelete)(object); }
};

using Status = std::unique_ptr<RawStatus, Deleter<&Api::DeleteStatus>>;
using Shape = std::unique_ptr<RawShape, Deleter<&Api::DeleteShapeHandle>>;
using Tensor = std::unique_ptr<RawTensor, Deleter<&Api::DeleteTensor>>;

Status status_of(const Error& error);

// Stands for a call's status argument, and throws the Error that the call leaves there at the end
// of the statement: `api().GetInput(context, 0, &tensor, Checked());`
class Checked {
 public:
  Checked() = default;
  Checked(const Checked&) = delete;
  Checked& operator=(const Checked&) = delete;
  ~Checked() noexcept(false);

  operator RawStatus*() const { return status_.get(); }

 private:
  Status status_{api().NewStatus()};
};

}  // namespace hvd::tf
