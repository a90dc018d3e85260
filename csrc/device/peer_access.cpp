#include "device/peer_access.h"

#include <strings.h>

#include <cstdio>

#include "os/library.h"
#include "os/nccl_settings.h"

namespace shm_tensor::cuda {
namespace {

constexpr const char* kLevelName = "NCCL_P2P_LEVEL";
// Distances between GPUs. From a PCI switch on, they are NVML's topology levels.
enum Distance : int {
  kNever = -2,
  kNvlink,
  kSwitch = 10,
  kSwitches = 20,
  kNode = 40,
  kAnywhere = 50
};

// Returns the longest distance that the level allows. As in NCCL, an unknown word sets no limit.
int allowed_distance(const NcclSettings& settings) {
  constexpr std::pair<const char*, int> kLevels[] = {
      {"LOC", kNever},    {"0", kNever},  {"NVL", kNvlink},   {"NVB", kNvlink},
      {"PIX", kSwitch},   {"1", kSwitch}, {"PXB", kSwitches}, {"2", kSwitches},
      {"PXN", kSwitches}, {"PHB", kNode}, {"3", kNode}};
  const std::string level = settings.text(kLevelName);
  for (const auto& [name, distance] : kLevels) {
    if (::strcasecmp(name, level.c_str()) == 0) return distance;
  }
  return kAnywhere;
}

// Asks NVML, which also knows the GPUs that CUDA_VISIBLE_DEVICES hides.
int distance_between(const GpuUuid& ours, const GpuUuid& theirs) {
  constexpr int kNvlinkCapability = 2;
  const Library nvml("libnvidia-ml.so.1", "");
  const auto call = [&](const char* name, auto... arguments) {
    int (*function)(decltype(arguments)...) = nullptr;
    nvml.bind(function, name);
    if (function(arguments...) != 0) throw Error(Fault::kOther, name + std::string(" failed"));
  };
  const auto find = [&](const GpuUuid& uuid) {
    std::string name = "GPU";
    for (std::size_t at = 0; at < uuid.size(); ++at) {
      char digits[4];
      const bool starts_group = at == 0 || at == 4 || at == 6 || at == 8 || at == 10;
      std::snprintf(digits, sizeof digits, starts_group ? "-%02x" : "%02x", uuid[at]);
      name += digits;
    }
    void* handle = nullptr;
    call("nvmlDeviceGetHandleByUUID", name.c_str(), &handle);
    return handle;
  };
  call("nvmlInit_v2");
  int answer = 0;
  call("nvmlDeviceGetP2PStatus", find(ours), find(theirs), kNvlinkCapability, &answer);
  if (answer == 0) return kNvlink;
  call("nvmlDeviceGetTopologyCommonAncestor", find(ours), find(theirs), &answer);
  return answer;
}

}  // namespace

std::string why_no_peer_access() {
  const NcclSettings settings;
  if (settings.text("NCCL_P2P_DISABLE") == "1") return settings.describe("NCCL_P2P_DISABLE");
  return allowed_distance(settings) == kNever ? settings.describe(kLevelName) : "";
}

void check_peer_level(const GpuUuid& ours, const GpuUuid& theirs) {
  const NcclSettings settings;
  const int allowed = allowed_distance(settings);
  try {
    if (allowed == kAnywhere || ours == theirs || distance_between(ours, theirs) <= allowed) return;
  } catch (const Error& error) {
    throw error.after(settings.describe(kLevelName) +
                      ", and the path between the GPUs is unknown: ");
  }
  throw Error(Fault::kOther, "the GPUs are further apart than " + settings.describe(kLevelName));
}

}  // namespace shm_tensor::cuda
