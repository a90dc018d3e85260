#pragma once

#include <dlfcn.h>

#include <string>

#include "os/error.h"

namespace shm_tensor {

// A vendor's library, loaded at run time so that one wheel imports with or without it.
class Library {
 public:
  Library(const char* name, const char* remedy) : name_(name), handle_(::dlopen(name, RTLD_NOW)) {
    if (handle_ == nullptr) throw Error(Fault::kUnavailable, name_ + " cannot be loaded", remedy);
  }

  template <typename Function>
  void bind(Function*& function, const char* symbol, const char* version = nullptr) const {
    void* address = version ? ::dlvsym(handle_, symbol, version) : ::dlsym(handle_, symbol);
    if (address == nullptr) throw Error(Fault::kUnavailable, name_ + " is too old: no " + symbol);
    function = reinterpret_cast<Function*>(address);
  }

 private:
  std::string name_;
  void* handle_;
};

}  // namespace shm_tensor
