// Thin PTX wrappers. Those that need sm_90 compile to nothing on older targets, where the
// architecture table keeps them from being reached.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#if __CUDA_ARCH__ >= 900
#define EBBTIDE_SM90_ASM(...) asm volatile(__VA_ARGS__)
#define EBBTIDE_SM80_ASM(...)
#define EBBTIDE_POLL_BARRIER "mbarrier.try_wait.parity.shared::cta.b64"
#else
#define EBBTIDE_SM90_ASM(...)
#define EBBTIDE_SM80_ASM(...) asm volatile(__VA_ARGS__)
#define EBBTIDE_POLL_BARRIER "mbarrier.test_wait.parity.shared.b64"
#endif

namespace ebbtide::ptx {

// Programmatic dependent launch: lets the next kernel start early, if it was launched that way.
__device__ inline void launch_dependents() {
  EBBTIDE_SM90_ASM("griddepcontrol.launch_dependents;" :: : "memory");
}

// Waits until the kernels ahead in the stream have ended, then lets the next one start early.
__device__ inline void wait_for_previous_kernel() {
  EBBTIDE_SM90_ASM("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" :: : "memory");
}

// The wait alone, for a kernel that calls launch_dependents() at another time.
__device__ inline void wait_for_previous_kernel_alone() {
  EBBTIDE_SM90_ASM("griddepcontrol.wait;" :: : "memory");
}

// In place of either wait, where the previous kernel is ours and has itself waited. What came
// before that kernel may then be read, since this drops L1's old copies. The wait must still come
// later.
__device__ inline void start_beside_previous_kernel() {
  EBBTIDE_SM90_ASM("fence.acquire.gpu;" :: : "memory");
}

// threadIdx.x, read anew. What is computed from it isn't hoisted out of a loop to fill registers.
__device__ inline uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Global memory

// atomicMax() without the warp aggregation that nvcc adds to it, which takes registers.
__device__ inline void atomic_max(int* address, int value) {
  asm volatile("red.global.max.s32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// These loads are volatile, so that they are issued here and not sunk to their first use.
__device__ inline uint32_t load_u32(const void* address) {
  uint32_t value;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// This leaves no copy in L1 for a later load to find.
__device__ inline uint32_t load_past_l1(const void* address) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline uint32_t load_u8(const void* address) {
  uint32_t value;
  asm volatile("ld.global.u8 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline uint32_t load_u16(const void* address) {
  uint32_t value;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

template <int Words>
__device__ inline void load_words(uint32_t (&w)[Words], const void* address) {
  static_assert(Words == 1 || Words == 2 || Words == 4);
  if constexpr (Words == 1) {
    w[0] = load_u32(address);
  } else if constexpr (Words == 4) {
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(address));
  } else {
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address));
  }
}

// Loads data that is read only once, bypassing L1. Naming L2's normal eviction policy measures 1%
// faster than leaving it out.
template <int Words>
__device__ inline void load_streaming(uint32_t (&w)[Words], const void* address) {
  static_assert(Words == 1 || Words == 2 || Words == 4);
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  if constexpr (Words == 4) {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(address), "l"(policy));
  } else if constexpr (Words == 2) {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;"
                 : "=r"(w[0]), "=r"(w[1])
                 : "l"(address), "l"(policy));
  } else {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.b32 %0, [%1], %2;"
                 : "=r"(w[0])
                 : "l"(address), "l"(policy));
  }
}

template <int Words>
__device__ inline void store_words(void* address, const uint32_t (&w)[Words]) {
  static_assert(Words == 1 || Words == 2 || Words == 4);
  if constexpr (Words == 4) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(w[0]), "r"(w[1]),
                 "r"(w[2]), "r"(w[3]));
  } else if constexpr (Words == 2) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(w[0]), "r"(w[1]));
  } else {
    asm volatile("st.global.b32 [%0], %1;" ::"l"(address), "r"(w[0]));
  }
}

// A predicated store. Given a branch, the compiler would sink the words' whole computation into it.
template <int Words>
__device__ inline void store_words_if(bool wanted, void* address, const uint32_t (&w)[Words]) {
  static_assert(Words == 2 || Words == 4);
  if constexpr (Words == 4) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.v4.b32 [%1], {%2, %3, %4, %5};\n}" ::
            "r"(int{wanted}),
        "l"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  } else {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.v2.b32 [%1], {%2, %3};\n}" ::"r"(
            int{wanted}),
        "l"(address), "r"(w[0]), "r"(w[1]));
  }
}

