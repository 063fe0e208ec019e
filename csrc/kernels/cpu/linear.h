// A few rows times a large matrix, with sums in float32.
//
// The matrix streams from memory once, and the next part is prefetched at an even pace while the
// present one is multiplied. A general BLAS first repacks it, which for so few rows takes longer
// than the arithmetic. The order of each sum is fixed, so a row's bits do not depend on its batch.
#pragma once

#include "cpu/launch.h"
#include "cpu/simd.h"

namespace lapa2::cpu {
namespace {

// Of a task's outputs, for each row. The spare columns keep the rows in different sets of the
// cache.
using Totals = float[kMaxLinearRows][kMaxLinearRange + kCacheLine / sizeof(float)];

// Walks over a block of rows, a cache line at a time. It may run past the matrix: prefetching
// cannot fault.
template <class T>
class Prefetcher {
 public:
  Prefetcher(const T* matrix, int64_t offset, int64_t stride, int row_elements)
      : row_(reinterpret_cast<uintptr_t>(matrix) + offset * sizeof(T)),
        stride_(stride * sizeof(T)),
        row_bytes_(row_elements * sizeof(T)) {}

  // In 256ths of a line: the pace at which `bands` calls cover this many elements.
  static int pace(int elements, int bands) {
    return ceil_div(256 * elements * sizeof(T) / kCacheLine, bands);
  }

  void advance(int pace) {
    for (credit_ += pace; credit_ >= 256; credit_ -= 256) {
      prefetch_once(row_ + at_);
      at_ += kCacheLine;
      if (at_ >= row_bytes_) at_ = 0, row_ += stride_;
    }
  }

 private:
  uintptr_t row_, stride_, row_bytes_, at_ = 0;
  int credit_ = 0;
};

// An output's weights are contiguous, as in nn.Linear: dot products, a band of rows by 4 outputs.
template <class T>
void by_outputs(const Linear& p, int begin, int end, Totals& totals) {
  constexpr int kBand = kRegisters == 32 ? 6 : 3, kOutputs = 4;
  constexpr int kColumns = Dot<T>::kColumns, kStep = 2 * kCacheLine / sizeof(T);
  using X = std::conditional_t<Dot<T>::kInPairs, T, float>;
  const T* const matrix = static_cast<const T*>(p.weight);
  const int pace = Prefetcher<T>::pace(kOutputs * kStep, ceil_div(p.rows, kBand));
  for (int output = begin; output < end; output += kOutputs) {
    const T* weights[kOutputs];
    for (int j = 0; j < kOutputs; ++j) {
      weights[j] = matrix + smaller(output + j, end - 1) * p.output_stride;
    }
    Prefetcher ahead(matrix, (output + kOutputs) * p.output_stride, p.output_stride, p.inputs);
    for_each_band<kBand>(p.rows, [&]<int kRows>(int first, Size<kRows>) {
      const X* x = static_cast<const X*>(p.x) + int64_t{first} * p.inputs;
      Floats sums[kRows * kOutputs] = {};
      const auto add_inputs = [&](int input, auto count) {
        typename Dot<T>::Operand xs[kRows];
#pragma GCC unroll 6
        for (int i = 0; i < kRows; ++i) {
          xs[i] = Dot<X>::operand(x + int64_t{i} * p.inputs + input, count);
        }
#pragma GCC unroll 4
        for (int j = 0; j < kOutputs; ++j) {
          const auto w = Dot<T>::operand(weights[j] + input, count);
#pragma GCC unroll 6
          for (int i = 0; i < kRows; ++i) {
            sums[i * kOutputs + j] = multiply_add(sums[i * kOutputs + j], xs[i], w);
          }
        }
      };
      int input = 0;
      for (; input + kStep <= p.inputs; input += kStep) {
        ahead.advance(pace);
#pragma GCC unroll 4
        for (int k = 0; k < kStep; k += kColumns) add_inputs(input + k, Whole{});
      }
      for_columns<kColumns>(input, p.inputs, add_inputs);
      float dots[kRows * kOutputs];
      store_sums<kRows * kOutputs>(dots, sums);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        std::memcpy(totals[first + i] + output - begin, dots + i * kOutputs, sizeof dots / kRows);
      }
    });
  }
}

// An input's weights are contiguous, as in GPT-2: outer products, 6 rows by a few registers.
// Both operands go through small buffers, because strides such as 3,072 share one set of the cache.
template <class T>
void by_inputs(const Linear& p, int begin, int end, Totals& totals) {
  constexpr int kBand = 6, kAcross = kRegisters / 8, kOutputs = kAcross * kWidth;
  constexpr int kDepth = 32, kStep = 8;
  const T* const matrix = static_cast<const T*>(p.weight);
  const int pace = Prefetcher<T>::pace(kOutputs * kStep, ceil_div(p.rows, kBand));
  float x[kMaxLinearRows][kDepth];
  Floats panel[kDepth][kAcross];
  for (int i = 0; i < p.rows; ++i) std::memset(totals[i], 0, sizeof totals[i]);
  for (int input = 0; input < p.inputs; input += kDepth) {
    const int depth = smaller(kDepth, p.inputs - input);
    for (int i = 0; i < p.rows; ++i) {
      const T* row = static_cast<const T*>(p.x) + int64_t{i} * p.inputs + input;
      if (depth < kDepth) std::memset(x[i], 0, sizeof x[i]);
      for_columns(0, depth, [&](int k, auto count) { store(x[i] + k, load(row + k, count)); });
    }
    Prefetcher ahead(matrix, (input + kDepth) * p.input_stride + begin, p.input_stride,
                     end - begin);
    for (int output = begin; output < end; output += kOutputs) {
      const int width = smaller(kOutputs, end - output);
      if (depth < kDepth || width < kOutputs) std::memset(panel, 0, sizeof panel);
      for (int k = 0; k < depth; ++k) {
        const T* weights = matrix + (input + k) * p.input_stride + output;
        const auto copy = [&](int j, auto count) {
          panel[k][j / kWidth] = load(weights + j, count);
        };
        width == kOutputs ? for_columns(0, kOutputs, copy) : for_columns(0, width, copy);
      }
      for_each_band<kBand>(p.rows, [&]<int kRows>(int first, Size<kRows>) {
        const auto total = [&](int i) {
          return totals[first + i / kAcross] + output - begin + i % kAcross * kWidth;
        };
        Floats sums[kRows * kAcross];
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kAcross; ++i) sums[i] = load(total(i));
        for (int step = 0; step < kDepth; step += kStep) {
          ahead.advance(pace);
#pragma GCC unroll 2
          for (int k = step; k < step + kStep; ++k) {
#pragma GCC unroll 24
            for (int i = 0; i < kRows * kAcross; ++i) {
              sums[i] += x[first + i / kAcross][k] * panel[k][i % kAcross];
            }
          }
        }
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kAcross; ++i) store(total(i), sums[i]);
      });
    }
  }
}

