// From torch tensors to Params. Users get their messages from the checks in Python; those here
// keep the kernels within bounds whoever the caller is.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <tuple>

#include "launch.h"
#include "records.h"
#include "tensors.h"

namespace lapa2 {

constexpr char kSchema[] =
    "attend(Tensor q, Tensor k, Tensor v, Tensor spans, Tensor bias, Tensor? key_mask, "
    "Tensor? kv_len, Tensor? sinks, float scale, float softcap, bool return_share, "
    "Tensor? kv_start=None, Tensor? block_table=None, int shared_keys=0, int shared_rows=0, "
    "Tensor? floors=None, Tensor? gate_weights=None, Tensor? gate_inputs=None, "
    "Tensor? gate_gains=None, int window=0, Tensor? gain=None, Tensor? span_q=None, "
    "Tensor? span_q_mask=None, Tensor(a!)? out=None) "
    "-> (Tensor, Tensor)";

class Call {
 public:
  Params p{};

  explicit Call(const Tensor& q) : q_(q) {}

  static int extent(const Tensor& tensor, int dim) {
    STD_TORCH_CHECK(dim < tensor.dim() && tensor.size(dim) <= kLimit, "a shape is out of range");
    return static_cast<int>(tensor.size(dim));
  }

  static uint32_t row_stride(const Tensor& table) {
    STD_TORCH_CHECK(table.stride(0) <= UINT32_MAX, "the rows of a table lie too far apart");
    return static_cast<uint32_t>(table.stride(0));
  }

  template <class T>
  const T* checked(const char* name, const Tensor& tensor, ScalarType type,
                   std::initializer_list<int64_t> shape) const {
    const auto sizes = tensor.sizes();
    STD_TORCH_CHECK(std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end()), name,
                    " has the wrong shape");
    STD_TORCH_CHECK(tensor.scalar_type() == type, name, " has the wrong dtype");
    STD_TORCH_CHECK(tensor.device() == q_.device(), name, " is not on the device of q");
    STD_TORCH_CHECK(tensor.numel() == 0 || sizes.back() == 1 || tensor.strides().back() == 1, name,
                    " needs a last stride of 1");
    return static_cast<const T*>(tensor.const_data_ptr());
  }

  // Null if there is none.
  template <class T>
  const T* contiguous(const char* name, const Optional& tensor, ScalarType type,
                      std::initializer_list<int64_t> shape) const {
    if (!tensor) return nullptr;
    STD_TORCH_CHECK(tensor->is_contiguous(), name, " must be contiguous");
    return checked<T>(name, *tensor, type, shape);
  }

  View view(const char* name, const Tensor& tensor, int rows, int heads, int positions) const {
    return {checked<void>(name, tensor, q_.scalar_type(), {rows, heads, positions, p.size}),
            tensor.stride(0), tensor.stride(1), tensor.stride(2)};
  }

  void take_cache(const Tensor& k, const Tensor& v, const Optional& block_table) {
    p.pool = block_table ? extent(k, 0) : p.rows, p.block_size = p.keys = extent(k, 2);
    p.k = view("k", k, p.pool, p.kv_heads, p.block_size);
    p.v = view("v", v, p.pool, p.kv_heads, p.block_size);
    if (!block_table) return;
    const int64_t blocks = extent(*block_table, 1);
    STD_TORCH_CHECK(p.block_size > 0 && p.block_size % kTileKeys == 0, "the block size is wrong");
    STD_TORCH_CHECK(blocks * p.block_size <= kLimit, "the block table is too wide");
    p.keys = static_cast<int>(blocks * p.block_size);
    p.block_table =
        checked<int32_t>("block_table", *block_table, ScalarType::Int, {p.rows, blocks});
    p.block_table_row_stride = row_stride(*block_table);
  }

  SpanNumbers span_numbers(const char* name, const Tensor& tensor) const {
    const int64_t n = p.span_count, dim = tensor.dim();
    const auto shaped = [&](std::initializer_list<int64_t> shape) {
      return checked<float>(name, tensor, ScalarType::Float, shape);
    };
    const float* data = dim == 4
                            ? shaped({p.rows, p.heads, p.queries, n})
                            : (dim == 3 ? shaped({p.rows, p.queries, n}) : shaped({p.rows, n}));
    return {data, tensor.stride(0), dim == 4 ? tensor.stride(1) : 0,
            dim > 2 ? tensor.stride(dim - 2) : 0};
  }

  // What is left over from whole tiles is read by each row for itself.
  void share_prefix(int64_t keys, int64_t rows) {
    if (keys <= 0 || rows <= 1) return;
    STD_TORCH_CHECK(p.rows % rows == 0, "the rows do not form groups that share a prefix");
    p.shared_keys = tile_start(static_cast<int>(std::min<int64_t>(keys, p.keys)));
    p.shared_rows = static_cast<int>(rows);
  }

  void take_floors(const Tensor& floors) {
    p.floor_count = extent(floors, 2);
    STD_TORCH_CHECK(p.floor_count <= p.span_count, "there are more floors than spans");
    p.floors = contiguous<Floor>("floors", floors, ScalarType::Float,
                                 {p.rows, p.queries, p.floor_count, 3});
  }

