#pragma once

#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>

#include "driver/cuda.h"
#include "wire/checksum.h"

// A model of CUDA's streams and events over host memory. It shows whether we ask for the right
// order of things. It proves nothing about a real driver.
namespace shm_tensor::testing {

struct StandInGpu {
  struct Queue {
    std::deque<std::function<bool()>> steps;  // One that returns false is tried again later.
  };
  struct Mark {
    std::uint64_t recorded = 0;
    std::uint64_t reached = 0;
  };

  std::recursive_mutex mutex;
  std::list<Queue> queues;
  std::list<Mark> marks;
  std::map<cuda::Pointer, std::size_t> allocations;
  int allocation_calls = 0;
  int synchronisations = 0;
  int host_copies = 0;
  bool ipc_opens = true;
  bool ipc_maps_the_right_memory = true;
  bool has_code = true;

  // Streams run as far as they can at once, so only a gate or an event makes one late.
  void run() {
    const std::lock_guard lock(mutex);
    for (bool moved = true; std::exchange(moved, false);) {
      for (Queue& queue : queues) {
        for (; !queue.steps.empty() && queue.steps.front()(); moved = true) queue.steps.pop_front();
      }
    }
  }

  cuda::Result enqueue(cuda::Stream stream, std::function<bool()> step) {
    const std::lock_guard lock(mutex);
    reinterpret_cast<Queue*>(stream)->steps.push_back(std::move(step));
    run();
    return 0;
  }

  cuda::Result copy(cuda::Stream stream, void* to, const void* from, std::size_t size) {
    return enqueue(stream, [=] { return size == 0 || std::memcpy(to, from, size) != nullptr; });
  }

  cuda::Stream new_stream() {
    const std::lock_guard lock(mutex);
    return reinterpret_cast<cuda::Stream>(&queues.emplace_back());
  }

  bool idle(cuda::Stream stream) {
    const std::lock_guard lock(mutex);
    return reinterpret_cast<Queue*>(stream)->steps.empty();
  }

