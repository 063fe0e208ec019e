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

// Divides numbers from 0 to 2^31 - 1 by a multiplication and a shift (Granlund and Montgomery). A
// GPU has no integer division, and a short call would spend much of its time on the substitute.
class Divisor {
 public:
  Divisor(int value = 1) : value_(value) {
    while ((uint64_t{1} << shift_) < static_cast<uint64_t>(value)) ++shift_;
    factor_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  LAPA2_HOST_DEVICE int value() const { return value_; }
  LAPA2_HOST_DEVICE friend int operator/(int x, const Divisor& d) {
    const uint32_t n = x, high = static_cast<uint32_t>(uint64_t{n} * d.factor_ >> 32);
    return static_cast<int>((high + n) >> d.shift_);
  }
  LAPA2_HOST_DEVICE friend int operator%(int x, const Divisor& d) { return x - x / d * d.value_; }

 private:
  int value_;
  uint32_t factor_, shift_ = 0;
};

struct KeyRange {
  int begin, end;

  LAPA2_HOST_DEVICE bool empty() const { return end <= begin; }
  LAPA2_HOST_DEVICE bool holds(int key) const { return begin <= key && key < end; }
  LAPA2_HOST_DEVICE KeyRange within(KeyRange other) const {
    return {begin > other.begin ? begin : other.begin, end < other.end ? end : other.end};
  }
};

// Where a key lies in the cache. If that is not paged, each row is one block.
struct Slot {
  int block, offset;
};

// A [rows or blocks, heads, positions, size] tensor. Strides count elements; the last one is 1.
struct View {
  const void* data;
  int64_t row_stride, head_stride, position_stride;

  template <class T>
  LAPA2_HOST_DEVICE const T* at(int row, int head, int position) const {
    return static_cast<const T*>(data) + row * row_stride + head * head_stride +
           position * position_stride;
  }
};

// A "vector" is one query of one head. Vectors are numbered in the order of `out`.
struct Vector {
  int row, head, query;
};

// A [rows, heads, queries, span_count] tensor. A stride of 0 broadcasts; the last one is 1.
struct SpanNumbers {
  const float* data;
  int64_t row_stride, head_stride, query_stride;

  LAPA2_HOST_DEVICE float at(Vector x, int s) const {
    return data[x.row * row_stride + x.head * head_stride + x.query * query_stride + s];
  }
};

// A span whose share p is below `share` gets the further bias boost * min(ln(share / p), most).
struct Floor {
  float share, most, boost;
};

// Keys that `rows` consecutive rows read together, and their cut into blocks; see plan.h.
struct Part {
  KeyRange keys;
  int rows, vectors;  // the latter of one KV head
  Divisor tiles, splits;
  Divisor least_splits;  // the others serve only a long row
  int blocks;
};

struct Plan {
  Part shared, own;
  Part own_in_floors;          // a span is short, so its pass has no spare splits
  int records, floor_records;  // of one vector, in the first pass and in each later one
  Divisor floor_blocks;        // of each later pass
  Divisor queries, heads, kv_heads, group, block_size;
};

struct Params {
  DType dtype;
  int rows, heads, kv_heads, queries, size, span_count;
  int keys;  // the most that a row can hold
  float scale;
  float softcap;  // 0 for none
  int window;     // the most keys that a query sees, or 0 for all

  View q, k, v;
  const int32_t* spans;  // [rows, span_count, 2]
  SpanNumbers bias;
  SpanNumbers gain;  // multiplies a span's values, after the softmax; its data may be null
  View span_q;       // scores the keys of some spans in the place of q; its data may be null
  const uint8_t* span_q_mask;  // [rows, span_count]: which spans; null for all
  const uint8_t* key_mask;     // [rows, keys], or null
  uint32_t key_mask_row_stride;
  const int32_t *kv_start, *kv_len;  // [rows], or null
  const float* sinks;                // [heads], or null

  const int32_t* block_table;  // [rows, keys / block_size], or null
  uint32_t block_table_row_stride;
  int block_size, pool;  // a multiple of 16; the blocks of k and v

  // Each `shared_rows` consecutive rows agree in their first `shared_keys` keys, a multiple of 16.
  int shared_keys, shared_rows;

  // For the first spans, which must not overlap.
  int floor_count;
  const Floor* floors;  // [rows, queries, floor_count]

  // A gate is the product of its weights with the query's own value vector, RMS-normalised, and its
  // inputs. Each span's bias grows by the gates, times their gains.
  int gate_count, gate_input_count;
  const float* gate_weights;  // [heads, gate_count, size + gate_input_count]
  const float* gate_inputs;   // [rows, queries, gate_input_count]
  const float* gate_gains;    // [rows, queries, gate_count, span_count]

