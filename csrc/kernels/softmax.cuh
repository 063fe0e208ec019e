// From dot products to weights: the one place where a score changes, and the running softmax.
#pragma once

#include "tiling.cuh"

namespace lapa2 {

// exp(logit - max), and 0 when nothing is visible and both are -inf. Subtracting before any change
// of base keeps logits near -1e5 exact.
__device__ inline float weight(float logit, float max) {
  return __expf(logit - (max == -INFINITY ? 0.f : max));
}

// The online softmax of a lane's two vectors. The maximum is agreed within the quad at each tile;
// the sum stays with the lane until `store`.
//
// Most tiles lie outside every span, so spans get few registers. Lane s of the warp watches span s
// for tiles that touch it, and only those read its edges and biases from memory. Lane s % 4 of a
// quad keeps the weight on span s.
template <int kSize>
class RunningSoftmax {
 public:
  Fragment<kSize> out;

  // `length` counts the row's keys.
  __device__ RunningSoftmax(const Params& p, const Work& work, int length)
      : p_(p), row_(work.row), watched_(lane_id() < p.span_count ? span(lane_id()) : KeyRange{}) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A row of the tile that holds no vector repeats the first, and is never stored.
      const int own = fragment_row(half) < work.vectors ? fragment_row(half) : 0;
      vectors_[half].last_key = length - p.queries + (work.first_vector + own) % p.queries;
      vectors_[half].bias = p.span_biases(work.row, work.kv_head, work.first_vector + own);
    }
  }

  // Turns a tile's dot products into weights, and rescales `out` to match them.
  __device__ Fragment<kTileKeys> weigh(Fragment<kTileKeys> tile, int first, unsigned live) {
    const unsigned touched =
        __ballot_sync(kAllLanes, watched_.begin < first + kTileKeys && first < watched_.end);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& x = element(tile, half, j);
        x *= p_.scale;
        if (p_.softcap != 0.f) x = p_.softcap * tanhf(x / p_.softcap);
      }
    }
    for_spans(touched, [&](int s, KeyRange keys, int half) {
      const float bias = vectors_[half].bias[s];
#pragma unroll
      for (int j = 0; j < 4; ++j) element(tile, half, j) += holds(keys, first, j) ? bias : 0.f;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector& vector = vectors_[half];
      float max = vector.max;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& x = element(tile, half, j);
        const bool visible = (live >> column(j) & 1) && first + column(j) <= vector.last_key;
        x = visible ? x : -INFINITY;
        max = fmaxf(max, x);
      }
      raise_max(half, lanes_max<4>(max));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& x = element(tile, half, j);
        x = weight(x, vector.max);
        vector.sum += x;
      }
    }
    for_spans(touched, [&](int s, KeyRange keys, int half) {
      float sum = 0.f;
#pragma unroll
      for (int j = 0; j < 4; ++j) sum += holds(keys, first, j) ? element(tile, half, j) : 0.f;
      sum = lanes_sum<4>(sum);
#pragma unroll
      for (int i = 0; i < kOwnSpans; ++i)
        vectors_[half].span_sum[i] += s == own_span(i) ? sum : 0.f;
    });
    return tile;
  }

  // Writes one record (see plan.h) for each of the warp's 16 vectors.
  __device__ void store(float* records) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Vector& vector = vectors_[half];
      float* record = records + fragment_row(half) * (kRecordOut + kSize);
      const float sum = lanes_sum<4>(vector.sum);
      if (lane_id() % 4 == 0) {
        record[kRecordMax] = vector.max;
        record[kRecordSum] = sum;
      }
#pragma unroll
      for (int i = 0; i < kOwnSpans; ++i) record[kRecordSpans + own_span(i)] = vector.span_sum[i];
#pragma unroll
      for (int i = 0; i < Fragment<kSize>::kParts; ++i) {
        record[kRecordOut + fragment_column(i, 0)] = out.part[i][2 * half];
        record[kRecordOut + fragment_column(i, 1)] = out.part[i][2 * half + 1];
      }
    }
  }

 private:
  static constexpr int kOwnSpans = kMaxSpans / 4;
  static_assert(kMaxSpans % 4 == 0 && kMaxSpans < kLanes, "spans are dealt out to lanes");

  struct Vector {
    int last_key;       // the causal limit
    const float* bias;  // for each span
    float max = -INFINITY;
    float sum = 0.f;
    float span_sum[kOwnSpans] = {};
  };

  // A lane holds four scores of each vector, j = 0 to 3.
  __device__ static float& element(Fragment<kTileKeys>& tile, int half, int j) {
    return tile.part[j / 2][2 * half + j % 2];
  }
  __device__ static int column(int j) { return fragment_column(j / 2, j % 2); }
  __device__ static bool holds(KeyRange keys, int first, int j) {
    return keys.begin <= first + column(j) && first + column(j) < keys.end;
  }
  __device__ static int own_span(int i) { return 4 * i + lane_id() % 4; }
  __device__ KeyRange span(int s) const {
    return {p_.span_edge(row_, s, 0), p_.span_edge(row_, s, 1)};
  }

  // Calls visit(span, its keys, half) for each bit of `spans`, which the whole warp agrees on.
  template <class Visit>
  __device__ void for_spans(unsigned spans, Visit visit) const {
#pragma unroll 1
    for (int s = 0; spans >> s; ++s) {
      if (!(spans >> s & 1)) continue;
      const KeyRange keys = span(s);
#pragma unroll
      for (int half = 0; half < 2; ++half) visit(s, keys, half);
    }
  }

  __device__ void raise_max(int half, float max) {
    Vector& vector = vectors_[half];
    const float keep = weight(vector.max, max);
    vector.max = max;
    vector.sum *= keep;
#pragma unroll
    for (int i = 0; i < kOwnSpans; ++i) vector.span_sum[i] *= keep;
#pragma unroll
    for (int i = 0; i < Fragment<kSize>::kParts; ++i) {
      out.part[i][2 * half] *= keep;
      out.part[i][2 * half + 1] *= keep;
    }
  }

  const Params& p_;
  const int row_;
  const KeyRange watched_;
  Vector vectors_[2];
};

}  // namespace lapa2
