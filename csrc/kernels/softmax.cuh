// From dot products to weights: the one place where a score changes, and the running softmax.
#pragma once

#include "tiling.cuh"

namespace lapa2 {

// exp(logit - max), and 0 when nothing is visible and both are -inf. Subtracting before any change
// of base keeps logits near -1e5 exact.
__device__ inline float weight(float logit, float max) {
  return fast_exp(logit - (max == -INFINITY ? 0.f : max));
}

// A lane holds four scores of each of its two vectors, j = 0 to 3.
__device__ inline float& score(Fragment<kTileKeys>& tile, int half, int j) {
  return tile.part[j / 2][2 * half + j % 2];
}
__device__ inline int score_column(int j) { return fragment_column(j / 2, j % 2); }

// Keys among which no span begins or ends, nor any vector's range. There each vector has one bias
// and one gain, so a weight is a multiply-add and an exponential.
struct Stretch {
  KeyRange keys;
  float offset[2];  // bias + ln(gain) - max, or -inf where the vector does not attend
  float sum[2];     // times the gain

  // Turns a whole tile's dot products into weights. False if the max must rise first.
  __device__ bool weigh(Fragment<kTileKeys>& tile, float scale) {
    float highest = -INFINITY;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      float& x = score(tile, e / 4, e % 4);
      x = x * scale + offset[e / 4];
      highest = fmaxf(highest, x);
    }
    if (__any_sync(kAllLanes, highest > kMaxSlack)) return false;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      float& x = score(tile, e / 4, e % 4);
      x = fast_exp(x);
      sum[e / 4] += x;
    }
    return true;
  }
};

// The online softmax of a lane's two vectors. The max is agreed within the quad; the sum stays with
// the lane until `store`. Lane s % 4 of a quad looks after span s.
//
// With span queries, a lane's two vectors are one: each takes the keys that the other leaves, and
// `store` merges them.
template <int kSize>
class RunningSoftmax {
 public:
  Fragment<kSize> out;

  __device__ RunningSoftmax(const Params& p, const Scope* scopes)
      : p_(p), scopes_(scopes + fragment_row(0)) {}

  // Turns any tile's dot products into weights, and rescales `out` to match them.
  __device__ void weigh(Fragment<kTileKeys>& tile, int first, unsigned live) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      float& x = score(tile, e / 4, e % 4);
      x *= p_.scale;
      if (p_.softcap != 0.f) x = p_.softcap * tanhf(x / p_.softcap);
    }
    unsigned for_span_q = 0;  // a bit for each column
    for_spans([&](int s, int half) {
      const KeyRange span = scope(half).spans[s];
      const float bias = scope(half).bias[s];
      const unsigned takes_span_q = half ? scope(half).takes_span_q[s] : 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const bool inside = span.holds(first + score_column(j));
        score(tile, half, j) += inside ? bias : 0.f;
        for_span_q |= inside ? takes_span_q << score_column(j) : 0;
      }
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const KeyRange keys = scope(half).keys;
      const unsigned own = live & (is_span_q(half) ? for_span_q : ~for_span_q);
      float max = totals_[half].max;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& x = score(tile, half, j);
        x = (own >> score_column(j) & 1) && keys.holds(first + score_column(j)) ? x : -INFINITY;
        max = fmaxf(max, x);
      }
      raise_max(half, lanes_max<4>(max));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& x = score(tile, half, j);
        x = weight(x, totals_[half].max);
        totals_[half].sum += x;
      }
    }
    for_spans([&](int s, int half) {
      const KeyRange span = scope(half).spans[s];
      float sum = 0.f;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sum += span.holds(first + score_column(j)) ? score(tile, half, j) : 0.f;
      }
      sum = lanes_sum<4>(sum);
#pragma unroll
      for (int i = 0; i < kOwnSpans; ++i) totals_[half].spans[i] += s == own_span(i) ? sum : 0.f;
    });
    if (!p_.gain.data) return;
    for_spans([&](int s, int half) {
      const KeyRange span = scope(half).spans[s];
      const float gain = scope(half).gain[s];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        score(tile, half, j) *= span.holds(first + score_column(j)) ? gain : 1.f;
      }
    });
  }

  // The longest stretch that starts at `first`. Call `add` with it before the next `weigh`.
  __device__ Stretch stretch_from(int first) const {
    Stretch stretch{{first, p_.keys}, {}, {}};
    const auto stop_at = [&](KeyRange range) {
      const int edge = range.begin > first ? range.begin : range.end;
      if (edge > first && edge < stretch.keys.end) stretch.keys.end = edge;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float bias = 0.f, span_queries = 0.f;
#pragma unroll
      for (int i = 0; i < kOwnSpans; ++i) {
        const KeyRange span = scope(half).spans[own_span(i)];
        stop_at(span);
        bias += span.holds(first) ? scope(half).bias[own_span(i)] : 0.f;
        span_queries += span.holds(first) && scope(half).takes_span_q[own_span(i)] ? 1.f : 0.f;
      }
      bias = lanes_sum<4>(bias);
      const bool is_own = (lanes_sum<4>(span_queries) > 0.f) == is_span_q(half);
      stop_at(scope(half).keys);
      const bool attends = is_own && scope(half).keys.holds(first) && bias != -INFINITY;
      const float gain = gain_at(half, first);
      if (!(gain >= kLeastStretchGain)) stretch.keys.end = first;
      stretch.offset[half] = attends ? bias + logf(gain) - totals_[half].max : -INFINITY;
    }
    stretch.keys.end = __reduce_min_sync(kAllLanes, stretch.keys.end);
    return stretch;
  }

  __device__ void add(const Stretch& stretch) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float gain = fmaxf(gain_at(half, stretch.keys.begin), kLeastStretchGain);
      const float own = stretch.sum[half] / gain, sum = lanes_sum<4>(own);
      totals_[half].sum += own;
