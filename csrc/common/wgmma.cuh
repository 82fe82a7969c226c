// PTX wrappers for WGMMA, a warpgroup's asynchronous MMA. Only for targets with kHasWarpgroupMma.
#pragma once

#include <cstdint>

#include "common/ptx.cuh"

namespace ebbtide::wgmma {

constexpr int kThreads = 128;

// A K-major swizzled matrix in shared memory, with rows of 64 or 128 bytes.
template <int RowBytes>
struct Matrix {
  static constexpr int kTransposed = 0;
  uint32_t location;  // the address, in units of 16 bytes

  __device__ static Matrix at(uint32_t address) { return {(address & 0x3ffff) >> 4}; }
  __device__ Matrix operator+(uint32_t bytes) const { return {location + bytes / 16}; }

  __device__ uint64_t descriptor() const {
    constexpr uint64_t kEightRows = 8 * RowBytes / 16, kSwizzle = RowBytes == 128 ? 1 : 2;
    return location | kEightRows << 32 | kSwizzle << 62;
  }
};

// An MN-major matrix of 16-bit values, with swizzled rows of 128 bytes. Each further 64 columns are
// a block of their own, `BlockBytes` after the last.
template <int BlockBytes>
struct TransposedMatrix {
  static constexpr int kTransposed = 1;
  Matrix<128> first_block;

  __device__ uint64_t descriptor() const {
    return first_block.descriptor() | BlockBytes / 16 << 16;
  }
};

// An unswizzled matrix of 16-bit values with K = 16. Each 8 rows are two dense 8 x 8 matrices.
struct Panel {
  static constexpr int kTransposed = 0;
  uint32_t location;