__device__ inline void prefetch_l2_bulk(const void* address, uint32_t bytes) {
  EBBTIDE_SM90_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

__device__ inline void prefetch_tensor_map(const void* map) {
  EBBTIDE_SM90_ASM("prefetch.tensormap [%0];" ::"l"(map));
}

// Brings a box of a four-dimensional tensor map to L2.
__device__ inline void tma_prefetch(const void* map, int4 coordinates) {
  EBBTIDE_SM90_ASM("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
                   "r"(coordinates.x), "r"(coordinates.y), "r"(coordinates.z), "r"(coordinates.w));
}

// Copies to shared memory

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The address of the same location in the shared memory of the cluster's CTA `rank`.
__device__ inline uint32_t cluster_address(const void* pointer, int rank) {
  uint32_t address = shared_address(pointer);
  EBBTIDE_SM90_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Starts a cp.async of 16 bytes, which writes zeros if the source is not `wanted`.
__device__ inline void copy_async(void* shared, const void* global, bool wanted = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(wanted ? 16 : 0)
               : "memory");
}

// Waits for all of the thread's calls of copy_async().
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Makes a group of the thread's calls of copy_async() since the last group.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the thread's last `Pending` groups.
template <int Pending>
__device__ inline void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Orders ordinary accesses to shared memory with those of bulk copies and WGMMA.
__device__ inline void fence_async_proxy() {
  EBBTIDE_SM90_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}

// An mbarrier, with the bulk and TMA copies that complete on it. These copies bypass L1, so however
// many bytes are in flight, the SM's other loads don't queue behind them. Before sm_90 it can count
// only arrivals and copy_async().
struct Mbarrier {
  uint64_t barrier;

  // One thread calls this before any other use. A phase completes after `arrivals` calls of
  // expect_bytes() or arrive(), once the expected bytes have landed.
  __device__ void init(int arrivals = 1) {
    EBBTIDE_SM90_ASM(
        "mbarrier.init.shared::cta.b64 [%0], %1;\n"
        "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&barrier)),
        "r"(arrivals) : "memory");
    EBBTIDE_SM80_ASM("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
                     "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    EBBTIDE_SM90_ASM(
        "mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
    EBBTIDE_SM80_ASM(
        "mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
  }

  // A predicated arrival. Given a branch, the compiler could sink it to the end of what follows.
  __device__ void arrive_if(bool wanted) {
    EBBTIDE_SM90_ASM(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::
            "r"(shared_address(&barrier)),
        "r"(int{wanted}) : "memory");
  }

  // Arrives once the thread's calls of copy_async() have landed. It publishes no other store.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier))
                 : "memory");
  }

  // Orders the thread's next bulk copies after the reads of shared memory that it has synchronised
  // with, so that they may overwrite the buffer.
  __device__ static void fence_after_reads() { fence_async_proxy(); }

  // Arrives, and adds `bytes` to what the current phase waits for.
  __device__ void expect_bytes(uint32_t bytes) {
    EBBTIDE_SM90_ASM(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
        "r"(bytes) : "memory");
  }

  __device__ void bulk_copy(void* shared, const void* global, uint32_t bytes) {
    EBBTIDE_SM90_ASM(
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(shared)),
        "l"(global), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
  }

  // Loads a box of a four-dimensional tensor map. What lies outside the tensor arrives as zeros.
  __device__ void tma_load(void* shared, const void* map, int4 coordinates) {
    EBBTIDE_SM90_ASM(
        "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(shared)),
        "l"(map), "r"(coordinates.x), "r"(coordinates.y), "r"(coordinates.z), "r"(coordinates.w),
        "r"(shared_address(&barrier)) : "memory");
  }

  // These three act on this barrier's counterpart in the cluster's CTA `rank`.
  __device__ void arrive_remote(int rank) {
    EBBTIDE_SM90_ASM("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
        cluster_address(&barrier, rank)) : "memory");
  }

  __device__ void expect_bytes_remote(int rank, uint32_t bytes) {
    EBBTIDE_SM90_ASM("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                         cluster_address(&barrier, rank)),
                     "r"(bytes) : "memory");
  }

  // Copies from this CTA's shared memory to the same location in CTA `rank`. The threads that wrote
  // it must have called fence_async_proxy().
  __device__ void bulk_copy_remote(int rank, const void* shared, uint32_t bytes) {
    EBBTIDE_SM90_ASM(
        "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
        "[%3];" ::"r"(cluster_address(shared, rank)),
        "r"(shared_address(shared)), "r"(bytes), "r"(cluster_address(&barrier, rank)) : "memory");
  }

  // Returns once phase number `phase` has completed, and its data is visible to the calling thread.
  __device__ void wait(int phase) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "RETRY:\n" EBBTIDE_POLL_BARRIER
        " done, [%0], %1;\n"
        "@!done bra RETRY;\n"
        "}" ::"r"(shared_address(&barrier)),
        "r"(phase & 1)
        : "memory");
  }
};