#pragma unroll
      for (int i = 0; i < kOwnSpans; ++i) {
        if (scope(half).spans[own_span(i)].holds(stretch.keys.begin)) totals_[half].spans[i] += sum;
      }
    }
  }

  // Writes one record for each of the warp's first `vectors` vectors.
  __device__ void store(float* records, int vectors) {
    if (p_.span_q.data) merge_halves();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Totals& totals = totals_[half];
      float* record = records + fragment_row(half) * (kRecordOut + kSize);
      const float sum = lanes_sum<4>(totals.sum);
      if (fragment_row(half) >= vectors) continue;
      if (lane_id() % 4 == 0) {
        record[kRecordMax] = totals.max;
        record[kRecordSum] = sum;
      }
#pragma unroll
      for (int i = 0; i < kOwnSpans; ++i) record[kRecordSpans + own_span(i)] = totals.spans[i];
#pragma unroll
      for (int i = 0; i < Fragment<kSize>::kParts; ++i) {
        *reinterpret_cast<float2*>(record + kRecordOut + fragment_column(i, 0)) = {
            out.part[i][2 * half], out.part[i][2 * half + 1]};
      }
    }
  }

 private:
  static constexpr int kOwnSpans = kMaxSpans / 4;
  static_assert(kMaxSpans % 4 == 0, "spans are dealt out to the lanes of a quad");
  // A stretch takes the gain's logarithm, and divides its sums by the gain.
  static constexpr float kLeastStretchGain = 1.f / 256;

  struct Totals {
    float max = -INFINITY;
    float sum = 0.f;
    float spans[kOwnSpans] = {};
  };

  __device__ static int own_span(int i) { return 4 * i + lane_id() % 4; }
  __device__ const Scope& scope(int half) const { return scopes_[8 * half]; }
  __device__ bool is_span_q(int half) const { return half && p_.span_q.data; }

  __device__ float gain_at(int half, int key) const {
    float gain = 1.f;
#pragma unroll 1
    for (int s = 0; s < (p_.gain.data ? p_.span_count : 0); ++s) {
      gain *= scope(half).spans[s].holds(key) ? scope(half).gain[s] : 1.f;
    }
    return gain;
  }

  template <class Visit>
  __device__ void for_spans(Visit visit) const {
#pragma unroll 1
    for (int s = 0; s < p_.span_count; ++s) {
#pragma unroll
      for (int half = 0; half < 2; ++half) visit(s, half);
    }
  }

  __device__ void raise_max(int half, float max) {
    Totals& totals = totals_[half];
    const float keep = weight(totals.max, max);
    totals.max = max;
    totals.sum *= keep;
#pragma unroll
    for (int i = 0; i < kOwnSpans; ++i) totals.spans[i] *= keep;
#pragma unroll
    for (int i = 0; i < Fragment<kSize>::kParts; ++i) {
      out.part[i][2 * half] *= keep;
      out.part[i][2 * half + 1] *= keep;
    }
  }

  __device__ void merge_halves() {
    const float max = fmaxf(totals_[0].max, totals_[1].max);
    raise_max(0, max);
    raise_max(1, max);
    totals_[0].sum += totals_[1].sum;
#pragma unroll
    for (int i = 0; i < kOwnSpans; ++i) totals_[0].spans[i] += totals_[1].spans[i];
#pragma unroll
    for (int i = 0; i < Fragment<kSize>::kParts; ++i) {
      out.part[i][0] += out.part[i][2];
      out.part[i][1] += out.part[i][3];
    }
  }

  const Params& p_;
  const Scope* scopes_;  // from this lane's first vector on
  Totals totals_[2];
};

}  // namespace lapa2
