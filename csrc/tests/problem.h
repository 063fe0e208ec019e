// Test inputs for the attention kernels, and their float64 oracle.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "host_floats.h"
#include "records.h"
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
  std::vector<int> kv_start, kv_len;
  std::function<bool(int row, int key)> key_mask;
  float scale = 0;  // 0 for 1 / sqrt(size)
  float softcap = 0;
  bool sinks = false;
  Layout layout = Layout::kContiguous;
  int block_size = 0;  // 0 for a cache that is not paged
  int shared_keys = 0, shared_rows = 0;
  int floors = 0, gates = 0, window = 0;
  bool gains = false;
  std::vector<int> span_q;  // the spans whose keys a second query scores
};

template <class T>
class Problem {
 public:
  Params p{};
  Buffer<T> out;
  Buffer<float> share, bias, gain;
  Buffer<int32_t> kv_len, block_table;
  int splits;

  explicit Problem(const Case& c) : splits(c.splits) {
    p.dtype = std::is_same_v<T, float>     ? DType::kFloat32
              : std::is_same_v<T, Float16> ? DType::kFloat16
                                           : DType::kBFloat16;
    p.rows = c.rows, p.heads = c.kv_heads * c.group, p.kv_heads = c.kv_heads;
    p.queries = c.queries, p.keys = c.keys, p.size = c.size;
    p.shared_keys = c.shared_keys, p.shared_rows = c.shared_rows;
    p.span_count = static_cast<int>(c.spans.size());
    p.scale = c.scale != 0 ? c.scale : 1 / std::sqrt(static_cast<float>(c.size));
    p.softcap = c.softcap, p.window = c.window;
    // Wide queries make the softmax peaked: a flat one would let a broken kernel pass.
    p.q = random_tensor(p.rows, p.heads, p.queries, 2.5f, c.layout);
    add_cache(c);
    add_spans(c);
    add_options(c);
    add_gains_and_span_queries(c);
    add_floors_and_gates(c);
    p.out = (out = Buffer<T>(p.vectors() * p.size)).data();
    p.share = (share = Buffer<float>(p.vectors() * p.span_count)).data();
  }

  static T* at(const View& view, int row, int head, int position) {
    return const_cast<T*>(view.at<T>(row, head, position));
  }

