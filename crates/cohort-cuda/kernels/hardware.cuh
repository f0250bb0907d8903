// All that the kernels ask of a GPU beyond plain C++. The tests' emulator has a file of its own in this one's place.
#pragma once

#define KERNEL(name, most_threads, ...) extern "C" __global__ __launch_bounds__(most_threads) void name(__VA_ARGS__)
#define INLINE __device__ __forceinline__
#define RARE __device__ __noinline__

// From sm_90 on, a kernel starts while the one before it ends. Each calls this before it touches memory.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// As many bytes as the launch asked for.
INLINE void* shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

template <class T> INLINE T of_lane(T value, int lane) { return __shfl_sync(~0u, value, lane); }
template <class T> INLINE T of_partner(T value, int bits) { return __shfl_xor_sync(~0u, value, bits); }
INLINE unsigned lanes_where(bool holds) { return __ballot_sync(~0u, holds); }

INLINE int take_ticket(int* count) { return atomicAdd(count, 1); }

// Whoever has awaited the flag sees what this block wrote before its last barrier, and so does the rest of that
// thread's block after its next one.
INLINE void raise_flag(int* flag) {
  __threadfence();
  asm volatile("st.release.gpu.global.b32 [%0], 1;" ::"l"(flag) : "memory");
}

INLINE void await_flag(const int* flag) {
  for (int is_raised;; __nanosleep(200)) {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(is_raised) : "l"(flag) : "memory");
    if (is_raised) return;
  }
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE unsigned bf16_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// Sixteen aligned bytes, from global to shared memory. If they are not present, nothing is read and zeros arrive.
INLINE void start_copy(void* to, const void* from, bool is_present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(is_present ? 16 : 0)
               : "memory");
}

INLINE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `LEFT` groups.
template <int LEFT> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory"); }

// Four 8 x 8 matrices of bf16. Lane 8m + r names row r of matrix m.
INLINE void load_matrices(unsigned (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

INLINE void load_matrices_transposed(unsigned (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// c[16, 8] += a[16, 16] b[16, 8], on the tensor cores.
INLINE void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}
