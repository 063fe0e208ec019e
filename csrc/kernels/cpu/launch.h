// The host's entry to the CPU kernels.
#pragma once

#include <algorithm>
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

// 8-bit weights come in blocks of inputs, and each block of each output has a scale of its own.
// lapa2_ext/ops/int8.py packs them, with zeros past the matrix's edges.
constexpr int kBlockInputs = 32, kPanelOutputs = 32;
constexpr int kBandRows = 64;  // of one task

struct WeightBlock {
  int8_t values[kBlockInputs / 4][kPanelOutputs][4];
  BFloat16 scales[kPanelOutputs];
};

struct RowBlock {
  int8_t values[kBlockInputs];
  float scale;
  int32_t start;  // of each sum: it cancels an offset that the instructions need on the weights
};

// The same product for any number of rows, in any of the three dtypes.
struct Int8Linear {
  DType dtype;
  int rows, inputs, outputs;
  const void* x;
  const WeightBlock* weight;  // [panels, blocks]
  const void* bias;
  void* out;
  RowBlock* workspace;  // rows * blocks: the quantised x, as [bands, blocks, the band's rows]

  int blocks() const { return ceil_div(inputs, kBlockInputs); }
  int panels() const { return ceil_div(outputs, kPanelOutputs); }
  int rows_of(int band) const { return std::min(kBandRows, rows - band * kBandRows); }
  RowBlock* band(int band) const { return workspace + int64_t{band} * kBandRows * blocks(); }
};

// x and out are [rows, size], and contiguous.
struct RmsNorm {
  DType dtype;
  int64_t rows;
  int size;
  float epsilon;
  const void *x, *weight;
  void* out;
};

// out = x cos + rotate_half(x) sin, contiguous in the shape of x.
struct Rotary {
  DType dtype;
  int rows, heads, tokens, size;
  View x;
  const void *cos, *sin;     // [rows or 1, tokens, size]
  int64_t angle_row_stride;  // in tokens
  void* out;
};

// One thread's pieces of work, compiled for one instruction set.
struct Isa {
  const char* name;
  bool multiplies_bfloat16;
  // What a block does on the GPU. It writes the record of its i-th vector to records[i].
  void (*attend)(const Params& p, const Work& work, float* const* records);
  // A range of the outputs, for all rows. If the weight's input stride is 1, x must be in float32
  // unless `multiplies_bfloat16`.
  void (*multiply)(const Linear& p, int begin, int end);
  void (*quantize)(const Int8Linear& p, int row);
  void (*multiply_int8)(const Int8Linear& p, int band, int panel);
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
void run_linear(Linear p, const Threads& threads, const Isa& isa = isas().back());
void run_int8_linear(const Int8Linear& p, const Threads& threads, const Isa& isa = isas().back());
void run_rms_norm(const RmsNorm& p, const Threads& threads);
void run_rotary(const Rotary& p, const Threads& threads);

}  // namespace lapa2::cpu
