#include "endpoint/pin.h"

#include <ATen/MapAllocator.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>

namespace shm_tensor {
namespace {

struct PinTable {
  struct Entry {
    c10::DeleterFnPtr deleter = nullptr;  // The storage's own. Null on the GPU.
    int pins = 0;
    int owners = 0;     // DataPtrs that have our deleter.
    int deletions = 0;  // Deferred until the last pin is gone.
  };

  static PinTable& get() {
    // Never destroyed: tensors may die while the process exits.
    static PinTable* const table = [] {
      const auto unlock = [] { get().mutex.unlock(); };
      pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
      return new PinTable;
    }();
    return *table;
  }

  // Runs the deferred deletions. It unlocks first, because a deleter may need the GIL.
  void settle(void* key, std::unique_lock<std::mutex>& lock) {
    const auto found = entries.find(key);
    Entry due = found->second;
    found->second.deletions = 0;
    if (due.owners == 0) entries.erase(found);
    lock.unlock();
    for (; due.deletions > 0; --due.deletions) due.deleter(key);
  }

  std::mutex mutex;
  std::unordered_map<void*, Entry> entries;
};

void delete_unless_pinned(void* context) {
  PinTable& table = PinTable::get();
  std::unique_lock lock(table.mutex);
  PinTable::Entry& entry = table.entries.at(context);
  --entry.owners;
  ++entry.deletions;
  if (entry.pins == 0) table.settle(context, lock);
}

}  // namespace

// Reading the address ends copy-on-write, which also relies on the deleter.
Pin::Pin(c10::Storage storage) : storage_(std::move(storage)), bytes_(storage_.mutable_data()) {
  PinTable& table = PinTable::get();
  const std::lock_guard lock(table.mutex);
  if (storage_.device_type() != c10::kCPU) {
    c10::StorageImpl* const impl = storage_.unsafeGetStorageImpl();
    if (!impl->resizable() && table.entries.count(impl) == 0) return;
    ++table.entries[key_ = impl].pins;
    impl->set_resizable(false);
    return;
  }
  // Skip shared memory: it cannot move, and is_shared() relies on the deleter.
  if (pointer().get_context() == nullptr || at::MapAllocator::fromDataPtr(pointer()) != nullptr)
    return;
  PinTable::Entry& entry = table.entries[key_ = pointer().get_context()];
  ++entry.pins;
  const c10::DeleterFnPtr deleter = pointer().get_deleter();
  if (deleter == delete_unless_pinned) return;
  if (entry.deleter == nullptr) entry.deleter = deleter;
  if (pointer().compare_exchange_deleter(entry.deleter, delete_unless_pinned)) ++entry.owners;
}

Pin::~Pin() {
  if (key_ == nullptr) return;
  PinTable& table = PinTable::get();
  std::unique_lock lock(table.mutex);
  PinTable::Entry& entry = table.entries.at(key_);
  if (--entry.pins > 0) return;
  if (entry.deleter == nullptr) {
    storage_.unsafeGetStorageImpl()->set_resizable(true);
  } else if (pointer().get_context() == key_ &&
             pointer().compare_exchange_deleter(delete_unless_pinned, entry.deleter)) {
    --entry.owners;
  }
  table.settle(key_, lock);
}

}  // namespace shm_tensor
