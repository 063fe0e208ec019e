// What the kernels need from the CUDA runtime: shared memory, occupancy and a checked launch.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <map>
#include <mutex>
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

struct Prepared {
  int resident_blocks;  // how many the device runs at once
  bool can_wait;        // its code has wait_for_previous_kernel(), which that for sm_80 lacks
};

// Lets the kernel use `shared_bytes` on the current device. The runtime is asked once for each
// kernel and device.
template <auto kKernel>
Prepared prepare_kernel(int threads, int shared_bytes) {
  static std::mutex mutex;
  static std::map<int, Prepared> devices;

  int device;
  check_cuda(cudaGetDevice(&device), "find the current device");
  const std::lock_guard lock(mutex);
  if (const auto known = devices.find(device); known != devices.end()) return known->second;

  int processors, blocks;
  cudaFuncAttributes attributes;
  check_cuda(
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "load the kernel");
  check_cuda(cudaFuncGetAttributes(&attributes, kKernel), "describe the kernel");
  check_cuda(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device),
             "count the multiprocessors");
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kKernel, threads, shared_bytes),
             "compute the occupancy");
  return devices[device] = {processors * blocks, attributes.ptxVersion >= 90};
}

// A kernel that starts `early` must call wait_for_previous_kernel().
template <class Argument>
void launch_kernel(void (*kernel)(Argument), dim3 grid, int threads, int shared_bytes, void* stream,
                   const Argument& argument, bool early = false) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = grid, config.blockDim = dim3(threads), config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &overlap, config.numAttrs = early;
  check_cuda(cudaLaunchKernelEx(&config, kernel, argument), "launch the kernel");
}

}  // namespace lapa2