// The same sums in the same order. One row uses each weight once, so buffers would only cost.
template <class T>
void one_row_by_inputs(const Linear& p, int begin, int end, Totals& totals) {
  constexpr int kDepth = 8;
  std::memset(totals[0], 0, sizeof totals[0]);
  for_columns<kDepth>(0, p.inputs, [&](int input, auto inputs) {
    int depth = kDepth;
    if constexpr (!std::is_same_v<decltype(inputs), Whole>) depth = inputs;
    const T* weights = static_cast<const T*>(p.weight) + input * p.input_stride + begin;
    const int64_t ahead = input + 2 * kDepth <= p.inputs ? kDepth * p.input_stride : 0;
    float x[kDepth];
    for (int k = 0; k < depth; ++k) x[k] = widen(static_cast<const T*>(p.x)[input + k]);
    for_columns(0, end - begin, [&](int output, auto count) {
      Floats sums = load(totals[0] + output);
#pragma GCC unroll 8
      for (int k = 0; k < depth; ++k) {
        const T* weight = weights + k * p.input_stride + output;
        __builtin_prefetch(weight + ahead);
        sums += x[k] * load(weight, count);
      }
      store(totals[0] + output, sums);
    });
  });
}

template <class T>
void multiply_range(const Linear& p, int begin, int end) {
  alignas(kCacheLine) Totals totals;
  if (p.input_stride == 1) {
    by_outputs<T>(p, begin, end, totals);
  } else if (p.rows == 1) {
    one_row_by_inputs<T>(p, begin, end, totals);
  } else {
    by_inputs<T>(p, begin, end, totals);
  }
  const T* bias = static_cast<const T*>(p.bias);
  for (int i = 0; i < p.rows; ++i) {
    T* out = static_cast<T*>(p.out) + int64_t{i} * p.outputs;
    for (int j = begin; j < end; ++j) {
      out[j] = narrow<T>(totals[i][j - begin] + (bias ? widen(bias[j]) : 0));
    }
  }
}

}  // namespace
}  // namespace lapa2::cpu