  __device__ uint64_t descriptor() const {
    constexpr uint64_t kEightColumns = 128 / 16, kEightRows = 256 / 16;
    return location | kEightColumns << 16 | kEightRows << 32;
  }
};

// This must precede WGMMAs whose registers ordinary instructions have touched.
__device__ inline void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving the registers' uses across this point.
template <int Count>
__device__ inline void fence_operand(float (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

__device__ inline void fence_operand(uint32_t (&fragment)[4]) {
#pragma unroll
  for (uint32_t& word : fragment) asm volatile("" : "+r"(word)::"memory");
}

template <int Count>
__device__ inline void fence_operand(uint32_t (&fragments)[Count][4]) {
#pragma unroll
  for (auto& fragment : fragments) fence_operand(fragment);
}

// Waits for all but the last `Pending` committed groups.
template <int Pending>
__device__ inline void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The same, where `sums` is the accumulator that they write.
template <int Pending = 0, int Count>
__device__ inline void wait_for(float (&sums)[Count]) {
  wait<Pending>();
  fence_operand(sums);
}

// A thread that stores to shared memory calls this before the barrier after which WGMMAs read it.
__device__ inline void fence_shared_stores() { ptx::fence_async_proxy(); }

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
#define EBBTIDE_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define EBBTIDE_FIRST_16 EBBTIDE_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define EBBTIDE_FIRST_24 EBBTIDE_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define EBBTIDE_FIRST_32 EBBTIDE_FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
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
__device__ inline void mma_e4m3(float (&d)[64], Matrix<RowBytes> a, Matrix<RowBytes> b, int add) {
  asm volatile(EBBTIDE_MULTIPLY("%66", "m64n128k32", "{" EBBTIDE_FIRST_64 "}, %64, %65")
               : EBBTIDE_SUMS_32(0), EBBTIDE_SUMS_32(32)
               : "l"(a.descriptor()), "l"(b.descriptor()), "r"(add));
}

template <int RowBytes>
__device__ inline void mma_e4m3(float (&d)[64], const uint32_t (&a)[4], Matrix<RowBytes> b,
                                int add) {
  asm volatile(
      EBBTIDE_MULTIPLY("%69", "m64n128k32", "{" EBBTIDE_FIRST_64 "}, {%64, %65, %66, %67}, %68")
      : EBBTIDE_SUMS_32(0), EBBTIDE_SUMS_32(32)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(add));
}

template <int RowBytes>
__device__ inline void mma_e4m3(float (&d)[32], const uint32_t (&a)[4], Matrix<RowBytes> b,
                                int add) {
  asm volatile(
      EBBTIDE_MULTIPLY("%37", "m64n64k32", "{" EBBTIDE_FIRST_32 "}, {%32, %33, %34, %35}, %36")
      : EBBTIDE_SUMS_32(0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(add));
}

#define EBBTIDE_MULTIPLY_AS(type, shape, sums, a_and_b, add_flag, transposed, ...)            \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " add_flag                               \
               ", 0;\n"                                                                       \
               "wgmma.mma_async.sync.aligned." shape ".f32" type type " {" sums "}, " a_and_b \
               ", add, 1, 1, " transposed ";\n}"                                              \
               : __VA_ARGS__                                                                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(add),   \
                 "n"(B::kTransposed))
#define EBBTIDE_MULTIPLY_16(...)               \
  if constexpr (std::is_same_v<T, __half>) {   \
    EBBTIDE_MULTIPLY_AS(".f16", __VA_ARGS__);  \
  } else {                                     \
    EBBTIDE_MULTIPLY_AS(".bf16", __VA_ARGS__); \
  }

// d[64 x N] = a[64 x 16] b[N x 16]^T, of fp16 or bf16, plus d if `add`.
template <typename T, int N, typename B>
__device__ inline void mma_16bit(float* d, const uint32_t (&a)[4], B b, int add) {
  if constexpr (N == 8) {
    EBBTIDE_MULTIPLY_16("m64n8k16", "%0, %1, %2, %3", "{%4, %5, %6, %7}, %8", "%9", "%10",
                        EBBTIDE_SUMS_4(0));
  } else if constexpr (N == 16) {
    EBBTIDE_MULTIPLY_16("m64n16k16", EBBTIDE_FIRST_8, "{%8, %9, %10, %11}, %12", "%13", "%14",
                        EBBTIDE_SUMS_4(0), EBBTIDE_SUMS_4(4));
  } else if constexpr (N == 32) {
    EBBTIDE_MULTIPLY_16("m64n32k16", EBBTIDE_FIRST_16, "{%16, %17, %18, %19}, %20", "%21", "%22",
                        EBBTIDE_SUMS_16(0));
  } else if constexpr (N == 48) {
    EBBTIDE_MULTIPLY_16("m64n48k16", EBBTIDE_FIRST_24, "{%24, %25, %26, %27}, %28", "%29", "%30",
                        EBBTIDE_SUMS_16(0), EBBTIDE_SUMS_4(16), EBBTIDE_SUMS_4(20));
  } else if constexpr (N == 64) {
    EBBTIDE_MULTIPLY_16("m64n64k16", EBBTIDE_FIRST_32, "{%32, %33, %34, %35}, %36", "%37", "%38",
                        EBBTIDE_SUMS_32(0));
  } else {
    static_assert(N == 128);
    EBBTIDE_MULTIPLY_16("m64n128k16", EBBTIDE_FIRST_64, "{%64, %65, %66, %67}, %68", "%69", "%70",
                        EBBTIDE_SUMS_32(0), EBBTIDE_SUMS_32(32));
  }
}

// The same, of bf16, with a in shared memory and N = 64.
__device__ inline void mma_bf16(float (&d)[32], Matrix<128> a, Matrix<128> b, int add) {
  asm volatile(
      "{\n.reg .pred add;\nsetp.ne.b32 add, %34, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" EBBTIDE_FIRST_32
      "}, %32, %33, add, 1, 1, 0, 0;\n}"
      : EBBTIDE_SUMS_32(0)
      : "l"(a.descriptor()), "l"(b.descriptor()), "r"(add));
}

#undef EBBTIDE_MULTIPLY
#undef EBBTIDE_MULTIPLY_AS
#undef EBBTIDE_MULTIPLY_16
#undef EBBTIDE_SUMS_4
#undef EBBTIDE_SUMS_16
#undef EBBTIDE_SUMS_32
#undef EBBTIDE_FIRST_8
#undef EBBTIDE_FIRST_16
#undef EBBTIDE_FIRST_24
#undef EBBTIDE_FIRST_32
#undef EBBTIDE_FIRST_64

}  // namespace ebbtide::wgmma
