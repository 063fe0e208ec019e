// The host's entry to the CPU kernels.
#pragma once

#include <functional>
#include <vector>

#include "plan.h"

namespace lapa2::cpu {

constexpr int kMaxLinearRows = 64;
constexpr int kMaxLinearRange = 512;  // outputs of one task, whose sums stay in the cache

// out = x weight^T + bias, in float32 or bfloat16. One of the weight's two strides is 1.
struct Linear {
  DType dtype;
  int rows, inputs, outputs;
  const void* x;       // [rows, inputs], contiguous
  const void* weight;  // [outputs, inputs]
  int64_t output_stride, input_stride;
  const void* bias;  // [outputs], or null
  void* out;         // [rows, outputs], contiguous
};

// One thread's pieces of work, compiled for one instruction set.
struct Isa {
  const char* name;
  // What a block does on the GPU. It writes the record of its i-th vector to records[i].
  void (*attend)(const Params& p, const Work& work, float* const* records);
  // A range of the outputs, for all rows.
  void (*multiply)(const Linear& p, int begin, int end);
};

// Those that both this build and this processor have. The last is the best.
const std::vector<Isa>& isas();

// The caller's threads. `run(n, work)` calls `work` on up to n of them, and waits for all.
struct Threads {
  int count;
  void (*run)(int n, const std::function<void()>& work);
};

// The value for `p.plan` that keeps every thread busy. The call must have at least one vector.
Plan choose_plan(const Params& p, int threads);

void run_attention(const Params& p, const Threads& threads, const Isa& isa = isas().back());
void run_linear(const Linear& p, const Threads& threads, const Isa& isa = isas().back());

}  // namespace lapa2::cpu
