#pragma once

#include <ATen/MapAllocator.h>
#include <c10/core/Storage.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>

namespace shm_tensor::binding {

// Keeps a storage's current bytes in place during a transfer, whatever happens to the storage.
//
// Holding the Storage is not enough, since resize_() and share_memory_() free its bytes. On the
// CPU, its deleter is temporarily replaced by one that waits for the last pin. The GPU's allocator
// recognises its memory by the deleter, so there the storage is made non-resizable instead.
class Pin {
 public:
  explicit Pin(c10::Storage storage) : storage_(std::move(storage)) {
    bytes_ = storage_.mutable_data();  // Ends copy-on-write, which also relies on the deleter.
    Table& table = Table::get();
    const std::lock_guard lock(table.mutex);
    if (storage_.device_type() == c10::kCPU) {
      defer_deletion(table);
    } else {
      forbid_resizing(table);
    }
  }
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;

  ~Pin() {
    if (key_ == nullptr) return;
    Table& table = Table::get();
    std::unique_lock lock(table.mutex);
    Entry& entry = table.entries.at(key_);
    if (--entry.pins > 0) return;
    if (entry.deleter == nullptr) {
      storage_.unsafeGetStorageImpl()->set_resizable(true);
    } else if (pointer().get_context() == key_ &&
               pointer().compare_exchange_deleter(delete_unless_pinned, entry.deleter)) {
      --entry.owners;
    }
    settle(table, key_, lock);
  }

  void* bytes() const { return bytes_; }
  bool storage_has_moved() const { return storage_.data() != bytes_; }

 private:
  struct Entry {
    c10::DeleterFnPtr deleter = nullptr;  // The storage's own. Null on the GPU.
    int pins = 0;
    int owners = 0;     // DataPtrs that have our deleter.
    int deletions = 0;  // Deferred until the last pin is gone.
  };

  struct Table {
    static Table& get() {
      // Never destroyed: tensors may die while the process exits.
      static Table* const table = [] {
        const auto unlock = [] { get().mutex.unlock(); };
        pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
        return new Table;
      }();
      return *table;
    }

    std::mutex mutex;
    std::unordered_map<void*, Entry> entries;
  };

  c10::DataPtr& pointer() const { return const_cast<c10::DataPtr&>(storage_.data_ptr()); }

  void defer_deletion(Table& table) {
    // Skip shared memory: it cannot move, and is_shared() relies on the deleter.
    if (pointer().get_context() == nullptr || at::MapAllocator::fromDataPtr(pointer()) != nullptr) {
      return;
    }
    key_ = pointer().get_context();
    Entry& entry = table.entries[key_];
    ++entry.pins;
    const c10::DeleterFnPtr deleter = pointer().get_deleter();
    if (deleter == delete_unless_pinned) return;
    if (entry.deleter == nullptr) entry.deleter = deleter;
    if (pointer().compare_exchange_deleter(entry.deleter, delete_unless_pinned)) ++entry.owners;
  }

  void forbid_resizing(Table& table) {
    c10::StorageImpl* const storage = storage_.unsafeGetStorageImpl();
    if (!storage->resizable() && table.entries.count(storage) == 0) return;
    key_ = storage;
    ++table.entries[key_].pins;
    storage->set_resizable(false);
  }

  static void delete_unless_pinned(void* context) {
    Table& table = Table::get();
    std::unique_lock lock(table.mutex);
    Entry& entry = table.entries.at(context);
    --entry.owners;
    ++entry.deletions;
    if (entry.pins == 0) settle(table, context, lock);
  }

  // Runs the deferred deletions. It unlocks first, because a deleter may need the GIL.
  static void settle(Table& table, void* key, std::unique_lock<std::mutex>& lock) {
    const auto found = table.entries.find(key);
    Entry due = found->second;
    found->second.deletions = 0;
    if (due.owners == 0) table.entries.erase(found);
    lock.unlock();
    for (; due.deletions > 0; --due.deletions) due.deleter(key);
  }

  c10::Storage storage_;
  void* bytes_;
  void* key_ = nullptr;
};

}  // namespace shm_tensor::binding
