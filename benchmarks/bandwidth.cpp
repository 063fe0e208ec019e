// Each kernel's bandwidth beside what the memory can do, as a table with tabs. Every timed call
// reads a part of memory that no recent call has touched.
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>

#include "host_floats.h"
#include "machine.h"
#include "records.h"

using namespace lapa2;

namespace {

template <class T>
std::shared_ptr<void> upload(const std::vector<T>& values) {
  auto memory = machine::allocate(values.size() * sizeof(T));
  machine::copy(memory.get(), values.data(), values.size() * sizeof(T));
  return memory;
}

template <class T>
std::vector<T> random_values(size_t count, float spread) {
  static std::mt19937 random;
  std::normal_distribution<float> normal(0, spread);
  std::vector<T> values(count);
  for (T& value : values) value = narrow<T>(normal(random));
  return values;
}

// Memory far larger than any cache. It repeats one random block, so the host knows its contents.
template <class T>
class Pool {
 public:
  Pool() : count_(machine::pool_bytes() / sizeof(T)), memory_(machine::allocate(bytes())) {
    machine::copy(data(), block_.data(), block_.size() * sizeof(T));
    for (size_t done = block_.size(); done < count_; done *= 2) {
      machine::copy(data() + done, data(), std::min(done, count_ - done) * sizeof(T));
    }
  }

  T* data() const { return static_cast<T*>(memory_.get()); }
  size_t bytes() const { return count_ * sizeof(T); }
  double value(const T* at) const { return widen(block_[(at - data()) % block_.size()]); }

  const T* take(size_t count) {
    if (next_ + count > count_) next_ = 0;
    return data() + (next_ += count) - count;
  }

