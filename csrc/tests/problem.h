// Test inputs for the attention kernels, and their float64 oracle.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "host_floats.h"
#include "plan.h"
#include "target.h"

namespace testing {

using namespace lapa2;

enum class Layout {
  kContiguous,
  kTransposed,  // [rows, positions, heads, size] in memory
  kSliced,      // a window of a longer, wider tensor
  kMisaligned,  // no 16-byte load can read it
  kFarRows,     // 2^30 elements from row to row
};

struct Case {
  int rows = 2, kv_heads = 1, group = 2, queries = 1, keys = 150, size = 64;
  int splits = 0;  // 0 lets the plan choose
  std::vector<std::pair<int, int>> spans = {{1, 4}, {2, 37}};
  std::vector<int> kv_len;
  std::function<bool(int row, int key)> key_mask;
  float scale = 0;  // 0 for 1 / sqrt(size)
  float softcap = 0;
  bool sinks = false;
  Layout layout = Layout::kContiguous;
};

template <class T>
class Problem {
 public:
  Params p{};
  Buffer<T> out;
  Buffer<float> share, bias;
  Buffer<int32_t> kv_len;

  explicit Problem(const Case& c) {
    p.dtype = std::is_same_v<T, float>     ? DType::kFloat32
              : std::is_same_v<T, Float16> ? DType::kFloat16
                                           : DType::kBFloat16;
    p.rows = c.rows, p.heads = c.kv_heads * c.group, p.kv_heads = c.kv_heads;
    p.queries = c.queries, p.keys = c.keys, p.size = c.size, p.splits = c.splits;
    p.span_count = static_cast<int>(c.spans.size());
    p.scale = c.scale != 0 ? c.scale : 1 / std::sqrt(static_cast<float>(c.size));
    p.softcap = c.softcap;
    // Wide queries make the softmax peaked: a flat one would let a broken kernel pass.
    p.q = random_tensor(p.heads, p.queries, 2.5f, c.layout);
    p.k = random_tensor(p.kv_heads, p.keys, 1.f, c.layout);
    p.v = random_tensor(p.kv_heads, p.keys, 1.f, c.layout);
    add_spans(c);
    add_options(c);
    p.out = (out = Buffer<T>(p.vectors() * p.size)).data();
    p.share = (share = Buffer<float>(p.vectors() * p.span_count)).data();
  }

  static T* at(const View& view, int row, int head, int position) {
    return const_cast<T*>(view.at<T>(row, head, position));
  }

  bool is_live(int row, int key) const {
    return key < std::clamp(p.kv_len ? p.kv_len[row] : p.keys, 0, p.keys) &&
           (!p.key_mask || p.key_mask[row * p.keys + key]);
  }

  // Dead slots get NaN and Inf, and under ASan any read of them is an error.
  void poison_dead_slots() {
    for (int row = 0; row < p.rows; ++row) {
      for (int slot = 0; slot < p.kv_heads * p.keys; ++slot) {
        if (is_live(row, slot % p.keys)) continue;
        for (const View& view : {p.k, p.v}) {
          T* data = at(view, row, slot / p.keys, slot % p.keys);
          for (int i = 0; i < p.size; ++i) data[i] = narrow<T>(i % 2 ? NAN : INFINITY);
          emulator::forbid_access(data, p.size * sizeof(T));
        }
      }
    }
  }

  void expect_oracle() const {
    // For 16-bit types: the weights and the output are each rounded once, on values up to about 4.
    const double tolerance = p.dtype == DType::kFloat32   ? 2e-5
                             : p.dtype == DType::kFloat16 ? 3e-3
                                                          : 2.4e-2;
    for (int64_t vector = 0; vector < p.vectors(); ++vector) {
      const int row = vector / p.queries / p.heads, head = vector / p.queries % p.heads;
      const std::vector<double> weights = oracle_weights(row, head, vector % p.queries);
      for (int i = 0; i < p.size; ++i) {
        double expected = 0;
        for (int key = 0; key < p.keys; ++key) {
          if (weights[key] != 0) {
            expected += weights[key] * widen(at(p.v, row, head / p.group(), key)[i]);
          }
        }
        expect(widen(out[vector * p.size + i]), expected, tolerance, "output", vector);
      }
      for (int s = 0; s < p.span_count; ++s) {
        double expected = 0;
        for (int key = 0; key < p.keys; ++key) expected += in_span(row, s, key) * weights[key];
        expect(share[vector * p.span_count + s], expected, 2e-5, "share", vector);
      }
    }
  }

 private:
  bool in_span(int row, int s, int key) const {
    const int32_t* span = p.spans + (row * p.span_count + s) * 2;
    return span[0] <= key && key < span[1];
  }

