// Random GDN layers in vLLM's layout, and a cold-L2 timer, for sweeps that run without torch.
#pragma once

#include <cuda_bf16.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "delta/geometry.h"
#include "delta/params.h"
#include "state_log/log.h"

namespace ebbtide::delta {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "CUDA error: %s\n", cudaGetErrorString(status));
  std::exit(1);
}

// Values of magnitude 0.25 to 0.5 whether they are read as bf16 or as fp32.
__global__ void fill_random(uint32_t* words, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    words[i] = (static_cast<uint32_t>(i * 0x9e3779b97f4a7c15ull >> 29) & 0x807f807fu) | 0x3e803e80u;
  }
}

struct Case {
  int batch, tokens, key_heads, group, state_bytes;
  bool snapshots;       // a slot per token, as in verify
  int log_entries = 0;  // above 0, the step is deferred, and verify needs only one slot

  Problem problem() const {
    return {batch, key_heads, group, 128, 128, state_bytes, tokens > 1, tokens};
  }
};

struct Layer {
  Params p;
  Conv conv;
  Norm norm;
  log::Log log;
};

class Workload {
 public:
  explicit Workload(const Case& c) {
    constexpr double kBytesPerReplay = 600e6;
    const double head_bytes = 128.0 * 128 * c.state_bytes;
    const double moved =
        head_bytes * c.key_heads * c.group * c.batch * (c.log_entries ? 1 : 1 + c.tokens);
    const int count =
        std::clamp(static_cast<int>(kBytesPerReplay / moved) + 1, c.log_entries ? 12 : 2, 64);
    flush_ = random(kFlushBytes);
    for (int i = 0; i < count; ++i) layers_.push_back(make_layer(c));
    check(cudaStreamCreate(&stream_));
    check(cudaDeviceSynchronize());
  }

  ~Workload() {
    for (void* allocation : allocations_) cudaFree(allocation);
    cudaStreamDestroy(stream_);
  }