 private:
  const std::vector<T> block_ = random_values<T>(1000003, 1);  // a prime, so no two heads are equal
  size_t count_, next_ = 0;
  std::shared_ptr<void> memory_;
};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

double best_bandwidth() {
  static const auto memory = upload(std::vector<char>(machine::kCeilingBytes, 1));
  char* const first = static_cast<char*>(memory.get());
  return machine::kCeilingBytes /
         machine::seconds([=] { machine::move_bytes(first, machine::kCeilingBytes); });
}

struct Timing {
  double seconds, best_bandwidth;
};

// The call and the memory's own test take turns, so that a drift of the machine reaches both.
template <class Call>
Timing measure(Call call) {
  const auto round = [&](int calls) {
    const auto all = [&] {
      for (int i = 0; i < calls; ++i) call();
    };
    return machine::seconds(all) / calls;
  };
  const int calls = 1 + static_cast<int>(machine::kRoundSeconds / round(2));
  std::vector<double> own, best;
  for (int i = 0; i < 15; ++i) {
    own.push_back(round(calls));
    best.push_back(best_bandwidth());
  }
  return {median(own), median(best)};
}

void require_close(double actual, double expected, double tolerance) {
  if (std::fabs(actual - expected) <= tolerance) return;
  throw std::runtime_error("wrong result: " + std::to_string(actual) + ", not " +
                           std::to_string(expected));
}

void report(const char* kernel, DType dtype, std::initializer_list<int> shape, int splits,
            double bytes, Timing timing) {
  const auto [seconds, best] = timing;
  std::string sizes;
  for (int size : shape) sizes.append(sizes.empty() ? "" : "x").append(std::to_string(size));
  std::printf("%s\t%s\t%s\t%d\t%.1f\t%.1f\t%.1f\t%.1f\t%.2f\n", kernel,
              dtype == DType::kFloat32 ? "float32" : "bfloat16", sizes.c_str(), splits, bytes / 1e6,
              seconds * 1e6, bytes / seconds / 1e9, best / 1e9, bytes / seconds / best);
  std::fflush(stdout);
}

constexpr int kSpanEnd = 12;
constexpr float kBias = 5;

template <class T>
void check_vector(const Params& p, const Pool<T>& pool, const std::vector<T>& q, int64_t vector) {
  const int row = vector / p.heads, kv_head = vector % p.heads / p.group();
  std::vector<double> sums(p.size);
  double total = 0;
  for (int key = 0; key < p.keys; ++key) {
    double logit = key < kSpanEnd ? kBias : 0;
    const T *k = p.k.at<T>(row, kv_head, key), *v = p.v.at<T>(row, kv_head, key);
    for (int i = 0; i < p.size; ++i) {
      logit += p.scale * widen(q[vector * p.size + i]) * pool.value(k + i);
    }
    const double weight = std::exp(logit);
    total += weight;
    for (int i = 0; i < p.size; ++i) sums[i] += weight * pool.value(v + i);
  }
  std::vector<T> out(p.size);
  machine::copy(out.data(), static_cast<T*>(p.out) + vector * p.size, p.size * sizeof(T));
  for (int i = 0; i < p.size; ++i) {
    require_close(widen(out[i]), sums[i] / total, sizeof(T) == 4 ? 1e-4 : 3e-2);
  }
}

template <class T>
void time_attention(Pool<T>& pool, DType dtype, const machine::Shape& s, int splits = 0) {
  const int64_t head = int64_t{s.keys} * s.size, count = head * s.kv_heads * s.rows;
  if (2 * count * sizeof(T) > pool.bytes()) return;  // it does not fit

  Params p{};
  p.dtype = dtype, p.rows = s.rows, p.heads = s.heads, p.kv_heads = s.kv_heads;
  p.queries = 1, p.keys = s.keys, p.size = s.size, p.span_count = 1;
  p.scale = 1 / std::sqrt(static_cast<float>(s.size));
  std::vector<int32_t> edges(2 * s.rows);
  for (int row = 0; row < s.rows; ++row) edges[2 * row + 1] = kSpanEnd;
  const std::vector<T> queries = random_values<T>(p.vectors() * s.size, 2.5f);
  const auto q = upload(queries), spans = upload(edges), bias = upload(std::vector{kBias});
  p.q = {q.get(), s.heads * s.size, s.size, s.size};
  p.spans = static_cast<int32_t*>(spans.get()), p.bias.data = static_cast<float*>(bias.get());
  p.plan = splits ? plan_with(p, splits, 0) : machine::choose_plan(p);
  const auto out = machine::allocate(queries.size() * sizeof(T));
  const auto workspace = machine::allocate(workspace_floats(p) * sizeof(float));
  p.out = out.get(), p.workspace = static_cast<float*>(workspace.get());

  const auto call = [&] {
    const T* cache = pool.take(2 * count);
    p.k = {cache, head * s.kv_heads, head, s.size};
    p.v = {cache + count, head * s.kv_heads, head, s.size};
    machine::attend(p);
  };
  call();
  for (int64_t vector : {int64_t{0}, p.vectors() - 1}) check_vector(p, pool, queries, vector);
  report(splits ? "other splits" : "attention", dtype,
         {s.rows, s.heads, s.kv_heads, s.keys, s.size}, p.plan.records, 2 * count * sizeof(T),
         measure(call));
}

#ifndef __CUDACC__
template <class T>
void time_linear(Pool<T>& pool, DType dtype, int rows, int inputs, int outputs, bool transposed) {
  const std::vector<T> x = random_values<T>(rows * inputs, 1);
  std::vector<T> out(rows * outputs);
  cpu::Linear p{dtype, rows, inputs, outputs, x.data(), nullptr, inputs, 1, nullptr, out.data()};
  if (transposed) p.output_stride = 1, p.input_stride = outputs;
  const auto call = [&] {
    p.weight = pool.take(inputs * outputs);
    cpu::run_linear(p, machine::threads());
  };
  call();
  const T* weights = static_cast<const T*>(p.weight) + (outputs - 1) * p.output_stride;
  double last = 0;
  for (int i = 0; i < inputs; ++i) {
    last += widen(x[(rows - 1) * inputs + i]) * widen(weights[i * p.input_stride]);
  }
  require_close(widen(out.back()), last, sizeof(T) == 4 ? 1e-3 : 1);
  report(transposed ? "linear, transposed" : "linear", dtype, {rows, inputs, outputs}, 1,
         1.0 * sizeof(T) * inputs * outputs, measure(call));
}
#endif

}  // namespace

int main() try {
  std::printf("kernel\tdtype\tshape\tsplits\tMB\tus\tGB/s\t%s GB/s\tof %s\n", machine::kCeiling,
              machine::kCeiling);
  for (const DType dtype : machine::kDTypes) {
    visit_dtype(dtype, [&](auto element) {
      Pool<decltype(element)> pool;
      for (const machine::Shape& shape : machine::shapes()) time_attention(pool, dtype, shape);
      for (const machine::Shape& shape : machine::split_shapes()) {
        for (int splits = 1; splits <= 64 && splits * 64 <= shape.keys; splits *= 2) {
          time_attention(pool, dtype, shape, splits);
        }
      }
#ifndef __CUDACC__
      for (const bool transposed : {false, true}) {
        for (const int rows : {1, 16, 48}) {
          time_linear(pool, dtype, rows, 768, 3072, transposed);
          time_linear(pool, dtype, rows, 3072, 768, transposed);
        }
      }
#endif
    });
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
