// The two matrix products of attention, on tiles in shared memory. 16-bit types use tensor cores.
// float32 uses plain multiply-adds, which keep its precision, and leaves the same fragments.
#pragma once

#include "tiling.cuh"

namespace lapa2 {

// queries * keys^T
template <class Tiles, class T>
__device__ inline Fragment<kTileKeys> multiply_keys(const T* queries, const T* keys) {
  const int lane = lane_id();
  // mma wants a's quarters column by column, and b's two halves for one 8-key part together.
  const T* query_row = queries + lane % 16 * Tiles::kPitch + lane / 16 * 8;
  const T* key_row = keys + (lane % 8 + lane / 16 * 8) * Tiles::kPitch + lane / 8 % 2 * 8;
  Fragment<kTileKeys> dots;
#pragma unroll
  for (int column = 0; column < Tiles::kSize; column += 16) {
    uint32_t a[4], b[4];
    load_matrices(a, query_row + column);
    load_matrices(b, key_row + column);
    mma(T{}, dots.part[0], a, b[0], b[1]);
    mma(T{}, dots.part[1], a, b[2], b[3]);
  }
  return dots;
}

template <class Tiles>
__device__ inline Fragment<kTileKeys> multiply_keys(const float* queries, const float* keys) {
  Fragment<kTileKeys> dots;
#pragma unroll 1
  for (int column = 0; column < Tiles::kSize; column += 4) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float4 q = *reinterpret_cast<const float4*>(
            queries + fragment_row(e / 2) * Tiles::kPitch + column);
        const float4 k = *reinterpret_cast<const float4*>(
            keys + fragment_column(i, e % 2) * Tiles::kPitch + column);
        dots.part[i][e] += q.x * k.x + q.y * k.y + q.z * k.z + q.w * k.w;
      }
    }
  }
  return dots;
}

// out += weights * values
template <class Tiles, int kSize, class T>
__device__ inline void add_values(Fragment<kSize>& out, const Fragment<kTileKeys>& weights,
                                  const T* values) {
  // Two result fragments side by side are laid out as one left operand: no lane exchange.
  const auto& w = weights.part;
  const uint32_t a[4] = {pack(T{}, w[0][0], w[0][1]), pack(T{}, w[0][2], w[0][3]),
                         pack(T{}, w[1][0], w[1][1]), pack(T{}, w[1][2], w[1][3])};
  const T* value_row = values + lane_id() % 16 * Tiles::kPitch + lane_id() / 16 * 8;
#pragma unroll
  for (int i = 0; i < kSize / 8; i += 2) {
    uint32_t b[4];
    load_matrices_transposed(b, value_row + 8 * i);
    mma(T{}, out.part[i], a, b[0], b[1]);
    mma(T{}, out.part[i + 1], a, b[2], b[3]);
  }
}

template <class Tiles, int kSize>
__device__ inline void add_values(Fragment<kSize>& out, const Fragment<kTileKeys>& weights,
                                  const float* values) {
  const auto& w = weights.part;
#pragma unroll 1
  for (int key = 0; key < kTileKeys; ++key) {
    // One lane of the quad holds this key's weights. An index into `w` would put it in memory.
    const int owner = lane_id() / 4 * 4 + key % 8 / 2;
    const auto weight_of = [&](int e) {
      const float own =
          key < 8 ? (key % 2 ? w[0][e + 1] : w[0][e]) : (key % 2 ? w[1][e + 1] : w[1][e]);
      return __shfl_sync(kAllLanes, own, owner);
    };
    const float upper = weight_of(0), lower = weight_of(2);
    const float* row = values + key * Tiles::kPitch + fragment_column(0, 0);
#pragma unroll
    for (int i = 0; i < kSize / 8; ++i) {
      const float2 v = *reinterpret_cast<const float2*>(row + 8 * i);
      out.part[i][0] += upper * v.x;
      out.part[i][1] += upper * v.y;
      out.part[i][2] += lower * v.x;
      out.part[i][3] += lower * v.y;
    }
  }
}

}  // namespace lapa2
