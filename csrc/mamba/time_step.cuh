// A token's step size.
#pragma once

#include "common/numeric.cuh"

namespace ebbtide::mamba {

// Turns dt, its bias and A into a step size and a decay.
class TimeStep {
 public:
  // Starts the loads. P is an Update or a Step, and `position` a head or a head's row.
  template <typename P, typename... Position>
  __device__ void fetch(const P& p, const char* dt, Position... position) {
    dt_.fetch(dt, p.dt.dtype);
    a_.fetch(p.a.at(position...), p.a.dtype);
    if (p.dt_bias) bias_.fetch(p.dt_bias.at(position...), p.dt_bias.dtype);
  }

  template <typename P>
  __device__ float size(const P& p) const {
    const float dt = dt_.value(p.dt.dtype) + bias_.value(p.dt_bias.dtype);
    return p.softplus ? softplus(dt) : dt;
  }

  template <typename P>
  __device__ float decay(const P& p, float size) const {
    return decay_from_log(a_.value(p.a.dtype) * size);
  }

 private:
  Scalar dt_, bias_, a_;
};

}  // namespace ebbtide::mamba
