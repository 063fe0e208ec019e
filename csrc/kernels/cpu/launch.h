// The host's entry to the CPU kernels.
#pragma once

#include <functional>

#include "params.h"

namespace lapa2::cpu {

enum class Isa { kPortable, kAvx2 };

// The best that both this build and this processor have.
Isa best_isa();

// The caller's threads. `run(n, work)` calls `work` on up to n of them, and waits for all.
struct Threads {
  int count;
  void (*run)(int n, const std::function<void()>& work);
};

// The value for `p.splits` that keeps every thread busy. The call must have at least one vector.
int choose_splits(const Params& p, int threads);

void run_attention(const Params& p, const Threads& threads, Isa isa = best_isa());

constexpr int kMaxLinearRows = 64;

// out = x weight^T + bias. One of the weight's two strides is 1.
struct Linear {
  int rows, inputs, outputs;
  const float* x;       // [rows, inputs], contiguous
  const float* weight;  // [outputs, inputs]
  int64_t output_stride, input_stride;
  const float* bias;  // [outputs], or null
  float* out;         // [rows, outputs], contiguous
};

void run_linear(const Linear& p, const Threads& threads, Isa isa = best_isa());

}  // namespace lapa2::cpu
