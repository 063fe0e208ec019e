// From dot products to weights: the one place where a score changes, and the running softmax.
#pragma once

#include "tiling.cuh"

namespace lapa2 {

// exp(logit - max), and 0 when nothing is visible and both are -inf. Subtracting before any change
// of base keeps logits near -1e5 exact.
__device__ inline float weight(float logit, float max) {
  return __expf(logit - (max == -INFINITY ? 0.f : max));
}

// A row's spans. Those past the call's count are empty.
struct Spans {
  int begin[kMaxSpans], end[kMaxSpans];

  __device__ Spans(const Params& p, int row) {
#pragma unroll
    for (int s = 0; s < kMaxSpans; ++s) {
      begin[s] = s < p.span_count ? p.span_edge(row, s, 0) : 0;
      end[s] = s < p.span_count ? p.span_edge(row, s, 1) : 0;
    }
  }

  __device__ bool contains(int s, int key) const { return begin[s] <= key && key < end[s]; }

  // Most tiles lie outside every span, and skip all work on spans.
  __device__ bool touch_tile(int first) const {
    bool any = false;
#pragma unroll
    for (int s = 0; s < kMaxSpans; ++s) any |= begin[s] < first + kTileKeys && first < end[s];
    return any;
  }
};

// The online softmax of a lane's two vectors. The maximum is agreed within the quad at each tile;
// the sums stay with the lane until `store`.
template <int kSize>
class RunningSoftmax {
 public:
  Fragment<kSize> out;

  // `first_vector` is the tile's first among its KV head's; `length` counts the row's keys.
  __device__ RunningSoftmax(const Params& p, int row, int first_vector, int length)
      : spans_(p, row), scale_(p.scale), softcap_(p.softcap) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector& vector = vectors_[half];
      const int query = (first_vector + fragment_row(half)) % p.queries;
      vector.last_key = length - p.queries + query;
#pragma unroll
      for (int s = 0; s < kMaxSpans; ++s) {
        vector.bias[s] = s < p.span_count ? p.span_bias(row, query, s) : 0.f;
      }
    }
  }

  // Turns a tile's dot products into weights, and rescales `out` to match them.
  __device__ Fragment<kTileKeys> weigh(Fragment<kTileKeys> tile, int first, unsigned live) {
    const bool near_span = spans_.touch_tile(first);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector& vector = vectors_[half];
      float max = vector.max;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& x = tile.part[j / 2][2 * half + j % 2];
        const int column = fragment_column(j / 2, j % 2), key = first + column;
        const bool visible = (live >> column & 1) && key <= vector.last_key;
        x = visible ? logit(x, vector, key, near_span) : -INFINITY;
        max = fmaxf(max, x);
      }
      raise_max(half, lanes_max<4>(max));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& x = tile.part[j / 2][2 * half + j % 2];
        x = weight(x, vector.max);
        vector.sum += x;
        if (!near_span) continue;
#pragma unroll
        for (int s = 0; s < kMaxSpans; ++s) {
          if (spans_.contains(s, first + fragment_column(j / 2, j % 2))) vector.span_sum[s] += x;
        }
      }
    }
    return tile;
  }

  // Writes one record (see plan.h) for each of the warp's 16 vectors.
  __device__ void store(float* records) const {
    const bool leads_quad = lane_id() % 4 == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Vector& vector = vectors_[half];
      float* record = records + fragment_row(half) * (kRecordOut + kSize);
      const float sum = lanes_sum<4>(vector.sum);
      if (leads_quad) {
        record[kRecordMax] = vector.max;
        record[kRecordSum] = sum;
      }
#pragma unroll
      for (int s = 0; s < kMaxSpans; ++s) {
        const float span_sum = lanes_sum<4>(vector.span_sum[s]);
        if (leads_quad) record[kRecordSpans + s] = span_sum;
      }
#pragma unroll
      for (int i = 0; i < Fragment<kSize>::kParts; ++i) {
        record[kRecordOut + fragment_column(i, 0)] = out.part[i][2 * half];
        record[kRecordOut + fragment_column(i, 1)] = out.part[i][2 * half + 1];
      }
    }
  }

 private:
  struct Vector {
    int last_key;  // the causal limit
    float bias[kMaxSpans];
    float max = -INFINITY;
    float sum = 0.f;
    float span_sum[kMaxSpans] = {};
  };

  __device__ float logit(float dot, const Vector& vector, int key, bool near_span) const {
    float x = dot * scale_;
    if (softcap_ != 0.f) x = softcap_ * tanhf(x / softcap_);
    if (near_span) {
#pragma unroll
      for (int s = 0; s < kMaxSpans; ++s) x += spans_.contains(s, key) ? vector.bias[s] : 0.f;
    }
    return x;
  }

  __device__ void raise_max(int half, float max) {
    Vector& vector = vectors_[half];
    const float keep = weight(vector.max, max);
    vector.max = max;
    vector.sum *= keep;
#pragma unroll
    for (int s = 0; s < kMaxSpans; ++s) vector.span_sum[s] *= keep;
#pragma unroll
    for (int i = 0; i < Fragment<kSize>::kParts; ++i) {
      out.part[i][2 * half] *= keep;
      out.part[i][2 * half + 1] *= keep;
    }
  }

  Spans spans_;
  float scale_, softcap_;
  Vector vectors_[2];
};

}  // namespace lapa2
