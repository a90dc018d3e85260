#pragma once

#include <string>

#include "wire/device.h"

// NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, which machines set where peer traffic hangs or is slow.
namespace shm_tensor::cuda {

// Returns the setting that turns peer access off altogether, or "".
std::string why_no_peer_access();
// Throws if NCCL_P2P_LEVEL rules out the path between the two GPUs, or if the path is unknown.
void check_peer_level(const GpuUuid& ours, const GpuUuid& theirs);

}  // namespace shm_tensor::cuda