  // A slow kernel, which ends when the returned function is called.
  std::function<void()> block(cuda::Stream stream) {
    const auto open = std::make_shared<bool>(false);
    enqueue(stream, [open] { return *open; });
    return [this, open] {
      const std::lock_guard lock(mutex);
      *open = true;
      run();
    };
  }
};

inline StandInGpu* stand_in = nullptr;

inline std::byte* host_view(cuda::Pointer pointer) {
  return reinterpret_cast<std::byte*>(pointer);  // NOLINT(performance-no-int-to-ptr)
}

inline int stand_in_kernel(std::uint64_t to, std::uint64_t from, std::size_t size,
                           std::uint64_t sum, void* stream) {
  if (!stand_in->has_code) return cuda::kNoCodeForGpu;
  return stand_in->enqueue(static_cast<cuda::Stream>(stream), [=] {
    *reinterpret_cast<std::uint64_t*>(host_view(sum)) +=
        checksum(host_view(to), host_view(from), size, 0);
    return true;
  });
}

inline void add_memory_calls(cuda::Driver& driver) {
  using namespace cuda;
  driver.cuMemAlloc_v2 = [](Pointer* pointer, std::size_t size) {
    const std::lock_guard lock(stand_in->mutex);
    ++stand_in->allocation_calls;
    *pointer = reinterpret_cast<Pointer>(new std::byte[size]());
    stand_in->allocations[*pointer] = size;
    return 0;
  };
  driver.cuMemFree_v2 = [](Pointer pointer) {
    const std::lock_guard lock(stand_in->mutex);
    std::memset(host_view(pointer), 0xdd, stand_in->allocations.at(pointer));
    stand_in->allocations.erase(pointer);
    delete[] host_view(pointer);
    return 0;
  };
  driver.cuMemcpyDtoDAsync_v2 = [](Pointer to, Pointer from, std::size_t size, Stream stream) {
    return stand_in->copy(stream, host_view(to), host_view(from), size);
  };
  driver.cuMemcpyDtoHAsync_v2 = [](void* to, Pointer from, std::size_t size, Stream stream) {
    const std::lock_guard lock(stand_in->mutex);
    ++stand_in->host_copies;
    return stand_in->copy(stream, to, host_view(from), size);
  };
  driver.cuMemcpyHtoDAsync_v2 = [](Pointer to, const void* from, std::size_t size, Stream stream) {
    const std::lock_guard lock(stand_in->mutex);
    ++stand_in->host_copies;
    return stand_in->copy(stream, host_view(to), from, size);
  };
  driver.cuMemsetD8Async = [](Pointer to, unsigned char value, std::size_t size, Stream stream) {
    return stand_in->enqueue(stream,
                             [=] { return std::memset(host_view(to), value, size) != nullptr; });
  };
  driver.cuIpcGetMemHandle = [](IpcHandle* handle, Pointer pointer) {
    std::memcpy(handle->bytes.data(), &pointer, sizeof pointer);
    return 0;
  };
  driver.cuIpcOpenMemHandle_v2 = [](Pointer* pointer, IpcHandle handle, unsigned) {
    std::memcpy(pointer, handle.bytes.data(), sizeof *pointer);
    if (!stand_in->ipc_maps_the_right_memory) ++*pointer;
    return stand_in->ipc_opens ? 0 : 1;
  };
}

inline void add_ordering_calls(cuda::Driver& driver) {
  using namespace cuda;
  using Mark = StandInGpu::Mark;
  driver.cuStreamCreate = [](Stream* stream, unsigned) {
    *stream = stand_in->new_stream();
    return 0;
  };
  driver.cuStreamSynchronize = [](Stream stream) {
    const std::lock_guard lock(stand_in->mutex);
    ++stand_in->synchronisations;
    return stand_in->idle(stream) ? 0 : 1;  // We may wait only for what cannot be late.
  };
  driver.cuEventCreate = [](EventHandle* event, unsigned) {
    const std::lock_guard lock(stand_in->mutex);
    *event = reinterpret_cast<EventHandle>(&stand_in->marks.emplace_back());
    return 0;
  };
  driver.cuEventRecord = [](EventHandle event, Stream stream) {
    const std::lock_guard lock(stand_in->mutex);
    auto* mark = reinterpret_cast<Mark*>(event);
    return stand_in->enqueue(stream, [mark, number = ++mark->recorded] {
      mark->reached = std::max(mark->reached, number);
      return true;
    });
  };
  driver.cuStreamWaitEvent = [](Stream stream, EventHandle event, unsigned) {
    const std::lock_guard lock(stand_in->mutex);
    const auto* mark = reinterpret_cast<Mark*>(event);
    return stand_in->enqueue(stream,
                             [mark, number = mark->recorded] { return mark->reached >= number; });
  };
  driver.cuEventQuery = [](EventHandle event) {
    const std::lock_guard lock(stand_in->mutex);
    const auto* mark = reinterpret_cast<Mark*>(event);
    return mark->reached == mark->recorded ? kSuccess : kNotReady;
  };
  driver.cuIpcGetEventHandle = [](IpcHandle* handle, EventHandle event) {
    std::memcpy(handle->bytes.data(), static_cast<void*>(&event), sizeof(void*));
    return 0;
  };
  driver.cuIpcOpenEventHandle = [](EventHandle* event, IpcHandle handle) {
    std::memcpy(static_cast<void*>(event), handle.bytes.data(), sizeof(void*));
    return 0;
  };
}

inline const cuda::Driver& stand_in_driver() {
  static const cuda::Driver table = [] {
    cuda::Driver driver;
#define SHM_TENSOR_SUCCEED(name, parameters) driver.name = [](auto...) { return 0; };
    SHM_TENSOR_CUDA_CALLS(SHM_TENSOR_SUCCEED)
#undef SHM_TENSOR_SUCCEED
    driver.cuDeviceGetAttribute = [](int* value, int attribute, int) {
      *value = attribute == cuda::kCapabilityMajor ? 10 : 0;
      return 0;
    };
    add_memory_calls(driver);
    add_ordering_calls(driver);
    return driver;
  }();
  return table;
}

}  // namespace shm_tensor::testing