// Starts a TMA store of a box of a four-dimensional tensor map. A fence_async_proxy() must come
// between the writes to `shared` and this.
__device__ inline void tma_store(const void* map, int4 coordinates, const void* shared) {
  EBBTIDE_SM90_ASM(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          map),
      "r"(coordinates.x), "r"(coordinates.y), "r"(coordinates.z), "r"(coordinates.w),
      "r"(shared_address(shared)) : "memory");
}

// Commits the thread's TMA stores as a group, and waits until all but the last `Pending` groups
// have read their shared memory.
template <int Pending>
__device__ inline void wait_for_tma_stores() {
  EBBTIDE_SM90_ASM(
      "cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// A barrier among `threads` threads of a CTA, in whole warps. __syncthreads() is number 0.
__device__ inline void named_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The same, returning whether `vote` is true in any of the threads.
__device__ inline bool any_at_barrier(int id, int threads, bool vote) {
  int any;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\nbar.red.or.pred p, %1, %2, p;\n"
      "selp.b32 %0, 1, 0, p;\n}"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(int{vote})
      : "memory");
  return any;
}

// A barrier of the whole CTA that its warps may reach at different instructions, which they may not
// with __syncthreads().
__device__ inline void sync_branches() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Counts towards a named barrier without waiting.
__device__ inline void arrive_at_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Arithmetic

__device__ inline float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float2 fma2(float2 a, float2 b, float2 c) {
#if __CUDA_ARCH__ >= 1000
  return __ffma2_rn(a, b, c);
#else
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y)};
#endif
}

__device__ inline float2 mul2(float2 a, float2 b) {
#if __CUDA_ARCH__ >= 1000
  return __fmul2_rn(a, b);
#else
  return {a.x * b.x, a.y * b.y};
#endif
}

// Two values as a word of fp16 or bf16, each rounded by its half of `random`. Only for targets with
// kHasRoundingInstruction.
template <typename T>
__device__ inline uint32_t round_stochastically(float low, float high, uint32_t random) {
  uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rs.f16x2.f32 %0, %1, %2, %3;"
        : "=r"(word)
        : "f"(high), "f"(low), "r"(random & 0x1fff1fff));
  } else {
    asm("cvt.rs.bf16x2.f32 %0, %1, %2, %3;" : "=r"(word) : "f"(high), "f"(low), "r"(random));
  }
  return word;
}

// Tensor cores

// This is volatile, or the compiler would hoist it out of loops and keep each result in a register.
__device__ inline float truncate_to_tf32(float value) {
  asm volatile("and.b32 %0, %0, 0xffffe000;" : "+f"(value));
  return value;
}

__device__ inline float round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// sums[16 x 8] += a[16 x 8] b[8 x 8], of which only each value's top 19 bits count.
__device__ inline void mma_tf32(float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

// Clusters

__device__ inline void cluster_arrive_relaxed() {
  EBBTIDE_SM90_ASM("barrier.cluster.arrive.relaxed;" :: : "memory");
}

__device__ inline void cluster_wait() { EBBTIDE_SM90_ASM("barrier.cluster.wait;" :: : "memory"); }

// An mbarrier that counts the bytes other CTAs of the cluster send to this one. Unlike a releasing
// cluster barrier, it doesn't wait for the senders' global stores to land.
struct ClusterMbarrier {
  uint64_t barrier;

  // One thread calls this. A cluster barrier must follow before any CTA sends.
  __device__ void init() {
    EBBTIDE_SM90_ASM(
        "mbarrier.init.shared::cta.b64 [%0], 1;\n"
        "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&barrier)) : "memory");
  }

  // One thread calls this once for each phase, before or after the phase's bytes arrive.
  __device__ void expect_bytes(uint32_t bytes) {
    EBBTIDE_SM90_ASM(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
        "r"(bytes) : "memory");
  }

  // Copies four floats of this CTA's shared memory to the same location in CTA `rank`.
  __device__ void send(const float* source, int rank) {
    send(*reinterpret_cast<const float4*>(source), source, rank);
  }

  __device__ void send(float4 value, const float* target, int rank) {
    EBBTIDE_SM90_ASM(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(cluster_address(target, rank)),
        "r"(cluster_address(&barrier, rank)), "f"(value.x), "f"(value.y), "f"(value.z),
        "f"(value.w) : "memory");
  }

  // Returns once every expected byte is visible to the calling thread.
  __device__ void wait(int phase = 0) {
    EBBTIDE_SM90_ASM(
        "{\n"
        ".reg .pred done;\n"
        "RETRY:\n"
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra RETRY;\n"
        "}" ::"r"(shared_address(&barrier)),
        "r"(phase & 1) : "memory");
  }
};

}  // namespace ebbtide::ptx
