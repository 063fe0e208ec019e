// What bandwidth.cpp runs on: a GPU if nvcc builds it, else the CPU.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>
#include <memory>
#include <vector>

#include "params.h"

namespace machine {

struct Shape {
  int rows, heads, kv_heads, keys, size;
};

template <class Work>
double seconds_on_host(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace machine

#ifdef __CUDACC__

#include "launch.h"
#include "runtime.cuh"

namespace machine {

using lapa2::check_cuda;
using lapa2::choose_plan;

constexpr lapa2::DType kDTypes[] = {lapa2::DType::kBFloat16};
constexpr double kRoundSeconds = 0.002;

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

// Those that are also timed with other numbers of splits than the plan's.
inline std::vector<Shape> split_shapes() {
  return {{1, 32, 8, 512, 128},  {1, 32, 8, 4096, 128},  {1, 32, 8, 32768, 128},
          {8, 32, 8, 512, 128},  {8, 32, 8, 4096, 128},  {32, 32, 8, 4096, 128},
          {8, 16, 16, 4096, 64}, {32, 28, 4, 4096, 128}, {56, 32, 8, 4096, 128}};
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

inline void attend(const lapa2::Params& p) { lapa2::launch_attention(p, cudaStreamPerThread); }

// Runs all that `calls` enqueues as one graph, so that the host's launches set no pace.
template <class Calls>
double seconds(Calls calls) {
  cudaGraph_t graph;
  cudaGraphExec_t runnable;
  check_cuda(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeRelaxed), "capture");
  calls();
  check_cuda(cudaStreamEndCapture(cudaStreamPerThread, &graph), "capture");
  check_cuda(cudaGraphInstantiate(&runnable, graph, 0), "make a graph");
  check_cuda(cudaGraphUpload(runnable, cudaStreamPerThread), "upload a graph");
  check_cuda(cudaDeviceSynchronize(), "finish");
  const double taken = seconds_on_host([&] {
    check_cuda(cudaGraphLaunch(runnable, cudaStreamPerThread), "launch a graph");
    check_cuda(cudaDeviceSynchronize(), "finish");
  });
  cudaGraphExecDestroy(runnable), cudaGraphDestroy(graph);
  return taken;
}

// What the memory can do: a copy, whose bytes count twice, as read and written.
constexpr char kCeiling[] = "copy";
constexpr size_t kCeilingBytes = size_t{4} << 30;
inline void move_bytes(char* memory, size_t bytes) {
  check_cuda(cudaMemcpyAsync(memory + bytes / 2, memory, bytes / 2, cudaMemcpyDefault,
                             cudaStreamPerThread),
             "copy");
}

}  // namespace machine

#else

#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "cpu/launch.h"

namespace machine {

constexpr lapa2::DType kDTypes[] = {lapa2::DType::kFloat32, lapa2::DType::kBFloat16};
constexpr double kRoundSeconds = 0.04;

inline std::vector<Shape> shapes() {
  return {{60, 12, 12, 512, 64}, {8, 32, 8, 4096, 128}, {32, 9, 3, 2048, 64}};
}

inline std::vector<Shape> split_shapes() { return {}; }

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
  std::memcpy(target, source, bytes);
}

inline lapa2::Plan choose_plan(const lapa2::Params& p) {
  return lapa2::cpu::choose_plan(p, threads().count);
}
inline void attend(const lapa2::Params& p) { lapa2::cpu::run_attention(p, threads()); }

template <class Calls>
double seconds(Calls calls) {
  return seconds_on_host(calls);
}

// What the memory can do: each thread reads four streams, one word of each cache line.
constexpr char kCeiling[] = "read";
constexpr size_t kCeilingBytes = size_t{1} << 30;
inline void move_bytes(char* memory, size_t bytes) {
  const auto [count, run] = threads();
  std::atomic<size_t> next = 0;
  run(count, [&, stream = bytes / count / 4] {
    const volatile char* own = memory + 4 * stream * next++;
    for (size_t i = 0; i < stream; i += 64) {
      for (int j = 0; j < 4; ++j) static_cast<void>(own[j * stream + i]);
    }
  });
}

}  // namespace machine

#endif
