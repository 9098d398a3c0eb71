// A file that processes share. It is in no folder, so nothing is left of it after a kill.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <memory>
#include <string>

#include "call.h"

namespace simulator::nccl {

inline std::string path_of(int process, int file) {
  return "/proc/" + std::to_string(process) + "/fd/" + std::to_string(file);
}

// The name tells the file from one that has since been given its descriptor.
inline bool has_open(int process, int file, const std::string& name) {
  char target[128]{};
  return readlink(path_of(process, file).c_str(), target, sizeof(target) - 1) > 0 &&
         target == "/memfd:" + name + " (deleted)";
}

// The file begins with a Header, which is all zeros at first.
template <class Header>
class Shared {
 public:
  static std::unique_ptr<Shared> create(const std::string& name) {
    const int file = memfd_create(name.c_str(), MFD_CLOEXEC);
    require(ftruncate(file, sizeof(Header)) == 0, "the host is out of files");
    return std::make_unique<Shared>(file);
  }

  // Null if that process has closed it, or has died.
  static std::unique_ptr<Shared> open(int process, int file, const std::string& name) {
    if (!has_open(process, file, name)) return nullptr;
    const int own = ::open(path_of(process, file).c_str(), O_RDWR | O_CLOEXEC);
    if (has_open(getpid(), own, name)) return std::make_unique<Shared>(own);
    close(own);
    return nullptr;
  }

  explicit Shared(int descriptor) : file(descriptor) {}
  Shared(const Shared&) = delete;
  ~Shared() {
    munmap(header, sizeof(Header));
    close(file);
  }

  const int file;
  Header* const header = static_cast<Header*>(
      mmap(nullptr, sizeof(Header), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
};

}  // namespace simulator::nccl