  void take_gates(const Tensor& weights, const Optional& inputs, const Optional& gains) {
    STD_TORCH_CHECK(inputs && gains, "gate_weights need gate_inputs and gate_gains");
    p.gate_count = extent(weights, 1), p.gate_input_count = extent(*inputs, 2);
    p.gate_weights = contiguous<float>("gate_weights", weights, ScalarType::Float,
                                       {p.heads, p.gate_count, p.size + p.gate_input_count});
    p.gate_inputs = contiguous<float>("gate_inputs", inputs, ScalarType::Float,
                                      {p.rows, p.queries, p.gate_input_count});
    p.gate_gains = contiguous<float>("gate_gains", gains, ScalarType::Float,
                                     {p.rows, p.queries, p.gate_count, p.span_count});
  }

  int device_index() const { return q_.get_device_index(); }

  // Sets the plan and returns its workspace, which must outlive the launch. On a GPU, torch's
  // allocator hands freed memory only to later work on the same stream.
  [[nodiscard]] Optional follow(const Plan& plan) {
    p.plan = plan;
    STD_TORCH_CHECK(block_count(p) <= INT32_MAX, "there are too many queries");
    if (!needs_merge(p)) return std::nullopt;
    const Tensor workspace = empty(q_, {workspace_floats(p)}, DType::kFloat32);
    p.workspace = static_cast<float*>(workspace.mutable_data_ptr());
    return workspace;
  }

  void launch_cuda(void* stream) {
    const auto workspace = follow(choose_plan(p));
    launch_attention(p, stream);
  }

 private:
  static constexpr int64_t kLimit = 1 << 30;  // leaves 32-bit positions room to step past

  const Tensor& q_;
};

// The op of kSchema. Without `return_share`, its second result has no columns.
template <void (*kEnqueue)(Call&)>
std::tuple<Tensor, Tensor> attend(Tensor q, Tensor k, Tensor v, Tensor spans, Tensor bias,
                                  Optional key_mask, Optional kv_len, Optional sinks, double scale,
                                  double softcap, bool return_share, Optional kv_start,
                                  Optional block_table, int64_t shared_keys, int64_t shared_rows,
                                  Optional floors, Optional gate_weights, Optional gate_inputs,
                                  Optional gate_gains, int64_t window, Optional gain,
                                  Optional span_q, Optional span_q_mask, Optional given_out) {
  Call call(q);
  Params& p = call.p;
  p.dtype = kernel_dtype(q.scalar_type());
  p.rows = call.extent(q, 0), p.heads = call.extent(q, 1);
  p.queries = call.extent(q, 2), p.size = call.extent(q, 3);
  p.kv_heads = call.extent(k, 1), p.span_count = call.extent(spans, 1);
  p.scale = static_cast<float>(scale), p.softcap = static_cast<float>(softcap);
  STD_TORCH_CHECK(p.kv_heads > 0 && p.heads % p.kv_heads == 0, "heads do not form groups");
  STD_TORCH_CHECK(p.size > 0 && p.size <= kMaxHeadSize, "the head size is out of range");
  STD_TORCH_CHECK(p.span_count <= kMaxSpans, "there are too many spans");
  STD_TORCH_CHECK(q.numel() / p.size <= 1 << 29, "there are too many queries");

  p.q = call.view("q", q, p.rows, p.heads, p.queries);
  call.take_cache(k, v, block_table);
  p.spans = call.contiguous<int32_t>("spans", spans, ScalarType::Int, {p.rows, p.span_count, 2});
  p.bias = call.span_numbers("bias", bias);
  if (gain) p.gain = call.span_numbers("gain", *gain);
  if (span_q) p.span_q = call.view("span_q", *span_q, p.rows, p.heads, p.queries);
  p.span_q_mask = call.contiguous<uint8_t>("span_q_mask", span_q_mask, ScalarType::Bool,
                                           {p.rows, p.span_count});
  if (key_mask) {
    p.key_mask = call.checked<uint8_t>("key_mask", *key_mask, ScalarType::Bool, {p.rows, p.keys});
    p.key_mask_row_stride = call.row_stride(*key_mask);
  }
  p.kv_start = call.contiguous<int32_t>("kv_start", kv_start, ScalarType::Int, {p.rows});
  p.kv_len = call.contiguous<int32_t>("kv_len", kv_len, ScalarType::Int, {p.rows});
  p.sinks = call.contiguous<float>("sinks", sinks, ScalarType::Float, {p.heads});
  p.window = static_cast<int>(std::clamp<int64_t>(window, 0, p.keys));
  call.share_prefix(shared_keys, shared_rows);
  if (floors) call.take_floors(*floors);
  if (gate_weights) call.take_gates(*gate_weights, gate_inputs, gate_gains);

  const std::initializer_list<int64_t> shape = {p.rows, p.heads, p.queries, p.size};
  call.contiguous<void>("out", given_out, q.scalar_type(), shape);
  const Tensor out = given_out ? *given_out : empty(q, shape, p.dtype);
  const Tensor share =
      empty(q, {p.rows, p.heads, p.queries, return_share ? p.span_count : 0}, DType::kFloat32);
  p.out = out.mutable_data_ptr();
  p.share = return_share ? static_cast<float*>(share.mutable_data_ptr()) : nullptr;
  if (p.vectors() > 0) kEnqueue(call);
  return {out, share};
}

}  // namespace lapa2