  // Median microseconds of run(layer, stream), in a graph that cycles through the layers.
  template <typename Run>
  float time(Run run) const {
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    cudaEvent_t start, end;
    check(cudaEventCreate(&start));
    check(cudaEventCreate(&end));
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    for (const Layer& layer : layers_) check(run(layer, stream_));
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&replay, graph));
    check(cudaGraphLaunch(replay, stream_));
    float millis[5];
    for (float& elapsed : millis) {
      // Empties L2, and lasts long enough to keep launch latency out of the figure.
      check(cudaMemsetAsync(flush_, 0, kFlushBytes, stream_));
      check(cudaEventRecord(start, stream_));
      check(cudaGraphLaunch(replay, stream_));
      check(cudaEventRecord(end, stream_));
      check(cudaEventSynchronize(end));
      check(cudaEventElapsedTime(&elapsed, start, end));
    }
    cudaGraphExecDestroy(replay), cudaGraphDestroy(graph);
    cudaEventDestroy(start), cudaEventDestroy(end);
    std::ranges::sort(millis);
    return millis[2] * 1e3f / layers_.size();
  }

 private:
  char* random(size_t bytes) {
    check(cudaMalloc(&allocations_.emplace_back(), bytes + 4));
    fill_random<<<512, 256>>>(static_cast<uint32_t*>(allocations_.back()), bytes / 4 + 1);
    return static_cast<char*>(allocations_.back());
  }

  char* upload(const std::vector<int>& values) {
    char* data = random(values.size() * 4);
    check(cudaMemcpy(data, values.data(), values.size() * 4, cudaMemcpyHostToDevice));
    return data;
  }

  Layer make_layer(const Case& c) {
    constexpr DType kBf16 = DType::kBFloat16;
    constexpr int64_t kHead = 128 * 2;
    const int tokens = c.batch * c.tokens, columns = c.snapshots ? c.tokens : 1;
    const int own_slots = c.log_entries ? 1 : columns, pool_slots = c.batch * own_slots + 1;
    const int64_t heads = c.key_heads * c.group, qkv = (2 * c.key_heads + heads) * kHead;
    const int64_t row = qkv + heads * kHead, head_state = 128 * 128 * c.state_bytes;
    const int64_t history = (2 + columns) * qkv, page = history + heads * head_state;

    std::vector<int> slots(pool_slots - 1), starts(c.batch + 1);
    std::iota(slots.begin(), slots.end(), 1);
    std::ranges::shuffle(slots, shuffler_);
    for (int n = 0; n <= c.batch; ++n) starts[n] = n * c.tokens;
    char *pool = random(page * pool_slots), *x = random(row * tokens);
    char* ba = random(4 * heads * tokens);

    Layer layer{};
    Params& p = layer.p;
    p.routing = {{},         {upload(slots), {4 * own_slots, c.log_entries ? 0 : 4}},
                 {},         c.batch,
                 tokens,     c.tokens,
                 c.tokens,   columns,
                 pool_slots, 0};
    if (c.snapshots) {
      p.routing.cu_seqlens = {upload(starts), {4}};
      p.routing.num_accepted = {upload(std::vector<int>(c.batch, 2)), {4}};
    }
    p.key_heads = c.key_heads, p.group = c.group, p.key_dim = p.value_dim = 128;
    p.store = c.snapshots ? Store::kSlotPerToken : Store::kInPlace;
    p.state = {pool + history, {page, head_state}, c.state_bytes == 4 ? DType::kFloat32 : kBf16};
    p.q = p.k = {x, {row, kHead, 2}, kBf16};
    p.k.data += c.key_heads * kHead;
    p.v = {x + 2 * c.key_heads * kHead, {row, c.group * kHead, kHead, 2}, kBf16};
    p.scale = 0.088f, p.l2_norm = true;
    p.gates.beta = {ba, {4 * heads, 2 * c.group, 2}, kBf16};
    p.gates.g = {ba + 2 * heads, {4 * heads, 2 * c.group, 2, 0}, kBf16};
    p.gates.a_log = {random(4 * heads), {4}, DType::kFloat32};
    p.gates.dt_bias = {random(2 * heads), {2, 0}, kBf16};
    p.gates.beta_scale = 1.f;
    p.out = {random(tokens * heads * kHead), {heads * kHead, c.group * kHead, kHead, 2}, kBf16};
    layer.conv = {{pool, {page, 2, qkv}, kBf16}, {random(4 * qkv), {8, 2}, kBf16}, {}, 4};
    layer.norm = {p.v, {random(kHead), {2}, kBf16}, nullptr, 1e-6f, false};
    layer.norm.z.data = x + qkv;
    if (c.log_entries) layer.log = make_log(c);
    return layer;
  }

  // The rows' logs have every length between two write-backs, as they would in a running engine.
  log::Log make_log(const Case& c) {
    std::vector<int> rows(c.batch), cursors;
    std::iota(rows.begin(), rows.end(), 0);
    for (int length = c.log_entries / 2; const int row : rows) {
      cursors.insert(cursors.end(), {length, 0, 0, 0});
      if (log::writes_back(length, 0, c.tokens, c.log_entries)) length = 0;
      length += std::max(1, (7 * c.tokens + row % 5 * 2 + 1) / 10);
    }
    const size_t keys = c.batch * c.key_heads * c.log_entries, entries = keys * c.group;
    return {{reinterpret_cast<log::Cursor*>(upload(cursors)), {upload(rows), {4}}, c.batch, 1},
            reinterpret_cast<uint16_t*>(random(keys * 128 * 2)),
            reinterpret_cast<uint16_t*>(random(entries * 128 * 2)),
            reinterpret_cast<float*>(random(entries * 4)),
            reinterpret_cast<float*>(random(entries * 4)),
            nullptr,
            c.log_entries};
  }

  static constexpr size_t kFlushBytes = 256 << 20;

  char* flush_;
  std::vector<Layer> layers_;
  std::vector<void*> allocations_;
  std::mt19937 shuffler_;
  cudaStream_t stream_;
};

}  // namespace ebbtide::delta
