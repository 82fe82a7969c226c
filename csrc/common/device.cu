#include <algorithm>
#include <map>
#include <mutex>

#include "common/device.h"

namespace ebbtide {
namespace {

// An empty kernel whose attributes tell which target the driver loads, since it is built for the
// same targets as every other. Its launch bound tells sm_90a from sm_90, which report the same
// version.
constexpr int kWarpgroupBound = 4 * kWarpSize;
__global__ void __launch_bounds__(kHasWarpgroupMma ? kWarpgroupBound : kWarpSize) probe_kernel() {}

cudaError_t query(int index, Device& device) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    device.compute = 0;
  } else if (status == cudaSuccess) {
    device.compute = attributes.ptxVersion;
  } else {
    return status;
  }
  device.warpgroup_mma = attributes.maxThreadsPerBlock == kWarpgroupBound;
  device.max_cluster = arch_for(device.compute).max_cluster;
  if (device.max_cluster > 1) {
    const cudaLaunchConfig_t config{dim3(device.max_cluster), dim3(kWarpSize)};
    int fits;
    if (const auto error = cudaOccupancyMaxPotentialClusterSize(&fits, probe_kernel, &config)) {
      return error;
    }
    device.max_cluster = std::clamp(fits, 1, device.max_cluster);
  }
  if (const auto error = cudaDeviceGetAttribute(&device.shared_bytes,
                                                cudaDevAttrMaxSharedMemoryPerBlockOptin, index)) {
    return error;
  }
  return cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, index);
}

}  // namespace

cudaError_t describe_current_device(Device& device) {
  static std::mutex mutex;
  static std::map<int, Device> known;

  int index;
  if (const cudaError_t status = cudaGetDevice(&index)) return status;
  const std::lock_guard lock(mutex);
  if (!known.contains(index)) {
    if (const cudaError_t status = query(index, device)) return status;
    known[index] = device;
  }
  device = known[index];
  return cudaSuccess;
}

}  // namespace ebbtide
