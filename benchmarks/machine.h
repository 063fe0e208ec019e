// What bandwidth.cpp runs on: a GPU if nvcc builds it, else the CPU.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "params.h"

namespace machine {

struct Shape {
  int rows, heads, kv_heads, keys, size;
};

}  // namespace machine

#ifdef __CUDACC__

#include "launch.h"
#include "runtime.cuh"

namespace machine {

using lapa2::check_cuda;
using lapa2::choose_splits;

constexpr lapa2::DType kDTypes[] = {lapa2::DType::kBFloat16};
constexpr double kRoundSeconds = 0.005;

inline std::vector<Shape> shapes() {
  // GPT-2 Medium, Llama-2-7B, Llama-3-8B and Qwen2.5-7B.
  constexpr int kHeads[][3] = {{16, 16, 64}, {32, 32, 128}, {32, 8, 128}, {28, 4, 128}};
  std::vector<Shape> all;
  for (const auto& [heads, kv_heads, size] : kHeads) {
    for (int rows : {1, 8, 32, 256}) {
      for (int keys : {512, 4096, 32768}) all.push_back({rows, heads, kv_heads, keys, size});
    }
  }
  return all;
}

inline size_t pool_bytes() {
  size_t free, total;
  check_cuda(cudaMemGetInfo(&free, &total), "find a device");
  return free / 2;
}

inline std::shared_ptr<void> allocate(size_t bytes) {
  void* memory;
  check_cuda(cudaMalloc(&memory, std::max<size_t>(bytes, 1)), "allocate");
  return {memory, cudaFree};
}

// Either side may be the host's.
inline void copy(void* target, const void* source, size_t bytes) {
  check_cuda(cudaMemcpy(target, source, bytes, cudaMemcpyDefault), "copy");
}

inline void attend(const lapa2::Params& p) { lapa2::launch_attention(p, nullptr); }
inline void finish() { check_cuda(cudaDeviceSynchronize(), "finish"); }

}  // namespace machine

#else

#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "cpu/launch.h"

namespace machine {

constexpr lapa2::DType kDTypes[] = {lapa2::DType::kFloat32, lapa2::DType::kBFloat16};
constexpr double kRoundSeconds = 0.1;

inline std::vector<Shape> shapes() {
  return {{60, 12, 12, 512, 64}, {8, 32, 8, 4096, 128}, {32, 9, 3, 2048, 64}};
}

// One for each core that this process may use.
inline lapa2::cpu::Threads threads() {
  cpu_set_t cores;
  const int count = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  return {count, [](int n, const std::function<void()>& work) {
            std::vector<std::jthread> others;
            for (int i = 1; i < n; ++i) others.emplace_back(work);
            work();
          }};
}

inline size_t pool_bytes() { return size_t{2} << 30; }

inline std::shared_ptr<void> allocate(size_t bytes) {
  constexpr std::align_val_t kLine{64};
  return {operator new(bytes, kLine), [=](void* memory) { operator delete(memory, kLine); }};
}

inline void copy(void* target, const void* source, size_t bytes) {
  const auto [count, run] = threads();
  std::atomic<size_t> next = 0;
  run(count, [&, count = count] {
    const size_t part = next++, begin = bytes * part / count, end = bytes * (part + 1) / count;
    std::memcpy(static_cast<char*>(target) + begin, static_cast<const char*>(source) + begin,
                end - begin);
  });
}

inline int choose_splits(const lapa2::Params& p) {
  return lapa2::cpu::choose_splits(p, threads().count);
}
inline void attend(const lapa2::Params& p) { lapa2::cpu::run_attention(p, threads()); }
inline void finish() {}

}  // namespace machine

#endif