  void* out;     // [rows, heads, queries, size], contiguous
  float* share;  // [rows, heads, queries, span_count], contiguous, or null

  Plan plan;
  float* workspace;  // workspace_floats(*this) of them; see records.h

  LAPA2_HOST_DEVICE int group() const { return heads / kv_heads; }
  LAPA2_HOST_DEVICE int vectors_per_kv_head() const { return group() * queries; }
  LAPA2_HOST_DEVICE int64_t vectors() const { return int64_t{rows} * heads * queries; }
  LAPA2_HOST_DEVICE Vector vector(int number) const {
    const int head = number / plan.queries;
    return {head / plan.heads, head % plan.heads, number % plan.queries};
  }
  LAPA2_HOST_DEVICE int number(Vector x) const {
    return (x.row * heads + x.head) * queries + x.query;
  }
  LAPA2_HOST_DEVICE int64_t token(Vector x) const { return int64_t{x.row} * queries + x.query; }

  // Lengths, spans and block numbers live on the device, where no host check sees them. So
  // positions are clamped, and a block outside the pool holds no key.
  LAPA2_HOST_DEVICE int clamp_to_keys(int key) const {
    return key < 0 ? 0 : (key < keys ? key : keys);
  }
  LAPA2_HOST_DEVICE KeyRange span(int row, int s) const {
    const int32_t* edges = spans + (int64_t{row} * span_count + s) * 2;
    return {clamp_to_keys(edges[0]), clamp_to_keys(edges[1])};
  }
  // Its last key is the query's own.
  LAPA2_HOST_DEVICE KeyRange causal_range(Vector x) const {
    const int length = kv_len ? clamp_to_keys(kv_len[x.row]) : keys;
    const int begin = kv_start ? clamp_to_keys(kv_start[x.row]) : 0;
    const int end = length - queries + x.query + 1;
    return {window && end - window > begin ? end - window : begin, end};
  }
  // One instruction on a GPU, since no operand has a sign to extend.
  LAPA2_HOST_DEVICE static uint64_t entry(uint32_t row, uint32_t stride, uint32_t column) {
    return uint64_t{row} * stride + column;
  }
  LAPA2_HOST_DEVICE Slot slot(int row, int key) const {
    if (!block_table) return {row, key};
    return {block_table[entry(row, block_table_row_stride, key / plan.block_size)],
            key % plan.block_size};
  }
  LAPA2_HOST_DEVICE bool exists(Slot slot) const {
    return !block_table || static_cast<unsigned>(slot.block) < static_cast<unsigned>(pool);
  }
  LAPA2_HOST_DEVICE uint8_t unmasked(int row, int key) const {
    return key_mask ? key_mask[entry(row, key_mask_row_stride, key)] : 1;
  }

  LAPA2_HOST_DEVICE Floor floor_of(Vector x, int s) const {
    return floors[token(x) * floor_count + s];
  }
  LAPA2_HOST_DEVICE float span_gain(Vector x, int s) const {
    return gain.data ? gain.at(x, s) : 1.f;
  }
  LAPA2_HOST_DEVICE bool takes_span_q(int row, int s) const {
    return span_q.data && (!span_q_mask || span_q_mask[int64_t{row} * span_count + s]);
  }

  // Null if the query cannot see its own key. The gates then take it as 0.
  template <class T>
  LAPA2_HOST_DEVICE const T* own_value(Vector x) const {
    const KeyRange range = causal_range(x);
    if (range.empty() || !unmasked(x.row, range.end - 1)) return nullptr;
    const Slot own = slot(x.row, range.end - 1);
    return exists(own) ? v.at<T>(own.block, x.head / plan.group, own.offset) : nullptr;
  }
  LAPA2_HOST_DEVICE const float* weights_of_gate(Vector x, int gate) const {
    return gate_weights + (int64_t{x.head} * gate_count + gate) * (size + gate_input_count);
  }
  LAPA2_HOST_DEVICE float inputs_of_gate(Vector x, int gate) const {
    float sum = 0;
    for (int i = 0; i < gate_input_count; ++i) {
      sum += weights_of_gate(x, gate)[size + i] * gate_inputs[token(x) * gate_input_count + i];
    }
    return sum;
  }
  LAPA2_HOST_DEVICE float gain_of_gate(Vector x, int gate, int s) const {
    return gate_gains[(token(x) * gate_count + gate) * span_count + s];
  }
};

}  // namespace lapa2