  // All other slots get NaN and Inf, and under ASan any read of them is an error. Those include
  // the shared keys of every row but the first of its group.
  void poison_dead_slots() {
    std::set<const T*> live;
    for (int i = 0; i < p.rows * p.keys; ++i) {
      const int row = i / p.keys, key = i % p.keys;
      const bool is_shared = key < p.shared_keys && is_unmasked(row, key);
      if (is_shared || is_live(row, key)) live.insert(cached(p.k, row, 0, key));
    }
    for (int i = 0; i < p.pool * p.block_size; ++i) {
      if (live.count(at(p.k, i / p.block_size, 0, i % p.block_size))) continue;
      for (int head = 0; head < p.kv_heads; ++head) {
        for (const View& view : {p.k, p.v}) {
          T* data = at(view, i / p.block_size, head, i % p.block_size);
          for (int j = 0; j < p.size; ++j) data[j] = narrow<T>(j % 2 ? NAN : INFINITY);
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
      std::vector<double> gains(p.keys, 1);
      for (int s = 0; p.gain.data && s < p.span_count; ++s) {
        for (int key = 0; key < p.keys; ++key) {
          if (in_span(row, s, key)) gains[key] *= gain[vector * p.span_count + s];
        }
      }
      for (int i = 0; i < p.size; ++i) {
        double expected = 0;
        for (int key = 0; key < p.keys; ++key) {
          if (weights[key] != 0) {
            expected +=
                weights[key] * gains[key] * widen(cached(p.v, row, head / p.group(), key)[i]);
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
  // Null in a block that does not exist.
  const T* cached(const View& view, int row, int head, int key) const {
    if (key < p.shared_keys) row -= row % p.shared_rows;
    if (!p.block_table) return at(view, row, head, key);
    const int block = block_table[(row * p.keys + key) / p.block_size];
    return 0 <= block && block < p.pool ? at(view, block, head, key % p.block_size) : nullptr;
  }

  int length(int row) const { return std::clamp(p.kv_len ? p.kv_len[row] : p.keys, 0, p.keys); }
  bool is_unmasked(int row, int key) const { return !p.key_mask || p.key_mask[row * p.keys + key]; }
  bool is_live(int row, int key) const {
    return key >= (p.kv_start ? std::max(p.kv_start[row], 0) : 0) && key < length(row) &&
           is_unmasked(row, key) && cached(p.k, row, 0, key);
  }

  bool in_span(int row, int s, int key) const {
    const int32_t* span = p.spans + (row * p.span_count + s) * 2;
    return span[0] <= key && key < span[1];
  }

  std::vector<double> oracle_weights(int row, int head, int query) const {
    const int token = row * p.queries + query, own = length(row) - p.queries + query;
    const float* first = &bias[((row * p.heads + head) * p.queries + query) * p.span_count];
    std::vector<double> biases(first, first + p.span_count);
    for (int gate = 0; gate < p.gate_count; ++gate) {
      const float* weights = p.gate_weights + (head * p.gate_count + gate) * (p.size + 1);
      double product = 0, squares = 0;
      for (int i = 0; i < p.size && is_live(row, own); ++i) {
        const double v = widen(cached(p.v, row, head / p.group(), own)[i]);
        product += v * weights[i], squares += v * v;
      }
      product =
          product / std::sqrt(squares / p.size + 1e-6) + weights[p.size] * gate_inputs_[token];
      for (int s = 0; s < p.span_count; ++s) {
        biases[s] += product * gate_gains_[(token * p.gate_count + gate) * p.span_count + s];
      }
    }
    const std::vector<double> before = softmax(row, head, query, biases);
    for (int s = 0; s < p.floor_count; ++s) {
      double share = 0;
      for (int key = 0; key < p.keys; ++key) share += in_span(row, s, key) * before[key];
      const Floor floor = p.floors[token * p.floor_count + s];
      biases[s] += floor.boost * std::clamp<double>(std::log(floor.share / share), 0, floor.most);
    }
    return p.floor_count ? softmax(row, head, query, biases) : before;
  }

  std::vector<double> softmax(int row, int head, int query,
                              const std::vector<double>& biases) const {
    std::vector<double> x(p.keys + 1, -INFINITY);
    for (int key = 0; key <= length(row) - p.queries + query; ++key) {
      if (!is_live(row, key)) continue;
      if (p.window && key <= length(row) - p.queries + query - p.window) continue;
      const T *q = at(p.q, row, head, query), *k = cached(p.k, row, head / p.group(), key);
      for (int s = 0; p.span_q.data && s < p.span_count; ++s) {
        if (span_q_mask_[row * p.span_count + s] && in_span(row, s, key)) {
          q = at(p.span_q, row, head, query);
        }
      }
      x[key] = 0;
      for (int i = 0; i < p.size; ++i) x[key] += double{widen(q[i])} * widen(k[i]) * p.scale;
      if (p.softcap != 0) x[key] = p.softcap * std::tanh(x[key] / p.softcap);
      for (int s = 0; s < p.span_count; ++s) {
        if (in_span(row, s, key)) x[key] += biases[s];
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
                  p.size, p.plan.own.splits.value());
    throw std::runtime_error(message);
  }

  View random_tensor(int rows, int heads, int positions, float spread, Layout layout) {
    const int64_t spare = layout == Layout::kSliced ? 8 : layout == Layout::kMisaligned;
    const int64_t width = p.size + spare, length = positions + spare;
    View view{nullptr, heads * length * width, length * width, width};
    if (layout == Layout::kTransposed) view = {nullptr, view.row_stride, width, heads * width};
    if (layout == Layout::kFarRows) view.row_stride = int64_t{1} << 30;
    Buffer<T>& memory =
        tensors_.emplace_back((rows - 1) * view.row_stride + heads * length * width);
    if (layout != Layout::kFarRows) memory.fill_with_nan();
    view.data = memory.data() + spare;
    std::normal_distribution<float> normal(0, spread);
    for (int slot = 0; slot < rows * heads * positions; ++slot) {
      T* data = at(view, slot / positions / heads, slot / positions % heads, slot % positions);
      for (int i = 0; i < p.size; ++i) data[i] = narrow<T>(normal(random_));
    }
    return view;
  }

  // The blocks of a paged cache lie in a random order, among some that no row has.
  void add_cache(const Case& c) {
    p.pool = p.rows, p.block_size = p.keys;
    if (c.block_size) {
      p.block_size = c.block_size, p.block_table_row_stride = p.keys / p.block_size;
      p.block_table = (block_table = Buffer<int32_t>(p.rows * p.keys / p.block_size)).data();
      std::vector<int> blocks(p.pool = static_cast<int>(block_table.size()) + 2);
      std::iota(blocks.begin(), blocks.end(), 0);
      std::shuffle(blocks.begin(), blocks.end(), random_);
      std::copy_n(blocks.begin(), block_table.size(), block_table.data());
    }
    p.k = random_tensor(p.pool, p.kv_heads, p.block_size, 1.f, c.layout);
    p.v = random_tensor(p.pool, p.kv_heads, p.block_size, 1.f, c.layout);
  }

  template <class Element>
  Buffer<Element> uniform(size_t count, float least, float most) {
    Buffer<Element> values(count);
    float* floats = reinterpret_cast<float*>(values.data());
    std::uniform_real_distribution<float> distribution(least, most);
    std::generate_n(floats, count * sizeof(Element) / 4, [&] { return distribution(random_); });
    return values;
  }

  // Some floors are met, some are reached and some run into their limit. Some boosts are negative.
  void add_floors_and_gates(const Case& c) {
    const int tokens = p.rows * p.queries;
    p.floor_count = c.floors, p.gate_count = c.gates, p.gate_input_count = 1;
    p.floors = (floors_ = uniform<Floor>(tokens * c.floors, 0.1f, 0.9f)).data();
    for (size_t i = 0; i < floors_.size(); ++i) {
      floors_[i].most *= 5, floors_[i].boost = floors_[i].boost * 3 - 1;
    }
    gate_weights_ = uniform<float>(p.heads * c.gates * (p.size + 1), -0.2f, 0.2f);
    p.gate_inputs = (gate_inputs_ = uniform<float>(tokens, -5, 5)).data();
    gate_gains_ = uniform<float>(tokens * c.gates * p.span_count, -1, 1);
    p.gate_weights = gate_weights_.data(), p.gate_gains = gate_gains_.data();
  }

  // Each row's spans are shifted by its number, and each vector has biases of its own.
  void add_spans(const Case& c) {
    p.spans = (spans_ = Buffer<int32_t>(p.rows * p.span_count * 2)).data();
    for (int i = 0; i < p.rows * p.span_count; ++i) {
      spans_[2 * i] = c.spans[i % p.span_count].first + i / p.span_count;
      spans_[2 * i + 1] = c.spans[i % p.span_count].second + i / p.span_count;
    }
    p.bias = for_each_vector(bias = uniform<float>(p.vectors() * p.span_count, -1, 5));
  }

  SpanNumbers for_each_vector(Buffer<float>& numbers) const {
    const int64_t of_head = p.queries * p.span_count;
    return {numbers.data(), p.heads * of_head, of_head, p.span_count};
  }

  void add_gains_and_span_queries(const Case& c) {
    if (c.gains)
      p.gain = for_each_vector(gain = uniform<float>(p.vectors() * p.span_count, .2f, 1.3f));
    if (c.span_q.empty()) return;
    p.span_q = random_tensor(p.rows, p.heads, p.queries, 2.5f, c.layout);
    p.span_q_mask = (span_q_mask_ = Buffer<uint8_t>(p.rows * p.span_count)).data();
    for (int i = 0; i < p.rows * p.span_count; ++i) {
      span_q_mask_[i] = std::count(c.span_q.begin(), c.span_q.end(), i % p.span_count) > 0;
    }
  }

  void add_options(const Case& c) {
    if (!c.kv_start.empty()) {
      p.kv_start = (kv_start_ = Buffer<int32_t>(p.rows)).data();
      std::copy(c.kv_start.begin(), c.kv_start.end(), kv_start_.data());
    }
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
  Buffer<int32_t> spans_, kv_start_;
  Buffer<uint8_t> key_mask_, span_q_mask_;
  Buffer<float> sinks_, gate_weights_, gate_inputs_, gate_gains_;
  Buffer<Floor> floors_;
};

}  // namespace testing
