#include "driver.h"

#include <cstdio>
#include <cstring>
#include <utility>

#include "events.h"
#include "memory.h"

namespace shm_tensor::cuda {
namespace {

using stand_in::Allocation;
using stand_in::Call;

// NOLINTBEGIN(bugprone-macro-parentheses, performance-no-int-to-ptr)
#define BEGIN_DRIVER_CALL()           \
  Call call(__func__, Call::kDriver); \
  if (const int failure = call.injected_failure()) return failure

const void* as_address(Pointer pointer) { return reinterpret_cast<const void*>(pointer); }
// NOLINTEND(bugprone-macro-parentheses, performance-no-int-to-ptr)

int gpu_count() { return static_cast<int>(stand_in::visible_gpus().size()); }

stand_in::Span host_span(const Call& call, const void* bytes, std::size_t size) {
  stand_in::Span span = stand_in::find_span(call, bytes, size);
  call.require(!span.is_on_device(), "that is not host memory");
  return span;
}

}  // namespace

extern "C" {

Result cuInit(unsigned) { return kSuccess; }

Result cuGetErrorName(Result result, const char** name) {
  *name = result == kOutOfMemory ? "CUDA_ERROR_OUT_OF_MEMORY" : nullptr;
  return kSuccess;
}

Result cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < gpu_count() ? kSuccess : stand_in::kInvalidDevice;
}

Result cuDeviceGetCount(int* count) {
  *count = gpu_count();
  return kSuccess;
}

Result cuDeviceGetUuid_v2(GpuUuid* uuid, int device) {
  uuid->fill(static_cast<std::uint8_t>(stand_in::visible_gpus().at(device) + 1));
  return kSuccess;
}

Result cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == kCapabilityMajor ? 9 : 0;
  return kSuccess;
}

Result cuDeviceGetPCIBusId(char* text, int size, int device) {
  std::snprintf(text, size, "0000:%02X:00.0", stand_in::visible_gpus().at(device));
  return kSuccess;
}

Result cuDeviceCanAccessPeer(int* can, int device, int other) {
  const auto lock = stand_in::lock_all();
  *can = static_cast<int>(device != other && stand_in::current_process().has_peer_access);
  return kSuccess;
}

Result cuDevicePrimaryCtxRetain(Context* context, int device) {
  const auto lock = stand_in::lock_all();
  *context = reinterpret_cast<Context>(&stand_in::current_process().context(device));
  return kSuccess;
}

Result cuDevicePrimaryCtxRelease_v2(int) { return kSuccess; }

Result cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  const auto lock = stand_in::lock_all();
  *flags = 0;
  *is_active = static_cast<int>(stand_in::current_process().contexts.at(device) != nullptr);
  return kSuccess;
}

Result cuCtxGetCurrent(Context* context) {
  *context = reinterpret_cast<Context>(stand_in::this_thread().contexts.back());
  return kSuccess;
}

Result cuCtxPushCurrent_v2(Context context) {
  stand_in::this_thread().contexts.push_back(reinterpret_cast<stand_in::Context*>(context));
  return kSuccess;
}

Result cuCtxPopCurrent_v2(Context* context) {
  if (stand_in::this_thread().contexts.size() == 1)
    stand_in::violation(__func__, "none was pushed");
  cuCtxGetCurrent(context);
  stand_in::this_thread().contexts.pop_back();
  return kSuccess;
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  *mode = std::exchange(stand_in::this_thread().capture_mode, stand_in::CaptureMode(*mode));
  return kSuccess;
}

Result cuMemAlloc_v2(Pointer* address, std::size_t size) {
  BEGIN_DRIVER_CALL();
  return allocate(call, address, size, Allocation::kDevice);
}

Result cuMemFree_v2(Pointer address) {
  BEGIN_DRIVER_CALL();
  return release(call, as_address(address), Allocation::kDevice);
}

Result cuMemHostAlloc(void** bytes, std::size_t size, unsigned) {
  BEGIN_DRIVER_CALL();
  return allocate(call, static_cast<void*>(bytes), size, Allocation::kPinned);
}

Result cuMemFreeHost(void* bytes) {
  BEGIN_DRIVER_CALL();
  return release(call, bytes, Allocation::kPinned);
}

Result cuMemHostRegister_v2(void* bytes, std::size_t size, unsigned) {
  BEGIN_DRIVER_CALL();
  return register_host_memory(call, bytes, size);
}

