// What a block knows of its vectors. Under a shared prefix they come from several rows, so each has
// a range and spans of its own.
#pragma once

#include "tiling.cuh"

namespace lapa2 {

// The hull of the keys that the block's vectors attend to. Each warp works it out for itself.
__device__ inline KeyRange keys_of_block(const Params& p, const Work& work) {
  KeyRange own{};
  if (lane_id() < work.vectors) own = work.keys_of(p, work.vector(p, lane_id()));
  return {__reduce_min_sync(kAllLanes, own.empty() ? p.keys : own.begin),
          __reduce_max_sync(kAllLanes, own.empty() ? 0 : own.end)};
}

// What the gates add to span s. The kMaxSpans lanes of a vector share the products.
template <class T>
__device__ inline float gated_bias(const Params& p, Vector x, int s) {
  const T* value = p.own_value<T>(x);
  float bias = 0.f;
#pragma unroll 1
  for (int gate = 0; gate < p.gate_count; ++gate) {
    const float* weights = p.weights_of_gate(x, gate);
    float product = 0.f, squares = 0.f;
#pragma unroll 8
    for (int column = s; column < (value ? p.size : 0); column += kMaxSpans) {
      const float element = unpack(value[column]);
      product += element * weights[column];
      squares += element * element;
    }
    const float norm = rsqrtf(lanes_sum<kMaxSpans>(squares) / p.size + kGateEpsilon);
    product = lanes_sum<kMaxSpans>(product) * norm + p.inputs_of_gate(x, gate);
    if (s < p.span_count) bias += product * p.gain_of_gate(x, gate, s);
  }
  return bias;
}

// Fills the query tile and the scopes. A thread takes one span of one vector. A row of the tile
// that holds no vector gets zeros, and attends to nothing.
template <class Tiles, class T>
__device__ inline void load_vectors(T* tile, Scope* scopes, const Params& p, const Work& work) {
#pragma unroll 1
  for (int t = static_cast<int>(threadIdx.x); t < kTileVectors * kMaxSpans; t += Tiles::kThreads) {
    const int i = t / kMaxSpans, s = t % kMaxSpans;
    const bool is_span_q = i >= vectors_per_tile(p);
    const int own = is_span_q ? i - kTileVectors / 2 : i;
    const bool is_vector = own < work.vectors, is_span = is_vector && s < p.span_count;
    const Vector x = work.vector(p, is_vector ? own : 0);
    const T* query = (is_span_q ? p.span_q : p.q).template at<T>(x.row, x.head, x.query);
    T elements[Tiles::kSize / kMaxSpans];  // so that all the loads are in flight at once
#pragma unroll
    for (int j = 0; j < Tiles::kSize / kMaxSpans; ++j) {
      const int column = j * kMaxSpans + s;
      elements[j] = is_vector && column < p.size ? query[column] : T{};
    }
    const KeyRange keys = is_vector ? work.keys_of(p, x) : KeyRange{};
    const KeyRange span = is_span ? p.span(x.row, s) : KeyRange{};
    float bias = is_span ? p.bias.at(x, s) : 0.f;
    const float gain = is_span ? p.span_gain(x, s) : 1.f;
    const bool takes_span_q = is_span && p.takes_span_q(x.row, s);
    if (p.gate_count) bias += gated_bias<T>(p, x, s);

#pragma unroll
    for (int j = 0; j < Tiles::kSize / kMaxSpans; ++j) {
      tile[i * Tiles::kPitch + j * kMaxSpans + s] = elements[j];
    }
    if (s == 0) scopes[i].keys = keys;
    scopes[i].spans[s] = span;
    scopes[i].bias[s] = bias;
    scopes[i].gain[s] = gain;
    scopes[i].takes_span_q[s] = takes_span_q;
  }
}

}  // namespace lapa2
