// Rows times a matrix of 8-bit weights.
//
// The rows are quantised too, in the same blocks of inputs, so each block's products are summed as
// integers and scaled once. A register holds four inputs of each of its outputs, so no sum crosses
// lanes. The order of each sum is fixed, so a row's bits do not depend on its batch.
#pragma once

#include "cpu/launch.h"
#include "cpu/simd.h"

namespace lapa2::cpu {
namespace {

template <class T>
void quantize_block(const T* x, int count, RowBlock& block) {
  constexpr int kParts = kBlockInputs / kWidth;
  Floats parts[kParts] = {}, max = splat(1e-30f), zero_or_nan{};
  const auto take = [&](int i, auto some) { parts[i / kWidth] = load(x + i, some); };
  count == kBlockInputs ? for_columns(0, kBlockInputs, take) : for_columns(0, count, take);
  for (const Floats part : parts) max = larger(larger(part, -part), max), zero_or_nan += part * 0.f;
  block.scale = max_lanes(max) / 127 + sum_lanes(zero_or_nan);

  using Bytes = uint8_t __attribute__((vector_size(kWidth)));
  Floats sums{};
  for (int i = 0; i < kParts; ++i) {
    const Floats rounded = parts[i] * (1 / block.scale) + kRounder;
    const auto bytes = __builtin_convertvector(reinterpret_cast<Pairs>(rounded), Bytes);
    std::memcpy(block.values + i * kWidth, &bytes, sizeof bytes);
    sums += rounded - kRounder;
  }
  block.start = std::isnan(block.scale) ? 0 : -kWeightOffset * static_cast<int>(sum_lanes(sums));
}

template <class T>
void quantize_row(const Int8Linear& p, int row) {
  const T* x = static_cast<const T*>(p.x) + int64_t{row} * p.inputs;
  const int band = row / kBandRows, rows = p.rows_of(band);
  RowBlock* block = p.band(band) + row % kBandRows;
  for (int input = 0; input < p.inputs; input += kBlockInputs, block += rows) {
    quantize_block(x + input, smaller(kBlockInputs, p.inputs - input), *block);
  }
}

// Some of a block's outputs, whose weights are prepared once for all the rows.
inline void add_block(const WeightBlock& block, int first, const RowBlock* x, int rows,
                      float (*totals)[kPanelOutputs]) {
  constexpr int kQuads = kBlockInputs / 4;
  Quads weights[kQuads][kQuadsAcross];
  Floats scales[kQuadsAcross];
  for (int j = 0; j < kQuadsAcross; ++j) {
    scales[j] = load(block.scales + first + j * kWidth);
#pragma GCC unroll 8
    for (int k = 0; k < kQuads; ++k) {
      weights[k][j] = weight_quads(read<Ints>(block.values[k][first + j * kWidth], Whole{}));
    }
  }
#pragma GCC unroll 2
  for (int i = 0; i < rows; ++i) {
    Ints sums[kQuadsAcross];
    for (Ints& sum : sums) sum = Ints{} + x[i].start;
#pragma GCC unroll 8
    for (int k = 0; k < kQuads; ++k) {
      const Quads inputs = input_quads(Ints{} + read<int32_t>(x[i].values + 4 * k, Whole{}));
      for (int j = 0; j < kQuadsAcross; ++j) sums[j] = multiply_add(sums[j], weights[k][j], inputs);
    }
    for (int j = 0; j < kQuadsAcross; ++j) {
      float* total = totals[i] + first + j * kWidth;
      const Floats scale = scales[j] * x[i].scale;
      store(total, load(total) + __builtin_convertvector(sums[j], Floats) * scale);
    }
  }
}

template <class T>
void multiply_panel(const Int8Linear& p, int band, int panel) {
  constexpr int kAhead = 4 * sizeof(WeightBlock);
  const int rows = p.rows_of(band), blocks = p.blocks();
  alignas(kCacheLine) float totals[kBandRows][kPanelOutputs];
  std::memset(totals, 0, rows * sizeof totals[0]);
  for (int b = 0; b < blocks; ++b) {
    const WeightBlock& block = p.weight[int64_t{panel} * blocks + b];
    // This may run past the matrix: prefetching cannot fault.
    for (size_t at = 0; at < sizeof block; at += kCacheLine) {
      prefetch_once(reinterpret_cast<uintptr_t>(&block) + kAhead + at);
    }
    for (int first = 0; first < kPanelOutputs; first += kQuadsAcross * kWidth) {
      add_block(block, first, p.band(band) + b * rows, rows, totals);
    }
  }

  const int first = panel * kPanelOutputs, count = smaller(kPanelOutputs, p.outputs - first);
  const T* bias = static_cast<const T*>(p.bias);
  for (int i = 0; i < rows; ++i) {
    T* out = static_cast<T*>(p.out) + (int64_t{band} * kBandRows + i) * p.outputs + first;
    for (int j = 0; j < count; ++j) {
      out[j] = narrow<T>(totals[i][j] + (bias ? widen(bias[first + j]) : 0));
    }
  }
}

}  // namespace
}  // namespace lapa2::cpu
