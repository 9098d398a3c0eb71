#include "bindings/tensorflow/c_api.h"

#include <dlfcn.h>

namespace hvd::tf {
namespace {

Api functions;

template <class Function>
void find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) throw std::runtime_error(std::string("it has no function ") + name);
}

}  // namespace

void bind_api(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr) throw std::runtime_error("it has not loaded " + library);
#define HVD_TF_FIND(name, ...) find(handle, "TF_" #name, functions.name);
  HVD_TF_FUNCTIONS(HVD_TF_FIND)
#undef HVD_TF_FIND
}

const Api& api() { return functions; }

Status status_of(const Error& error) {
  Status status(api().NewStatus());
  api().SetStatus(status.get(), error.code(), error.what());
  return status;
}

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): a temporary, around a call that cannot throw
Checked::~Checked() noexcept(false) {
  const Code code = api().GetCode(status_.get());
  if (code != Code::kOk) throw Error(code, api().Message(status_.get()));
}

}  // namespace hvd::tf
