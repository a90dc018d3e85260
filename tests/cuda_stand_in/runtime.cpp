// The part of libcudart that torch's allocator, streams, events and graphs call.

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "events.h"
#include "memory.h"

using namespace stand_in;

namespace {

constexpr std::size_t kGpuBytes = std::size_t{80} << 30;

cudaError_t result(int code) { return static_cast<cudaError_t>(code); }

#define BEGIN_RUNTIME_CALL()           \
  Call call(__func__, Call::kRuntime); \
  if (const int failure = call.injected_failure()) return result(failure)

cudaStreamCaptureStatus capture_status(const Stream& stream) {
  if (!stream.capture) return cudaStreamCaptureStatusNone;
  return stream.capture->is_invalid ? cudaStreamCaptureStatusInvalidated
                                    : cudaStreamCaptureStatusActive;
}

cudaError_t copy(Call& call, void* to, const void* from, size_t size, cudaStream_t stream) {
  return result(
      queue_copy(call, find_span(call, to, size), find_span(call, from, size), size, stream));
}

}  // namespace

extern "C" {

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(visible_gpus().size());
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  const Context* const context = this_thread().contexts.back();
  *device = context != nullptr ? context->ordinal : 0;
  return cudaSuccess;
}

// Since CUDA 12 this makes the context.
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= static_cast<int>(visible_gpus().size()))
    return cudaErrorInvalidDevice;
  const Lock lock = lock_all();
  Context& context = current_process().context(device);
  this_thread().contexts.back() = &context;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  std::strcpy(properties->name, "CUDA stand-in");
  std::memset(&properties->uuid, visible_gpus().at(device) + 1, sizeof properties->uuid);
  properties->major = 9;
  properties->totalGlobalMem = kGpuBytes;
  properties->warpSize = 32;
  properties->multiProcessorCount = 1;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int other) {
  *can = static_cast<int>(device != other);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  BEGIN_RUNTIME_CALL();
  if (call.breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  call.await_context();
  return cudaSuccess;
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Lock lock = lock_all();
  *total = kGpuBytes;
  *free = kGpuBytes - current_process().device_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  BEGIN_RUNTIME_CALL();
  return result(allocate(call, static_cast<void*>(address), size, Allocation::kDevice));
}

cudaError_t cudaFree(void* address) {
  BEGIN_RUNTIME_CALL();
  return address == nullptr ? cudaSuccess : result(release(call, address, Allocation::kDevice));
}

cudaError_t cudaHostAlloc(void** bytes, size_t size, unsigned) {
  BEGIN_RUNTIME_CALL();
  return result(allocate(call, static_cast<void*>(bytes), size, Allocation::kPinned));
}

cudaError_t cudaFreeHost(void* bytes) {
  BEGIN_RUNTIME_CALL();
  return result(release(call, bytes, Allocation::kPinned));
}

cudaError_t cudaHostRegister(void* bytes, size_t size, unsigned) {
  BEGIN_RUNTIME_CALL();
  return result(register_host_memory(call, bytes, size));
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  BEGIN_RUNTIME_CALL();
  *attributes = {};
  if (const auto owner = find_span(call, address, 0).owner) {
    attributes->type = owner->is_on_host() ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = owner->context->ordinal;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  BEGIN_RUNTIME_CALL();
  return copy(call, to, from, size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  BEGIN_RUNTIME_CALL();
  return copy(call, to, from, size, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  BEGIN_RUNTIME_CALL();
  if (size == 0) return cudaSuccess;
  return result(
      queue_fill(call, find_span(call, to, size), size, {static_cast<char>(value)}, stream));
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  BEGIN_RUNTIME_CALL();
  return result(export_memory(call, handle, address));
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned) {
  BEGIN_RUNTIME_CALL();
  return result(import_memory(call, static_cast<void*>(address), &handle));
}

cudaError_t cudaIpcCloseMemHandle(void* address) {
  BEGIN_RUNTIME_CALL();
  return result(release(call, address, Allocation::kImported));
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  BEGIN_RUNTIME_CALL();
  *stream = reinterpret_cast<cudaStream_t>(&call.new_stream());
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  BEGIN_RUNTIME_CALL();
  if (call.breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  call.await(call.stream(stream).last);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  BEGIN_RUNTIME_CALL();
  if (call.breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  return call.stream(stream).last.try_to_pass() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  BEGIN_RUNTIME_CALL();
  return result(wait_for_event(call, stream, event));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  BEGIN_RUNTIME_CALL();
  return result(create_event(call, static_cast<void*>(event), flags));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  BEGIN_RUNTIME_CALL();
  return result(destroy_event(call, event));
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  BEGIN_RUNTIME_CALL();
  return result(record_event(call, event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  BEGIN_RUNTIME_CALL();
  return result(query_event(call, event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  BEGIN_RUNTIME_CALL();
  if (call.breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  call.await(reinterpret_cast<Event*>(event)->mark);
  return cudaSuccess;
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  BEGIN_RUNTIME_CALL();
  return result(export_event(call, handle, event));
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  BEGIN_RUNTIME_CALL();
  return result(import_event(call, static_cast<void*>(event), &handle));
}

// Graphs. They can be captured, but not replayed.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  *mode = cudaStreamCaptureMode(std::exchange(this_thread().capture_mode, CaptureMode(*mode)));
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  BEGIN_RUNTIME_CALL();
  call.stream(stream).capture =
      std::make_unique<Capture>(Capture{CaptureMode(mode), &this_thread()});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  BEGIN_RUNTIME_CALL();
  const std::unique_ptr<Capture> capture = std::move(call.stream(stream).capture);
  *graph = reinterpret_cast<cudaGraph_t>(stream);
  return capture && !capture->is_invalid ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  BEGIN_RUNTIME_CALL();
  *status = capture_status(call.stream(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  BEGIN_RUNTIME_CALL();
  *status = capture_status(call.stream(stream));
  if (id != nullptr) *id = reinterpret_cast<std::uintptr_t>(call.stream(stream).capture.get());
  if (graph != nullptr) *graph = reinterpret_cast<cudaGraph_t>(stream);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long) {
  *made = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

// Kernels. Only the product's own can run; cuda_operators.py replaces torch's.

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  BEGIN_RUNTIME_CALL();
  Dl_info origin{};
  ::dladdr(kernel, &origin);
  if (origin.dli_fname == nullptr || std::strstr(origin.dli_fname, "/shm_tensor/_C.") == nullptr) {
    return cudaErrorNotSupported;
  }
  const auto word = [&](int index) { return *static_cast<std::uint64_t*>(arguments[index]); };
  return result(queue_checksum(call, word(0), word(1), word(2), word(3), stream));
}

// For cuda_operators.py and the tests.

void* stand_in_bytes_at(const void* address, size_t size) {
  const Call call(__func__, Call::kRuntime);
  return find_span(call, address, size).bytes;
}

void stand_in_fill(void* to, size_t size, const char* element, size_t element_size, void* stream) {
  Call call(__func__, Call::kRuntime);
  queue_fill(call, find_span(call, to, size), size, {element, element_size}, stream);
}

void stand_in_fail(const char* name, int code, int times) {
  const Lock lock = lock_all();
  current_process().failures[name] = {code, times};
}

}  // extern "C"
