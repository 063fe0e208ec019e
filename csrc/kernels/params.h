// The arguments of one biased-attention call. Plain data: no torch and no CUDA header.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define LAPA2_HOST_DEVICE __host__ __device__
#else
#define LAPA2_HOST_DEVICE
#endif

namespace lapa2 {

constexpr int kMaxSpans = 8;       // each lane of a quad sums two
constexpr int kMaxHeadSize = 256;  // a lane holds half as many output sums

enum class DType { kFloat32, kFloat16, kBFloat16 };

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Calls `visit` with a value of the element type.
template <class Visitor>
auto visit_dtype(DType dtype, Visitor&& visit) {
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  return visit(float{});
}

// A [rows, heads, positions, size] tensor. Strides count elements; the last one is 1.
struct View {
  const void* data;
  int64_t row_stride, head_stride, position_stride;

  template <class T>
  LAPA2_HOST_DEVICE const T* at(int row, int head, int position) const {
    return static_cast<const T*>(data) + row * row_stride + head * head_stride +
           position * position_stride;
  }
};

// A "vector" is one query of one head. The vectors that share a KV head are numbered
// head * queries + query, which is also their order in `out` and `share`.
struct Params {
  DType dtype;
  int rows, heads, kv_heads, queries, keys, size, span_count;
  float scale;
  float softcap;  // 0 for none

  View q, k, v;
  const int32_t* spans;  // [rows, span_count, 2]
  const float* bias;     // [rows, heads, queries, span_count]; a stride of 0 broadcasts
  int64_t bias_row_stride, bias_head_stride, bias_query_stride;
  const uint8_t* key_mask;  // [rows, keys], or null
  int64_t key_mask_row_stride;
  const int32_t* kv_len;  // [rows], or null
  const float* sinks;     // [heads], or null

  void* out;     // [rows, heads, queries, size], contiguous
  float* share;  // [rows, heads, queries, span_count], contiguous, or null

  int splits;        // parts into which each row's keys are cut
  float* workspace;  // workspace_floats(*this) of them; see plan.h

  LAPA2_HOST_DEVICE int group() const { return heads / kv_heads; }
  LAPA2_HOST_DEVICE int vectors_per_kv_head() const { return group() * queries; }
  LAPA2_HOST_DEVICE int64_t vectors() const { return int64_t{rows} * heads * queries; }
  LAPA2_HOST_DEVICE int64_t first_vector(int row, int kv_head) const {
    return (int64_t{row} * kv_heads + kv_head) * vectors_per_kv_head();
  }

  // Lengths and spans live on the device, where no host check sees them, so they are clamped.
  LAPA2_HOST_DEVICE int clamp_to_keys(int key) const {
    return key < 0 ? 0 : (key < keys ? key : keys);
  }
  LAPA2_HOST_DEVICE int length(int row) const { return kv_len ? clamp_to_keys(kv_len[row]) : keys; }
  LAPA2_HOST_DEVICE int span_edge(int row, int span, int side) const {
    return clamp_to_keys(spans[(int64_t{row} * span_count + span) * 2 + side]);
  }
  // One for each span. `vector` counts among its KV head's.
  LAPA2_HOST_DEVICE const float* span_biases(int row, int kv_head, int vector) const {
    return bias + row * bias_row_stride +
           (kv_head * group() + vector / queries) * bias_head_stride +
           vector % queries * bias_query_stride;
  }
};

}  // namespace lapa2
