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

  // Leaves `function` null if the library lacks it.
  template <typename Function>
  void try_bind(Function*& function, const char* symbol, const char* version) const {
    function = reinterpret_cast<Function*>(version ? ::dlvsym(handle_, symbol, version)
                                                   : ::dlsym(handle_, symbol));
  }

  template <typename Function>
  void bind(Function*& function, const char* symbol, const char* version = nullptr) const {
    try_bind(function, symbol, version);
    if (function == nullptr) throw Error(Fault::kUnavailable, name_ + " is too old: no " + symbol);
  }

 private:
  std::string name_;
  void* handle_;
};

}  // namespace shm_tensor
