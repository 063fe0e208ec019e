// Host stand-ins for CUDA's keywords and built-ins, and for kernels/runtime.cuh.
#pragma once

#include <algorithm>
#include <cmath>

#include "host_floats.h"
#include "scheduler.h"

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __grid_constant__
#define threadIdx (emulator::current().thread)
#define blockIdx (emulator::current().block)

namespace lapa2 {

using dim3 = emulator::Index;

// UBSan checks each vector load against these alignments.
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

inline const auto& whole_warp(unsigned mask, const char* instruction, uint32_t operand) {
  if (mask != 0xffffffffu) emulator::fail("only collectives of a whole warp are modelled");
  return emulator::exchange(instruction, {operand});
}

inline void __syncthreads() { emulator::block_barrier(); }
inline void __syncwarp() { emulator::exchange("bar.warp.sync", {}); }

inline float __shfl_sync(unsigned mask, float x, int source) {
  return same_bits<float>(whole_warp(mask, "shfl.sync", same_bits<uint32_t>(x))[source % 32][0]);
}

inline float __shfl_xor_sync(unsigned mask, float x, int flip) {
  return __shfl_sync(mask, x, static_cast<int>(threadIdx.x % 32) ^ flip);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const auto& votes = whole_warp(mask, "vote.sync", vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane][0] << lane;
  return bits;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }

inline int __reduce_min_sync(unsigned mask, int x) {
  for (const auto& other : whole_warp(mask, "redux.sync", x)) x = std::min<int>(x, other[0]);
  return x;
}

inline int __reduce_max_sync(unsigned mask, int x) { return ~__reduce_min_sync(mask, ~x); }

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

inline unsigned char* shared_memory() { return emulator::shared_bytes(); }

struct Prepared {
  int resident_blocks;
  bool can_wait;
};

// A small chip, so that modest shapes are planned both with and without splits.
template <auto kKernel>
Prepared prepare_kernel(int, int) {
  return {32, false};
}

template <class Argument>
void launch_kernel(void (*kernel)(Argument), dim3 grid, int threads, int shared_bytes, void*,
                   const Argument& argument, bool = false) {
  emulator::run_grid(grid, threads, shared_bytes, [&] { kernel(argument); });
}

}  // namespace lapa2
