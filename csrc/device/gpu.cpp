#include "device/gpu.h"

#include <utility>

#include "os/error.h"

namespace shm_tensor::cuda {

Gpu::Gpu(const Driver& table, int ordinal, Kernel kernel, std::function<void()> empty_cache)
    : driver(table), kernel_(std::move(kernel)), empty_cache_(std::move(empty_cache)) {
  check(driver.cuInit(0), "start the driver");
  check(driver.cuDeviceGet(&device_, ordinal), "find the GPU");
  check(driver.cuDevicePrimaryCtxRetain(&context_, device_), "open the GPU");
  const Use use(*this);
  check(driver.cuStreamCreate(&control_stream_, kStreamNonBlocking), "create a stream");
  check(driver.cuStreamCreate(&download_stream_, kStreamNonBlocking), "create a stream");
}

Gpu::~Gpu() {
  if (in_forked_child()) return;
  {
    const Use use(*this);
    driver.cuStreamDestroy_v2(control_stream_);
    driver.cuStreamDestroy_v2(download_stream_);
  }
  driver.cuDevicePrimaryCtxRelease_v2(device_);
}

void Gpu::check(Result result, const char* action) const {
  if (result == kSuccess) return;
  const char* name = nullptr;
  driver.cuGetErrorName(result, &name);
  throw Error(Fault::kOther, std::string("CUDA cannot ") + action + ": " +
                                 (name != nullptr ? name : "error " + std::to_string(result)));
}

GpuUuid Gpu::uuid() const {
  GpuUuid uuid{};
  check(driver.cuDeviceGetUuid_v2(&uuid, device_), "identify the GPU");
  return uuid;
}

bool Gpu::may_reach(const GpuUuid& other) const {
  int count = 0;
  check(driver.cuDeviceGetCount(&count), "count the GPUs");
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0;
    GpuUuid uuid{};
    check(driver.cuDeviceGet(&device, ordinal), "find a GPU");
    check(driver.cuDeviceGetUuid_v2(&uuid, device), "identify a GPU");
    if (uuid != other || device == device_) continue;
    int reachable = 0;
    check(driver.cuDeviceCanAccessPeer(&reachable, device_, device), "ask for peer access");
    return reachable != 0;
  }
  return true;
}

bool Gpu::is_capturing(Stream stream) const {
  const Use use(*this);
  int status = 0;
  // The query fails for the default stream while a stream that blocks it is capturing.
  return driver.cuStreamIsCapturing(stream, &status) != kSuccess || status != 0;
}

Pointer Gpu::allocate(std::size_t size) const {
  const Use use(*this);
  Pointer base = 0;
  Result result = driver.cuMemAlloc_v2(&base, size);
  // A stage's first backward send comes at peak memory, when torch's cache holds all that is free.
  if (result == kOutOfMemory) {
    empty_cache_();
    result = driver.cuMemAlloc_v2(&base, size);
  }
  check(result, ("allocate " + bytes_text(size) + " (try a smaller pool_bytes)").c_str());
  return base;
}

void Gpu::download(std::byte* to, Pointer from, std::size_t size, Stream stream) const {
  const Use use(*this);
  check(driver.cuMemcpyDtoHAsync_v2(to, from, size, stream), "copy to the host");
}

void Gpu::upload(Pointer to, const std::byte* from, std::size_t size, Stream stream) const {
  const Use use(*this);
  check(driver.cuMemcpyHtoDAsync_v2(to, from, size, stream), "copy to the GPU");
}

void Gpu::copy(Pointer to, Pointer from, std::size_t size, Pointer sum, Stream stream) const {
  const Use use(*this);
  if (sum == 0) {
    if (to != 0) check(driver.cuMemcpyDtoDAsync_v2(to, from, size, stream), "copy on the GPU");
    return;
  }
  check(driver.cuMemsetD8Async(sum, 0, sizeof(std::uint64_t), stream), "clear a checksum");
  const Result result = kernel_.launch(to, from, size, sum, stream);
  if (result == kNoCodeForGpu) {
    int major = 0;
    int minor = 0;
    driver.cuDeviceGetAttribute(&major, kCapabilityMajor, device_);
    driver.cuDeviceGetAttribute(&minor, kCapabilityMinor, device_);
    throw Error(Fault::kOther, "verify=True needs code for this GPU's architecture, " +
                                   std::to_string(major) + "." + std::to_string(minor) +
                                   ", but shm-tensor was built for " + kernel_.built_for);
  }
  check(result, "launch the checksum kernel");
}

