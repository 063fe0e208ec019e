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

inline std::shared_ptr<void> allocate_bytes(size_t bytes) {
  void* memory;
  lapa2::check_cuda(cudaMallocManaged(&memory, bytes ? bytes : 1), "allocate");
  return {memory, cudaFree};
}

inline void finish() { lapa2::check_cuda(cudaDeviceSynchronize(), "finish the kernel"); }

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

inline void finish() {}

inline int run_on_target(int argc, char** argv) { return run(argc, argv); }

#endif

// Memory that both the test and the kernel can reach.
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