Result cuMemHostUnregister(void* bytes) {
  BEGIN_DRIVER_CALL();
  return release(call, bytes, Allocation::kRegistered);
}

Result cuMemcpyDtoDAsync_v2(Pointer to, Pointer from, std::size_t size, Stream stream) {
  BEGIN_DRIVER_CALL();
  return queue_copy(call, device_span(call, to, size), device_span(call, from, size), size, stream);
}

Result cuMemcpyDtoHAsync_v2(void* to, Pointer from, std::size_t size, Stream stream) {
  BEGIN_DRIVER_CALL();
  return queue_copy(call, host_span(call, to, size), device_span(call, from, size), size, stream);
}

Result cuMemcpyHtoDAsync_v2(Pointer to, const void* from, std::size_t size, Stream stream) {
  BEGIN_DRIVER_CALL();
  return queue_copy(call, device_span(call, to, size), host_span(call, from, size), size, stream);
}

Result cuMemsetD8Async(Pointer to, unsigned char value, std::size_t size, Stream stream) {
  BEGIN_DRIVER_CALL();
  return queue_fill(call, device_span(call, to, size), size, {static_cast<char>(value)}, stream);
}

Result cuStreamCreate(Stream* stream, unsigned flags) {
  BEGIN_DRIVER_CALL();
  call.require(flags == kStreamNonBlocking, "the stream would wait for the default stream");
  *stream = reinterpret_cast<Stream>(&call.new_stream());
  return kSuccess;
}

Result cuStreamDestroy_v2(Stream stream) {
  BEGIN_DRIVER_CALL();
  call.stream(stream);  // Its work still runs.
  return kSuccess;
}

Result cuStreamIsCapturing(Stream stream, int* status) {
  BEGIN_DRIVER_CALL();
  const auto& capture = call.stream(stream).capture;
  *status = capture ? 1 + static_cast<int>(capture->is_invalid) : 0;
  return kSuccess;
}

Result cuStreamWaitEvent(Stream stream, EventHandle event, unsigned) {
  BEGIN_DRIVER_CALL();
  return wait_for_event(call, stream, event);
}

Result cuStreamWaitValue32_v2(Stream stream, Pointer word, std::uint32_t value, unsigned) {
  BEGIN_DRIVER_CALL();
  const stand_in::Span span = host_span(call, as_address(word), sizeof value);
  call.require(span.owner != nullptr, "the word is not pinned");
  call.stream(stream).push([span, value] {
    return __atomic_load_n(reinterpret_cast<std::uint32_t*>(span.bytes), __ATOMIC_ACQUIRE) >= value;
  });
  return kSuccess;
}

Result cuEventCreate(EventHandle* event, unsigned flags) {
  BEGIN_DRIVER_CALL();
  return create_event(call, static_cast<void*>(event), flags);
}

Result cuEventDestroy_v2(EventHandle event) {
  Call call(__func__, Call::kDriver);
  return destroy_event(call, event);
}

Result cuEventRecord(EventHandle event, Stream stream) {
  BEGIN_DRIVER_CALL();
  return record_event(call, event, stream);
}

Result cuEventQuery(EventHandle event) {
  BEGIN_DRIVER_CALL();
  return query_event(call, event);
}

Result cuIpcGetMemHandle(IpcHandle* handle, Pointer address) {
  BEGIN_DRIVER_CALL();
  return export_memory(call, handle, as_address(address));
}

Result cuIpcOpenMemHandle_v2(Pointer* address, IpcHandle handle, unsigned flags) {
  BEGIN_DRIVER_CALL();
  if (flags != kLazyEnablePeerAccess) return stand_in::kInvalidValue;
  return import_memory(call, address, &handle);
}

Result cuIpcCloseMemHandle(Pointer address) {
  BEGIN_DRIVER_CALL();
  return release(call, as_address(address), Allocation::kImported);
}

Result cuIpcGetEventHandle(IpcHandle* handle, EventHandle event) {
  BEGIN_DRIVER_CALL();
  return export_event(call, handle, event);
}

Result cuIpcOpenEventHandle(EventHandle* event, IpcHandle handle) {
  BEGIN_DRIVER_CALL();
  return import_event(call, static_cast<void*>(event), &handle);
}

}  // extern "C"
}  // namespace shm_tensor::cuda
