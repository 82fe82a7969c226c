// PTX wrappers for a warpgroup's asynchronous products. Only for targets with kHasWarpgroupMma.
#pragma once

#include <cstdint>

#include "common/ptx.cuh"

namespace ebbtide::wgmma {

constexpr int kThreads = 128;

// A swizzled matrix in shared memory, whose rows of 64 or 128 bytes run along the summed axis.
template <int RowBytes>
struct Matrix {
  uint32_t location;  // the address, in units of 16 bytes

  __device__ static Matrix at(uint32_t address) { return {(address & 0x3ffff) >> 4}; }
  __device__ Matrix operator+(uint32_t bytes) const { return {location + bytes / 16}; }

  __device__ uint64_t descriptor() const {
    constexpr uint64_t kEightRows = 8 * RowBytes / 16, kSwizzle = RowBytes == 128 ? 1 : 2;
    return location | kEightRows << 32 | kSwizzle << 62;
  }
};

// Before products that use registers which ordinary instructions have touched.
__device__ inline void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving the registers' uses across this point.
template <int Count>
__device__ inline void pin(float (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// Waits for the committed products, which include those into `sums`.
template <int Count>
__device__ inline void wait_for(float (&sums)[Count]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

// Ordinary stores to shared memory need this before a barrier, if products read them after it.
__device__ inline void publish_stores() { ptx::fence_async_proxy(); }

template <int Registers>
__device__ inline void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ inline void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

#define EBBTIDE_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define EBBTIDE_SUMS_16(i) \
  EBBTIDE_SUMS_4(i), EBBTIDE_SUMS_4(i + 4), EBBTIDE_SUMS_4(i + 8), EBBTIDE_SUMS_4(i + 12)
#define EBBTIDE_SUMS_32(i) EBBTIDE_SUMS_16(i), EBBTIDE_SUMS_16(i + 16)
#define EBBTIDE_FIRST_32                                                                       \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define EBBTIDE_FIRST_64                                                                    \
  EBBTIDE_FIRST_32                                                                          \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define EBBTIDE_MULTIPLY(add, shape, operands) \
  "{\n.reg .pred add;\nsetp.ne.b32 add, " add  \
  ", 0;\n"                                     \
  "wgmma.mma_async.sync.aligned." shape ".f32.e4m3.e4m3 " operands ", add, 1, 1;\n}"

// d[64 x N] = a[64 x 32] b[N x 32]^T, of e4m3, plus d if `add`. A thread holds N / 2 of the sums,
// which keep only about 14 bits.
template <int RowBytes>
__device__ inline void multiply(float (&d)[64], Matrix<RowBytes> a, Matrix<RowBytes> b, int add) {
  asm volatile(EBBTIDE_MULTIPLY("%66", "m64n128k32", "{" EBBTIDE_FIRST_64 "}, %64, %65")
               : EBBTIDE_SUMS_32(0), EBBTIDE_SUMS_32(32)
               : "l"(a.descriptor()), "l"(b.descriptor()), "r"(add));
}

template <int RowBytes>
__device__ inline void multiply(float (&d)[64], const uint32_t (&a)[4], Matrix<RowBytes> b,
                                int add) {
  asm volatile(
      EBBTIDE_MULTIPLY("%69", "m64n128k32", "{" EBBTIDE_FIRST_64 "}, {%64, %65, %66, %67}, %68")
      : EBBTIDE_SUMS_32(0), EBBTIDE_SUMS_32(32)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(add));
}

template <int RowBytes>
__device__ inline void multiply(float (&d)[32], const uint32_t (&a)[4], Matrix<RowBytes> b,
                                int add) {
  asm volatile(
      EBBTIDE_MULTIPLY("%37", "m64n64k32", "{" EBBTIDE_FIRST_32 "}, {%32, %33, %34, %35}, %36")
      : EBBTIDE_SUMS_32(0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(add));
}

#undef EBBTIDE_MULTIPLY
#undef EBBTIDE_SUMS_4
#undef EBBTIDE_SUMS_16
#undef EBBTIDE_SUMS_32
#undef EBBTIDE_FIRST_32
#undef EBBTIDE_FIRST_64

}  // namespace ebbtide::wgmma
