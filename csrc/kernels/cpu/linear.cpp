// A few rows times a large matrix, in float32.
//
// The matrix streams from memory once, and the next part is prefetched at an even pace while the
// present one is multiplied. A general BLAS first repacks it, which for so few rows takes longer
// than the arithmetic. The order of each sum is fixed, so a row's bits do not depend on its batch.
#include <utility>

#include "cpu/simd.h"
#include "cpu/task.h"

namespace lapa2::cpu {
namespace {

constexpr int kLine = 16;  // floats in a cache line

constexpr int smaller(int a, int b) { return a < b ? a : b; }

template <int>
struct Size {};

// Cuts `rows` into bands of at most kMost, as even as can be, and calls visit(first, size).
template <int kMost, class Visit>
void for_each_band(int rows, Visit visit) {
  const auto call = [&]<int... kSizes>(int first, int size, std::integer_sequence<int, kSizes...>) {
    ((size == kSizes + 1 ? visit(first, Size<kSizes + 1>{}) : void()), ...);
  };
  for (int first = 0, bands = ceil_div(rows, kMost); bands > 0; --bands) {
    const int size = ceil_div(rows - first, bands);
    call(first, size, std::make_integer_sequence<int, kMost>{});
    first += size;
  }
}

// Walks over a block of rows, a cache line at a time. It may run past the matrix: prefetching
// cannot fault.
class Prefetcher {
 public:
  Prefetcher(const float* matrix, int64_t offset, int64_t stride, int row_floats)
      : row_(reinterpret_cast<uintptr_t>(matrix) + offset * sizeof(float)),
        stride_(stride * sizeof(float)),
        row_bytes_(row_floats * sizeof(float)) {}

  // The pace is in 256ths of a line.
  void advance(int pace) {
    for (credit_ += pace; credit_ >= 256; credit_ -= 256) {
      __builtin_prefetch(reinterpret_cast<const void*>(row_ + at_), 0, 2);
      at_ += kLine * sizeof(float);
      if (at_ >= row_bytes_) at_ = 0, row_ += stride_;
    }
  }

 private:
  uintptr_t row_, stride_, row_bytes_, at_ = 0;
  int credit_ = 0;
};

// An output's weights are contiguous, as in nn.Linear: dot products, 3 rows by 4 outputs at a time.
void by_outputs(const Linear& p, int begin, int end) {
  constexpr int kBand = 3, kOutputs = 4, kStep = 4 * kWidth;
  const int pace = ceil_div(256 * kOutputs * kStep / kLine, ceil_div(p.rows, kBand));
  for (int output = begin; output < end; output += kOutputs) {
    const float* weights[kOutputs];
    for (int j = 0; j < kOutputs; ++j) {
      weights[j] = p.weight + smaller(output + j, end - 1) * p.output_stride;
    }
    Prefetcher ahead(p.weight, (output + kOutputs) * p.output_stride, p.output_stride, p.inputs);
    for_each_band<kBand>(p.rows, [&]<int kRows>(int first, Size<kRows>) {
      const float* x = p.x + int64_t{first} * p.inputs;
      Floats sums[kRows][kOutputs] = {};
      const auto add_inputs = [&](int input, auto read) {
        Floats xs[kRows];
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) xs[i] = read(x + int64_t{i} * p.inputs + input);
#pragma GCC unroll 4
        for (int j = 0; j < kOutputs; ++j) {
          const Floats w = read(weights[j] + input);
#pragma GCC unroll 4
          for (int i = 0; i < kRows; ++i) sums[i][j] += xs[i] * w;
        }
      };
      const auto whole = [](const float* at) { return load(at); };
      int input = 0;
      for (; input + kStep <= p.inputs; input += kStep) {
        ahead.advance(pace);
#pragma GCC unroll 4
        for (int k = 0; k < kStep; k += kWidth) add_inputs(input + k, whole);
      }
      for (; input + kWidth <= p.inputs; input += kWidth) add_inputs(input, whole);
      if (const int left = p.inputs - input) {
        add_inputs(input, [=](const float* at) { return load_partial(at, left); });
      }
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        float totals[kOutputs];
        store_sums(totals, sums[i]);
        float* out = p.out + int64_t{first + i} * p.outputs + output;
        for (int j = 0; j < smaller(kOutputs, end - output); ++j) out[j] += totals[j];
      }
    });
  }
}

// An input's weights are contiguous, as in GPT-2: outer products, 6 rows by 2 registers at a time.
// Both operands go through small buffers, because strides such as 3,072 share one set of the cache.
void by_inputs(const Linear& p, int begin, int end) {
  constexpr int kBand = 6, kOutputs = 2 * kWidth, kDepth = 64, kStep = 8;
  const int pace = ceil_div(256 * kOutputs * kStep / kLine, ceil_div(p.rows, kBand));
  float x[kMaxLinearRows][kDepth];
  Floats panel[kDepth][2];
  for (int input = 0; input < p.inputs; input += kDepth) {
    const int depth = smaller(kDepth, p.inputs - input);
    for (int i = 0; i < p.rows; ++i) {
      std::memcpy(x[i], p.x + int64_t{i} * p.inputs + input, depth * sizeof(float));
      std::memset(x[i] + depth, 0, (kDepth - depth) * sizeof(float));
    }
    std::memset(panel, 0, sizeof panel);
    Prefetcher ahead(p.weight, (input + kDepth) * p.input_stride + begin, p.input_stride,
                     end - begin);
    for (int output = begin; output < end; output += kOutputs) {
      const int width = smaller(kOutputs, end - output);
      for (int k = 0; k < depth; ++k) {
        const float* weights = p.weight + (input + k) * p.input_stride + output;
        if (width == kOutputs) {
          panel[k][0] = load(weights), panel[k][1] = load(weights + kWidth);
        } else {
          std::memcpy(panel[k], weights, width * sizeof(float));
        }
      }
      for_each_band<kBand>(p.rows, [&]<int kRows>(int first, Size<kRows>) {
        Floats sums[kRows][2] = {};
        for (int step = 0; step < kDepth; step += kStep) {
          ahead.advance(pace);
#pragma GCC unroll 1
          for (int k = step; k < step + kStep; ++k) {
#pragma GCC unroll 6
            for (int i = 0; i < kRows; ++i) {
              sums[i][0] += x[first + i][k] * panel[k][0];
              sums[i][1] += x[first + i][k] * panel[k][1];
            }
          }
        }
#pragma GCC unroll 6
        for (int i = 0; i < kRows; ++i) {
          float* out = p.out + int64_t{first + i} * p.outputs + output;
          if (width == kOutputs) {
            store(out, load(out) + sums[i][0]);
            store(out + kWidth, load(out + kWidth) + sums[i][1]);
          } else {
            float totals[kOutputs];
            store(totals, sums[i][0]), store(totals + kWidth, sums[i][1]);
            for (int j = 0; j < width; ++j) out[j] += totals[j];
          }
        }
      });
    }
  }
}

}  // namespace

// Flattened for the reason given in task.cpp.
[[gnu::flatten]] void LAPA2_ISA::run_linear_task(const Linear& p, int begin, int end) {
  for (int i = 0; i < p.rows; ++i) {
    float* out = p.out + int64_t{i} * p.outputs;
    for (int j = begin; j < end; ++j) out[j] = p.bias ? p.bias[j] : 0;
  }
  p.input_stride == 1 ? by_outputs(p, begin, end) : by_inputs(p, begin, end);
}

}  // namespace lapa2::cpu
