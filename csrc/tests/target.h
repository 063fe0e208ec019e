// What a test runs on. nvcc builds it for a GPU; the host compiler builds it for the CPU.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <memory>

#include "emulator/sanitizer.h"
#include "harness.h"

#ifdef __CUDACC__
#include "runtime.cuh"
#endif

namespace testing {

#ifdef __CUDACC__

// Each buffer has a twin on the device, in plain cudaMalloc memory as the product's is.
struct Twin {
  char* device;
  size_t bytes;
};
inline std::map<char*, Twin> twins;  // by the host's address

inline std::shared_ptr<void> allocate_bytes(size_t bytes) {
  char *host = static_cast<char*>(std::malloc(bytes + 1)), *device;
  lapa2::check_cuda(cudaMalloc(&device, bytes ? bytes : 1), "allocate");
  twins[host] = {device, bytes};
  return {host, [device](char* host) { twins.erase(host), cudaFree(device), std::free(host); }};
}

template <class T>
T* on_target(T* pointer) {
  if (!pointer) return nullptr;
  char* address = const_cast<char*>(reinterpret_cast<const char*>(pointer));
  const auto& [host, twin] = *std::prev(twins.upper_bound(address));
  return reinterpret_cast<T*>(twin.device + (address - host));
}

template <class Launch>
void launch_on_target(Launch launch) {
  for (const auto& [host, twin] : twins) {
    lapa2::check_cuda(cudaMemcpy(twin.device, host, twin.bytes, cudaMemcpyDefault), "copy");
  }
  launch();
  lapa2::check_cuda(cudaDeviceSynchronize(), "finish the kernel");
  for (const auto& [host, twin] : twins) {
    lapa2::check_cuda(cudaMemcpy(host, twin.device, twin.bytes, cudaMemcpyDefault), "copy");
  }
}

inline int run_on_target(int argc, char** argv) {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0) return run(argc, argv);
  std::puts("skipped: no CUDA device");
  return 77;  // SKIP_RETURN_CODE in CMakeLists.txt
}

#else

// From the heap, where ASan guards both ends, unless it is so large that it must stay sparse.
inline std::shared_ptr<void> allocate_bytes(size_t bytes) {
  if (bytes < (1u << 30)) return {std::malloc(bytes), std::free};
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  CHECK(memory != MAP_FAILED);
  return {memory, [bytes](void* pointer) { munmap(pointer, bytes); }};
}

template <class T>
T* on_target(T* pointer) {
  return pointer;
}

template <class Launch>
void launch_on_target(Launch launch) {
  launch();
}

inline int run_on_target(int argc, char** argv) { return run(argc, argv); }

#endif

// Memory that the test reads and writes, and a kernel reaches through on_target().
template <class T>
class Buffer {
 public:
  explicit Buffer(size_t count = 0) : count_(count), memory_(allocate_bytes(count * sizeof(T))) {}

  T* data() const { return static_cast<T*>(memory_.get()); }
  T& operator[](size_t i) const { return data()[i]; }
  size_t size() const { return count_; }
  void fill_with_nan() { std::memset(data(), 0xff, count_ * sizeof(T)); }

 private:
  size_t count_;
  std::shared_ptr<void> memory_;
};

}  // namespace testing
