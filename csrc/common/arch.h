// What each compiled architecture can do. Plain C++: host and device read the same table.
#pragma once

#ifdef __CUDACC__
#define EBBTIDE_HOST_DEVICE __host__ __device__
#else
#define EBBTIDE_HOST_DEVICE
#endif

namespace ebbtide {

constexpr int kWarpSize = 32;
constexpr int kMaxSequences = 65535;  // a grid's z extent
constexpr int kMaxHeads = 65535;      // a grid's y extent
// The least shared memory that a CTA can have on a supported GPU: sm_86's, sm_89's and sm_120's.
constexpr int kPortableSharedBytes = 99 << 10;
// An SM's shared memory on sm_90, and what the driver reserves of it for each CTA.
constexpr int kHopperSmSharedBytes = 228 << 10, kReservedSharedBytes = 1 << 10;

struct Arch {
  int max_cluster;  // CTAs in a portable cluster; 1 where there are no clusters
  bool bulk_copies;
  bool dependent_launch;  // programmatic dependent launch
  bool float8;            // conversions from e4m3
};

// `compute` is the target that the code was compiled for, whichever GPU runs it.
EBBTIDE_HOST_DEVICE constexpr Arch arch_for(int compute) {
  return compute >= 90 ? Arch{8, true, true, true} : Arch{1, false, false, compute == 89};
}

#ifdef __CUDA_ARCH__
constexpr int kCompiledCompute = __CUDA_ARCH__ / 10;
#else
constexpr int kCompiledCompute = 0;
#endif

// Whether the target being compiled has cvt.rs. Plain sm_100, sm_110a and sm_120a don't.
#if defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM103_ALL)
constexpr bool kHasRoundingInstruction = true;
#else
constexpr bool kHasRoundingInstruction = false;
#endif

// Whether the target being compiled has WGMMA. Plain sm_90 doesn't.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpgroupMma = true;
#else
constexpr bool kHasWarpgroupMma = false;
#endif

struct Device {
  int compute;  // target of the code that the driver loads for this GPU; 0 if none fits
  int multiprocessors;
  int max_cluster;   // the target's, or less on a small partition of a GPU
  int shared_bytes;  // the most that a CTA can have
  bool warpgroup_mma;
};

// The CTAs for which an SM has shared memory.
constexpr int hopper_ctas_per_sm(int shared_bytes) {
  return kHopperSmSharedBytes / (shared_bytes + kReservedSharedBytes);
}

EBBTIDE_HOST_DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

}  // namespace ebbtide
