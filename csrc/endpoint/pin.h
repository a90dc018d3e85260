#pragma once

#include <c10/core/Storage.h>

namespace shm_tensor {

// Keeps a storage's current bytes in place during a transfer, whatever happens to the storage.
//
// Holding the Storage is not enough, since resize_() and share_memory_() free its bytes. On the
// CPU, its deleter is temporarily replaced by one that waits for the last pin. The GPU's allocator
// recognises its memory by the deleter, so there the storage is made non-resizable instead.
class Pin {
 public:
  explicit Pin(c10::Storage storage);
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin();

  bool storage_has_moved() const { return storage_.data() != bytes_; }

 private:
  c10::DataPtr& pointer() const { return const_cast<c10::DataPtr&>(storage_.data_ptr()); }

  c10::Storage storage_;
  void* bytes_;
  void* key_ = nullptr;
};

}  // namespace shm_tensor