  std::vector<double> oracle_weights(int row, int head, int query) const {
    const int length = std::clamp(p.kv_len ? p.kv_len[row] : p.keys, 0, p.keys);
    const int vector = (row * p.heads + head) * p.queries + query;
    std::vector<double> x(p.keys + 1, -INFINITY);
    for (int key = 0; key <= length - p.queries + query; ++key) {
      if (!is_live(row, key)) continue;
      const T *q = at(p.q, row, head, query), *k = at(p.k, row, head / p.group(), key);
      x[key] = 0;
      for (int i = 0; i < p.size; ++i) x[key] += double{widen(q[i])} * widen(k[i]) * p.scale;
      if (p.softcap != 0) x[key] = p.softcap * std::tanh(x[key] / p.softcap);
      for (int s = 0; s < p.span_count; ++s) {
        if (in_span(row, s, key)) x[key] += bias[vector * p.span_count + s];
      }
    }
    if (p.sinks) x[p.keys] = p.sinks[head];
    const double max = *std::max_element(x.begin(), x.end());
    if (std::isinf(max)) return std::vector<double>(p.keys, 0);
    double sum = 0;
    for (double& value : x) sum += value = std::exp(value - max);
    for (double& value : x) value /= sum;
    return x;
  }

  void expect(double actual, double expected, double tolerance, const char* what,
              int64_t vector) const {
    if (is_close(actual, expected, tolerance)) return;
    char message[200];
    std::snprintf(message, sizeof message,
                  "mismatch in the %s of vector %lld: %g, not %g (dtype %d, size %d, %d splits)",
                  what, static_cast<long long>(vector), actual, expected, static_cast<int>(p.dtype),
                  p.size, p.splits);
    throw std::runtime_error(message);
  }

  View random_tensor(int heads, int positions, float spread, Layout layout) {
    const int64_t spare = layout == Layout::kSliced ? 8 : layout == Layout::kMisaligned;
    const int64_t width = p.size + spare, length = positions + spare;
    View view{nullptr, heads * length * width, length * width, width};
    if (layout == Layout::kTransposed) view = {nullptr, view.row_stride, width, heads * width};
    if (layout == Layout::kFarRows) view.row_stride = int64_t{1} << 30;
    Buffer<T>& memory =
        tensors_.emplace_back((p.rows - 1) * view.row_stride + heads * length * width);
    if (layout != Layout::kFarRows) memory.fill_with_nan();
    view.data = memory.data() + spare;
    std::normal_distribution<float> normal(0, spread);
    for (int slot = 0; slot < p.rows * heads * positions; ++slot) {
      T* data = at(view, slot / positions / heads, slot / positions % heads, slot % positions);
      for (int i = 0; i < p.size; ++i) data[i] = narrow<T>(normal(random_));
    }
    return view;
  }

  // Each row's spans are shifted by its number, and each vector has biases of its own.
  void add_spans(const Case& c) {
    p.spans = (spans_ = Buffer<int32_t>(p.rows * p.span_count * 2)).data();
    for (int i = 0; i < p.rows * p.span_count; ++i) {
      spans_[2 * i] = c.spans[i % p.span_count].first + i / p.span_count;
      spans_[2 * i + 1] = c.spans[i % p.span_count].second + i / p.span_count;
    }
    p.bias = (bias = Buffer<float>(p.vectors() * p.span_count)).data();
    p.bias_query_stride = p.span_count, p.bias_head_stride = p.queries * p.span_count;
    p.bias_row_stride = p.heads * p.bias_head_stride;
    std::uniform_real_distribution<float> uniform(-1, 5);
    for (size_t i = 0; i < bias.size(); ++i) bias[i] = uniform(random_);
  }

  void add_options(const Case& c) {
    if (!c.kv_len.empty()) {
      p.kv_len = (kv_len = Buffer<int32_t>(p.rows)).data();
      std::copy(c.kv_len.begin(), c.kv_len.end(), kv_len.data());
    }
    if (c.key_mask) {
      p.key_mask = (key_mask_ = Buffer<uint8_t>(p.rows * p.keys)).data();
      p.key_mask_row_stride = p.keys;
      for (int i = 0; i < p.rows * p.keys; ++i) key_mask_[i] = c.key_mask(i / p.keys, i % p.keys);
    }
    if (c.sinks) {
      p.sinks = (sinks_ = Buffer<float>(p.heads)).data();
      for (int head = 0; head < p.heads; ++head) sinks_[head] = 8.f - 3.f * head;
    }
  }

  std::mt19937 random_;
  std::vector<Buffer<T>> tensors_;
  Buffer<int32_t> spans_;
  Buffer<uint8_t> key_mask_;
  Buffer<float> sinks_;
};

}  // namespace testing
