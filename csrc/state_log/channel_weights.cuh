// Weighs a log's entries where the decay differs by channel, with a thread for each channel.
#pragma once

#include "state_log/entries.cuh"

namespace ebbtide::log {

class ChannelWeights {
 public:
  // Starts the loads. The decays go where their entries' weights will be.
  __device__ void fetch(Weights<true>& weights, const HeadLog& log, int warp, int count) {
    const unsigned lane = threadIdx.x % kWarpSize, channel = warp * kWarpSize + lane % 8 * 4;
    if (lane < count) scale_ = __uint_as_float(ptx::load_u32(&log.scale(lane)));
#pragma unroll
    for (int pass = 0, entry = lane / 8; pass < kMaxEntries / 4; ++pass, entry += 4) {
      ptx::copy_async(&weights.entries[entry][channel],
                      log.channel_decays(entry < count ? entry : 0) + channel, entry < count);
    }
  }

  // Once the warp's copies have landed, this leaves the weights of the thread's channel.
  __device__ void stage(Weights<true>& weights, int channel, int count) const {
    float later = 1.f;
#pragma unroll
    for (int first = kMaxEntries - 4; first >= 0; first -= 4) {
      if (first >= count) continue;
      float decays[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) decays[i] = weights.entries[first + i][channel];
#pragma unroll
      for (int i = 3; i >= 0; --i) {
        weights.entries[first + i][channel] = __shfl_sync(kAllLanes, scale_, first + i) * later;
        if (first + i < count) later *= decays[i];
      }
    }
    weights.checkpoint[channel] = later;
  }

 private:
  float scale_ = 0.f;
};

}  // namespace ebbtide::log
