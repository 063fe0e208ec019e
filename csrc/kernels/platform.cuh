// The kernels reach the hardware through these two headers alone, so the emulator replaces them.
#pragma once

#ifdef LAPA2_EMULATED
#include "emulator/cuda_model.h"
#include "emulator/ptx_model.h"
#else
#include "ptx.cuh"
#include "runtime.cuh"
#endif

namespace lapa2 {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline int lane_id() { return static_cast<int>(threadIdx.x) % kLanes; }
__device__ inline int warp_id() { return static_cast<int>(threadIdx.x) / kLanes; }

// Reductions over each aligned group of kWidth lanes. Every lane gets the result.
template <int kWidth>
__device__ inline float lanes_max(float x) {
#pragma unroll
  for (int step = 1; step < kWidth; step *= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

template <int kWidth>
__device__ inline float lanes_sum(float x) {
#pragma unroll
  for (int step = 1; step < kWidth; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

}  // namespace lapa2
