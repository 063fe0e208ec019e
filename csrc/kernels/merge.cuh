// Merging partial results: those of a block's warps, and those of a vector's blocks.
#pragma once

#include "softmax.cuh"

namespace lapa2 {

__device__ inline void store_rounded(float* target, float x) { *target = x; }

template <class T>
__device__ inline void store_rounded(T* target, float x) {
  *target = T{static_cast<uint16_t>(pack(T{}, x, 0.f))};
}

// A sink is one more logit, with no value.
__device__ inline float sink_weight(const Params& p, int vector, float max) {
  return p.sinks ? weight(p.sinks[p.vector(vector).head], max) : 0.f;
}

// Writes a merged field where the result has a place for it. A vector that sees no key gets zeros.
template <class T>
__device__ inline void store_field(const Params& p, int64_t vector, int f, float total, float sum,
                                   float sink) {
  const float x = total * (sum == 0.f ? 0.f : 1.f / (sum + sink));
  if (f >= kRecordOut) {
    if (f < record_floats(p)) {
      store_rounded(static_cast<T*>(p.out) + vector * p.size + f - kRecordOut, x);
    }
  } else if (p.share && f >= kRecordSpans && f - kRecordSpans < p.span_count) {
    p.share[vector * p.span_count + f - kRecordSpans] = x;
  }
}

// The records that a block's warps left for one vector, seen as one. Each lane takes some fields.
template <class Tiles>
class WarpRecords {
 public:
  __device__ explicit WarpRecords(const float* first) : first_(first) {
#pragma unroll
    for (int i = 0; i < Tiles::kWarps; ++i) max_ = fmaxf(max_, field(i, kRecordMax));
#pragma unroll
    for (int i = 0; i < Tiles::kWarps; ++i) weights_[i] = weight(field(i, kRecordMax), max_);
  }

  __device__ void store_record(float* record, int size) const {
    for (int f = lane_id(); f < kRecordOut + size; f += kLanes) {
      record[f] = f == kRecordMax ? max_ : total(f);
    }
  }

  __device__ void store_result(const Params& p, int vector) const {
    const float sum = total(kRecordSum), sink = sink_weight(p, vector, max_);
    for (int f = lane_id(); f < record_floats(p); f += kLanes) {
      store_field<typename Tiles::Element>(p, vector, f, total(f), sum, sink);
    }
  }

 private:
  __device__ float field(int i, int f) const {
    return first_[i * (Tiles::kWarpBytes / sizeof(float)) + f];
  }
  __device__ float total(int f) const {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < Tiles::kWarps; ++i) sum += field(i, f) * weights_[i];
    return sum;
  }

  const float* first_;
  float max_ = -INFINITY, weights_[Tiles::kWarps];
};

// One field of the records of one pass, merged. The loads of a batch are in flight together,
// because their latency is all the time that the merge takes.
struct MergedField {
  float max = -INFINITY, sum = 0.f, total = 0.f;

  __device__ MergedField(const Params& p, int vector, int pass, int f) {
    constexpr int kBatch = 8;
    const int count = records_in(p, pass);
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      float maxes[kBatch], sums[kBatch], totals[kBatch], highest = max;
      const float* record = record_at(p, vector, pass, first);
#pragma unroll
      for (int i = 0; i < kBatch; ++i, record += record_floats(p)) {
        const bool exists = first + i < count;
        maxes[i] = exists ? record[kRecordMax] : -INFINITY;
        sums[i] = exists ? record[kRecordSum] : 0.f;
        highest = fmaxf(highest, maxes[i]);
      }
      record = record_at(p, vector, pass, first) + f;
#pragma unroll
      for (int i = 0; i < kBatch; ++i, record += record_floats(p)) {
        totals[i] = sums[i] != 0.f ? *record : 0.f;
      }
      const float keep = weight(max, highest);
      max = highest, sum *= keep, total *= keep;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float factor = weight(maxes[i], max);
        sum += sums[i] * factor, total += totals[i] * factor;
      }
    }
  }
};

// A block owns one vector, and a thread one field of its records.
template <class T>
__global__ void merge_kernel(const __grid_constant__ Params p) {
  const int vector = static_cast<int>(blockIdx.x), f = static_cast<int>(threadIdx.x);
  wait_for_previous_kernel();
  if (f >= record_floats(p)) return;
  const MergedField all(p, vector, 0, f);
  const float sink = sink_weight(p, vector, all.max);
  float sum = all.sum, total = all.total;
#pragma unroll 1
  for (int s = 0; s < p.floor_count; ++s) {
    if (!has_pass(p, p.vector(vector), 1 + s)) continue;
    const MergedField span(p, vector, 1 + s, f);
    if (span.sum == 0.f) continue;
    const float factor = weight(span.max, all.max);
    const float gain = floor_gain(p, p.vector(vector), s, span.sum * factor / (all.sum + sink));
    sum += gain * factor * span.sum, total += gain * factor * span.total;
  }
  store_field<T>(p, vector, f, total, sum, sink);
}

}  // namespace lapa2
