// Merging partial results: those of a block's warps, and those of a row's splits.
#pragma once

#include "softmax.cuh"

namespace lapa2 {

__device__ inline void store_rounded(float* target, float x) { *target = x; }

template <class T>
__device__ inline void store_rounded(T* target, float x) {
  *target = T{static_cast<uint16_t>(pack(T{}, x, 0.f))};
}

// One vector's records, seen as one. A whole warp builds it; then each lane takes its columns.
class MergedRecords {
 public:
  __device__ MergedRecords(const float* first, int count, int stride)
      : first_(first), count_(count), stride_(stride) {
    float max = -INFINITY, sum = 0.f;
    for (int i = lane_id(); i < count; i += kLanes) max = fmaxf(max, field(i, kRecordMax));
    max_ = lanes_max<kLanes>(max);
    for (int i = lane_id(); i < count; i += kLanes) sum += weighted(i, kRecordSum);
    sum_ = lanes_sum<kLanes>(sum);
  }

  // The merged record, for a later merge.
  __device__ void store_record(float* record, int size) const {
    for (int f = lane_id(); f < kRecordOut + size; f += kLanes) {
      record[f] = f == kRecordMax ? max_ : total(f);
    }
  }

  // Column `column` of the vector's output and of its shares, where they have one.
  template <class T>
  __device__ void store_result(const Params& p, int64_t vector, int column) const {
    // A sink is one more logit, with no value. A vector that sees no key gets zeros.
    const float sink = p.sinks ? weight(p.sinks[vector / p.queries % p.heads], max_) : 0.f;
    const float norm = sum_ == 0.f ? 0.f : 1.f / (sum_ + sink);
    if (column < p.size) {
      store_rounded(static_cast<T*>(p.out) + vector * p.size + column,
                    total(kRecordOut + column) * norm);
    }
    if (p.share && column < p.span_count) {
      p.share[vector * p.span_count + column] = total(kRecordSpans + column) * norm;
    }
  }

 private:
  __device__ float field(int i, int f) const { return first_[i * stride_ + f]; }
  __device__ float weighted(int i, int f) const {
    return field(i, f) * weight(field(i, kRecordMax), max_);
  }
  __device__ float total(int f) const {
    float sum = 0.f;
#pragma unroll 8
    for (int i = 0; i < count_; ++i) sum += weighted(i, f);
    return sum;
  }

  const float* first_;
  int count_, stride_;
  float max_, sum_;
};

// A block owns one vector, and a thread one of its columns.
template <class T>
__global__ void merge_kernel(const Params p) {
  const int64_t vector = blockIdx.x;
  const int record = kRecordOut + p.size;
  const MergedRecords merged(p.workspace + vector * p.splits * record, p.splits, record);
  merged.store_result<T>(p, vector, static_cast<int>(threadIdx.x));
}

}  // namespace lapa2
