// What the kernels need from the CUDA runtime: shared memory, occupancy and a checked launch.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cmath>
#include <stdexcept>
#include <string>

namespace lapa2 {

__device__ inline unsigned char* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this error as its own
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

// Lets the kernel use `shared_bytes` on the current device, and returns how many of its blocks
// that device runs at once. The runtime is asked once for each kernel and device.
template <auto kKernel>
int prepare_kernel(int threads, int shared_bytes) {
  constexpr int kRememberedDevices = 64;
  static std::atomic<int> remembered[kRememberedDevices];

  int device;
  check_cuda(cudaGetDevice(&device), "find the current device");
  if (device < kRememberedDevices && remembered[device]) return remembered[device];

  int processors, blocks;
  check_cuda(
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "load the kernel");
  check_cuda(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device),
             "count the multiprocessors");
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kKernel, threads, shared_bytes),
             "compute the occupancy");
  if (device < kRememberedDevices) remembered[device] = processors * blocks;
  return processors * blocks;
}

template <class Argument>
void launch_kernel(void (*kernel)(Argument), dim3 grid, int threads, int shared_bytes, void* stream,
                   const Argument& argument) {
  kernel<<<grid, threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(argument);
  check_cuda(cudaGetLastError(), "launch the kernel");
}

}  // namespace lapa2