Buffer allocate_pinned(const GpuPtr& gpu, std::size_t size) {
  const Gpu::Use use(*gpu);
  void* bytes = nullptr;
  gpu->check(gpu->driver.cuMemHostAlloc(&bytes, size, 0),
             ("pin " + bytes_text(size) + " of host memory").c_str());
  return {static_cast<std::byte*>(bytes), [gpu](std::byte* pinned) {
            if (gpu->in_forked_child()) return;
            const Gpu::Use freeing(*gpu);
            gpu->driver.cuMemFreeHost(pinned);
          }};
}

std::string pci_address(const Driver& driver, int ordinal) {
  int device = 0;
  char address[32]{};
  if (driver.cuDeviceGet(&device, ordinal) == kSuccess) {
    driver.cuDeviceGetPCIBusId(address, sizeof address, device);
  }
  return address;
}

Event::Event(GpuPtr gpu, bool shareable) : gpu_(std::move(gpu)) {
  const Gpu::Use use(*gpu_);
  const unsigned flags = kEventDisableTiming | (shareable ? kEventInterprocess : 0);
  gpu_->check(gpu_->driver.cuEventCreate(&handle_, flags), "create an event");
}

Event::Event(GpuPtr gpu, const IpcHandle& peers) : gpu_(std::move(gpu)) {
  const Gpu::Use use(*gpu_);
  gpu_->check(gpu_->driver.cuIpcOpenEventHandle(&handle_, peers), "open the peer's event");
}

Event::Event(Event&& other) noexcept
    : gpu_(std::move(other.gpu_)), handle_(std::exchange(other.handle_, nullptr)) {}

Event::~Event() {
  if (handle_ == nullptr || gpu_->in_forked_child()) return;
  const Gpu::Use use(*gpu_);
  gpu_->driver.cuEventDestroy_v2(handle_);
}

IpcHandle Event::share() const {
  const Gpu::Use use(*gpu_);
  IpcHandle handle;
  gpu_->check(gpu_->driver.cuIpcGetEventHandle(&handle, handle_), "share an event");
  return handle;
}

void Event::record(Stream stream) const {
  const Gpu::Use use(*gpu_);
  gpu_->check(gpu_->driver.cuEventRecord(handle_, stream), "record an event");
}

void Event::make_wait(const Gpu& its_gpu, Stream stream) const {
  const Gpu::Use use(its_gpu);
  gpu_->check(gpu_->driver.cuStreamWaitEvent(stream, handle_, 0), "make a stream wait");
}

bool Event::reached() const {
  const Gpu::Use use(*gpu_);
  const Result result = gpu_->driver.cuEventQuery(handle_);
  if (result != kNotReady) gpu_->check(result, "query an event");
  return result == kSuccess;
}

bool Event::await(const Deadline& deadline) const {
  return poll_until(deadline, [this] { return reached(); });
}

std::vector<Event> make_slot_events(const GpuPtr& gpu, SlotHandles& shared) {
  std::vector<Event> events;
  for (IpcHandle& handle : shared) handle = events.emplace_back(gpu, true).share();
  return events;
}

std::vector<Event> open_slot_events(const GpuPtr& gpu, const SlotHandles& peers) {
  std::vector<Event> events;
  for (const IpcHandle& handle : peers) events.emplace_back(gpu, handle);
  return events;
}

bool all_reached(const std::vector<Event>& events) {
  return std::all_of(events.begin(), events.end(), std::mem_fn(&Event::reached));
}

void release_waiters(const Gpu& gpu, const std::vector<Event>& peers) {
  for (const Event& event : peers) {
    if (!event.reached()) event.record(gpu.control_stream());
  }
}

DeviceMemory::DeviceMemory(GpuPtr gpu, std::size_t size)
    : gpu_(std::move(gpu)), base_(gpu_->allocate(size)), imported_(false) {}

DeviceMemory::DeviceMemory(GpuPtr gpu, const IpcHandle& peers)
    : gpu_(std::move(gpu)), imported_(true) {
  const Gpu::Use use(*gpu_);
  gpu_->check(gpu_->driver.cuIpcOpenMemHandle_v2(&base_, peers, kLazyEnablePeerAccess),
              "open the peer's pool");
}

DeviceMemory::~DeviceMemory() {
  if (gpu_->in_forked_child()) return;
  const Gpu::Use use(*gpu_);
  (imported_ ? gpu_->driver.cuIpcCloseMemHandle : gpu_->driver.cuMemFree_v2)(base_);
}

IpcHandle DeviceMemory::share() const {
  const Gpu::Use use(*gpu_);
  IpcHandle handle;
  gpu_->check(gpu_->driver.cuIpcGetMemHandle(&handle, base_), "share its pool");
  return handle;
}

}  // namespace shm_tensor::cuda
