#include "cpu/launch.h"

#include <algorithm>
#include <atomic>

#include "cpu/llama_layers.h"
#include "host_floats.h"
#include "records.h"

namespace lapa2::cpu {
namespace {

// Several tasks a thread even out rows of different lengths.
constexpr int kTasksPerThread = 4;
// Below this many multiply-adds, waking a thread takes longer than the work.
constexpr int64_t kMinParallelWork = 1 << 15;

// Calls task(i) for each i below `count`. A thread takes the next one when it is free.
template <class Task>
void for_each_task(const Threads& threads, int64_t count, double work, Task task) {
  std::atomic<int64_t> next = 0;
  const auto take_tasks = [&] {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(i);
  };
  count > 1 && work >= kMinParallelWork ? threads.run(threads.count, take_tasks) : take_tasks();
}

// The same for small tasks, of which neighbours read neighbouring memory. A thread takes a run of
// them at a time, and the runs shrink towards the end, so that the threads finish together.
template <class Task>
void for_each_range(const Threads& threads, int64_t count, double work, Task task) {
  std::atomic<int64_t> next = 0;
  for_each_task(threads, std::min<int64_t>(count, threads.count), work, [&](int64_t) {
    for (int64_t first = next; first < count; first = next) {
      const int64_t stop = first + 1 + (count - first) / (2 * threads.count);
      if (!next.compare_exchange_weak(first, stop, std::memory_order_relaxed)) continue;
      while (first < stop) task(first++);
    }
  });
}

float weight(float logit, float max) { return std::exp(logit - (max == -INFINITY ? 0 : max)); }

void add_record(const Params& p, float* target, const float* record, float factor) {
  for (int f = kRecordSum; f < record_floats(p); ++f) target[f] += record[f] * factor;
}

// Merges the records of one pass into the first.
float* merged(const Params& p, int vector, int pass) {
  float* first = record_at(p, vector, pass, 0);
  for (int i = 1; i < records_in(p, pass); ++i) {
    float* other = record_at(p, vector, pass, i);
    if (other[kRecordMax] > first[kRecordMax]) std::swap(first, other);
    add_record(p, first, other, weight(other[kRecordMax], first[kRecordMax]));
  }
  return first;
}

// From a vector's record over all its keys, applies its floors and writes its output and shares.
void finish(const Params& p, int64_t vector, float* all) {
  const Vector x = p.vector(vector);
  const float sink = p.sinks ? weight(p.sinks[x.head], all[kRecordMax]) : 0;
  const float before_floors = all[kRecordSum] + sink;
  for (int s = 0; s < p.floor_count; ++s) {
    const float* span = merged(p, vector, 1 + s);
    if (span[kRecordSum] == 0) continue;
    const float factor = weight(span[kRecordMax], all[kRecordMax]);
    const float gain = floor_gain(p, x, s, span[kRecordSum] * factor / before_floors);
    add_record(p, all, span, gain * factor);
  }

  const float norm = all[kRecordSum] == 0 ? 0 : 1 / (all[kRecordSum] + sink);
  visit_dtype(p.dtype, [&]<class T>(T) {
    T* out = static_cast<T*>(p.out) + vector * p.size;
    for (int i = 0; i < p.size; ++i) out[i] = narrow<T>(all[kRecordOut + i] * norm);
  });
  for (int s = 0; p.share && s < p.span_count; ++s) {
    p.share[vector * p.span_count + s] = all[kRecordSpans + s] * norm;
  }
}

}  // namespace

Plan choose_plan(const Params& p, int threads) {
  return plan_for(p, threads == 1 ? 1 : threads * kTasksPerThread);
}

void run_attention(const Params& p, const Threads& threads, const Isa& isa) {
  const double columns = static_cast<double>(p.vectors()) * p.size;
  for_each_task(threads, block_count(p), columns * p.keys, [&](int task) {
    const Work work(p, {p.plan, task});
    float own[kTileVectors][kRecordOut + kMaxHeadSize], *records[kTileVectors];
    const auto number = [&](int i) { return p.number(work.vector(p, i)); };
    for (int i = 0; i < work.vectors; ++i) {
      records[i] = needs_merge(p) ? record_at(p, number(i), work.pass, work.record) : own[i];
    }
    isa.attend(p, work, records);
    for (int i = 0; !needs_merge(p) && i < work.vectors; ++i) finish(p, number(i), own[i]);
  });
  if (!needs_merge(p)) return;

  const int each = p.heads * p.queries;
  for_each_task(threads, p.rows, columns * p.plan.records, [&](int row) {
    for (int vector = row * each; vector < (row + 1) * each; ++vector) {
      finish(p, vector, merged(p, vector, 0));
    }
  });
}

void run_linear(Linear p, const Threads& threads, const Isa& isa) {
  std::vector<float> wide;  // once, and not for every few outputs
  if (p.dtype == DType::kBFloat16 && p.input_stride == 1 && !isa.multiplies_bfloat16) {
    const auto* x = static_cast<const BFloat16*>(p.x);
    wide.resize(int64_t{p.rows} * p.inputs);
    std::transform(x, x + wide.size(), wide.begin(), [](BFloat16 one) { return widen(one); });
    p.x = wide.data();
  }
  constexpr int kWhole = 64;  // outputs: whole cache lines, and whole panels of every width
  const int ranges = threads.count * ceil_div(p.outputs, threads.count * kMaxLinearRange);
  const int width = ceil_div(ceil_div(p.outputs, ranges), kWhole) * kWhole;
  const double work = static_cast<double>(p.inputs) * p.outputs;
  for_each_task(threads, ceil_div(p.outputs, width), work, [&](int range) {
    isa.multiply(p, range * width, std::min((range + 1) * width, p.outputs));
  });
}

void run_int8_linear(const Int8Linear& p, const Threads& threads, const Isa& isa) {
  const double elements = static_cast<double>(p.rows) * p.inputs;
  for_each_range(threads, p.rows, elements, [&](int row) { isa.quantize(p, row); });
  const int64_t panels = p.panels();
  for_each_range(threads, ceil_div(p.rows, kBandRows) * panels, elements * p.outputs,
                 [&](int64_t task) { isa.multiply_int8(p, task / panels, task % panels); });
}

void run_rms_norm(const RmsNorm& p, const Threads& threads) {
  visit_dtype(p.dtype, [&]<class T>(T) {
    for_each_range(threads, p.rows, 1.0 * p.rows * p.size,
                   [&](int64_t row) { normalize_row<T>(p, row); });
  });
}

void run_rotary(const Rotary& p, const Threads& threads) {
  const int tokens = p.rows * p.tokens;
  visit_dtype(p.dtype, [&]<class T>(T) {
    for_each_range(threads, tokens, 1.0 * tokens * p.heads * p.size,
                   [&](int token) { rotate_token<T>(p, token / p.tokens, token % p.tokens); });
  });
}

}  // namespace lapa2::cpu
