#include "cpu/launch.h"

#include <algorithm>
#include <atomic>

#include "cpu/task.h"
#include "host_floats.h"

namespace lapa2::cpu {
namespace {

// Several tasks a thread even out rows of different lengths.
constexpr int kTasksPerThread = 4;
// Below this many multiply-adds, waking a thread takes longer than the work.
constexpr int64_t kMinParallelWork = 1 << 15;

// Merges one vector's consecutive records into the first, and writes its output and shares.
void finish(const Params& p, int64_t vector, float* records, int count) {
  const int fields = kRecordOut + p.size;
  float max = -INFINITY;
  for (int i = 0; i < count; ++i) max = std::max(max, records[i * fields + kRecordMax]);
  if (max == -INFINITY) max = 0;
  for (int i = 0; count > 1 && i < count; ++i) {
    const float* record = records + i * fields;
    const float weight = std::exp(record[kRecordMax] - max);
    for (int f = kRecordSum; f < fields; ++f) {
      records[f] = (i ? records[f] : 0) + record[f] * weight;
    }
  }

  const float sum = records[kRecordSum];
  const float sink = p.sinks ? std::exp(p.sinks[vector / p.queries % p.heads] - max) : 0;
  const float norm = sum == 0 ? 0 : 1 / (sum + sink);
  visit_dtype(p.dtype, [&]<class T>(T) {
    T* out = static_cast<T*>(p.out) + vector * p.size;
    for (int i = 0; i < p.size; ++i) out[i] = narrow<T>(records[kRecordOut + i] * norm);
  });
  for (int s = 0; p.share && s < p.span_count; ++s) {
    p.share[vector * p.span_count + s] = records[kRecordSpans + s] * norm;
  }
}

struct Tasks {
  decltype(&portable::run_task) attention;
  decltype(&portable::run_linear_task) linear;
};

Tasks tasks_for([[maybe_unused]] Isa isa) {
#ifdef LAPA2_AVX2
  if (isa == Isa::kAvx2) return {avx2::run_task, avx2::run_linear_task};
#endif
  return {portable::run_task, portable::run_linear_task};
}

}  // namespace

Isa best_isa() {
#ifdef LAPA2_AVX2
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::kAvx2;
#endif
  return Isa::kPortable;
}

int choose_splits(const Params& p, int threads) {
  return threads == 1 ? 1 : plan_splits(p, threads * kTasksPerThread);
}

void run_attention(const Params& p, const Threads& threads, Isa isa) {
  const auto run_task = tasks_for(isa).attention;
  const int64_t tasks = blocks_per_split(p) * p.splits, fields = kRecordOut + p.size;
  std::atomic<int64_t> next = 0;

  const auto take_tasks = [&] {
    float records[kTileVectors * (kRecordOut + kMaxHeadSize)];
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      const Work work(p, static_cast<int>(task / p.splits), static_cast<int>(task % p.splits));
      const int64_t first = p.first_vector(work.row, work.kv_head) + work.first_vector;
      if (p.splits > 1) {
        run_task(p, work, p.workspace + (first * p.splits + work.split) * fields,
                 p.splits * fields);
        continue;
      }
      run_task(p, work, records, fields);
      for (int i = 0; i < work.vectors; ++i) finish(p, first + i, records + i * fields, 1);
    }
  };
  const bool parallel = tasks > 1 && p.vectors() * p.keys >= kMinParallelWork / p.size;
  parallel ? threads.run(threads.count, take_tasks) : take_tasks();

  for (int64_t vector = 0; p.splits > 1 && vector < p.vectors(); ++vector) {
    finish(p, vector, p.workspace + vector * p.splits * fields, p.splits);
  }
}

void run_linear(const Linear& p, const Threads& threads, Isa isa) {
  // Equal ranges of whole cache lines, narrow enough for their part of `out` to stay in the cache.
  constexpr int kWidest = 512, kLine = 16;
  const int ranges = threads.count * ceil_div(p.outputs, threads.count * kWidest);
  const int width = ceil_div(ceil_div(p.outputs, ranges), kLine) * kLine;
  std::atomic<int> next = 0;
  const auto take_tasks = [&] {
    for (int begin; (begin = next.fetch_add(width, std::memory_order_relaxed)) < p.outputs;) {
      tasks_for(isa).linear(p, begin, std::min(begin + width, p.outputs));
    }
  };
  const bool parallel = int64_t{p.inputs} * p.outputs >= kMinParallelWork;
  parallel ? threads.run(threads.count, take_tasks) : take_tasks();
}

}  // namespace lapa2::cpu
