// From torch tensors to Params. Users get their messages from the checks in Python; those here
// keep the kernels within bounds whoever the caller is.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/Exception.h>

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <tuple>

#include "launch.h"
#include "plan.h"

namespace lapa2 {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

constexpr char kSchema[] =
    "attend(Tensor q, Tensor k, Tensor v, Tensor spans, Tensor bias, Tensor? key_mask, "
    "Tensor? kv_len, Tensor? sinks, float scale, float softcap, bool return_share) "
    "-> (Tensor, Tensor)";

class Call {
 public:
  Params p{};

  explicit Call(const Tensor& q) : q_(q) {}

  int extent(const Tensor& tensor, int dim) const {
    constexpr int64_t kLimit = 1 << 30;  // leaves the kernels' 32-bit positions room to step past
    STD_TORCH_CHECK(dim < tensor.dim() && tensor.size(dim) <= kLimit, "a shape is out of range");
    return static_cast<int>(tensor.size(dim));
  }

  const void* checked(const char* name, const Tensor& tensor, ScalarType type,
                      std::initializer_list<int64_t> shape) const {
    const auto sizes = tensor.sizes();
    STD_TORCH_CHECK(std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end()), name,
                    " has the wrong shape");
    STD_TORCH_CHECK(tensor.scalar_type() == type, name, " has the wrong dtype");
    STD_TORCH_CHECK(tensor.device() == q_.device(), name, " is not on the device of q");
    STD_TORCH_CHECK(tensor.numel() == 0 || sizes.back() == 1 || tensor.strides().back() == 1, name,
                    " needs a last stride of 1");
    return tensor.const_data_ptr();
  }

  View view(const char* name, const Tensor& tensor, int heads, int positions) const {
    return {checked(name, tensor, q_.scalar_type(), {p.rows, heads, positions, p.size}),
            tensor.stride(0), tensor.stride(1), tensor.stride(2)};
  }

  Tensor allocate(std::initializer_list<int64_t> shape, ScalarType type) const {
    return torch::stable::new_empty(q_, shape, type);
  }

  int device_index() const { return q_.get_device_index(); }

  // Sets the splits and returns their workspace, which must outlive the launch. On a GPU, torch's
  // allocator hands freed memory only to later work on the same stream.
  [[nodiscard]] std::optional<Tensor> split_into(int splits) {
    p.splits = splits;
    if (splits == 1) return std::nullopt;
    const Tensor workspace = allocate({workspace_floats(p)}, ScalarType::Float);
    p.workspace = static_cast<float*>(workspace.mutable_data_ptr());
    return workspace;
  }

  void launch_cuda(void* stream) {
    const auto workspace = split_into(choose_splits(p));
    launch_attention(p, stream);
  }

 private:
  const Tensor& q_;
};

inline DType kernel_dtype(ScalarType type) {
  if (type == ScalarType::Half) return DType::kFloat16;
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  STD_TORCH_CHECK(type == ScalarType::Float, "q must be float32, float16 or bfloat16");
  return DType::kFloat32;
}

// The op of kSchema. Without `return_share`, its second result has no columns.
template <void (*kEnqueue)(Call&)>
std::tuple<Tensor, Tensor> attend(Tensor q, Tensor k, Tensor v, Tensor spans, Tensor bias,
                                  std::optional<Tensor> key_mask, std::optional<Tensor> kv_len,
                                  std::optional<Tensor> sinks, double scale, double softcap,
                                  bool return_share) {
  Call call(q);
  Params& p = call.p;
  p.dtype = kernel_dtype(q.scalar_type());
  p.rows = call.extent(q, 0), p.heads = call.extent(q, 1);
  p.queries = call.extent(q, 2), p.size = call.extent(q, 3);
  p.kv_heads = call.extent(k, 1), p.keys = call.extent(k, 2);
  p.span_count = call.extent(spans, 1);
  p.scale = static_cast<float>(scale), p.softcap = static_cast<float>(softcap);
  STD_TORCH_CHECK(p.kv_heads > 0 && p.heads % p.kv_heads == 0, "heads do not form groups");
  STD_TORCH_CHECK(p.size > 0 && p.size <= kMaxHeadSize, "the head size is out of range");
  STD_TORCH_CHECK(p.span_count <= kMaxSpans, "there are too many spans");
  STD_TORCH_CHECK(p.vectors() <= 1 << 30, "there are too many queries");

  p.q = call.view("q", q, p.heads, p.queries);
  p.k = call.view("k", k, p.kv_heads, p.keys);
  p.v = call.view("v", v, p.kv_heads, p.keys);
  STD_TORCH_CHECK(spans.is_contiguous(), "spans must be contiguous");
  p.spans = static_cast<const int32_t*>(
      call.checked("spans", spans, ScalarType::Int, {p.rows, p.span_count, 2}));
  p.bias = static_cast<const float*>(
      call.checked("bias", bias, ScalarType::Float, {p.rows, p.heads, p.queries, p.span_count}));
  p.bias_row_stride = bias.stride(0), p.bias_head_stride = bias.stride(1);
  p.bias_query_stride = bias.stride(2);
  if (key_mask) {
    p.key_mask = static_cast<const uint8_t*>(
        call.checked("key_mask", *key_mask, ScalarType::Bool, {p.rows, p.keys}));
    p.key_mask_row_stride = key_mask->stride(0);
  }
  if (kv_len) {
    p.kv_len =
        static_cast<const int32_t*>(call.checked("kv_len", *kv_len, ScalarType::Int, {p.rows}));
  }
  if (sinks) {
    p.sinks =
        static_cast<const float*>(call.checked("sinks", *sinks, ScalarType::Float, {p.heads}));
  }

  const Tensor out = call.allocate({p.rows, p.heads, p.queries, p.size}, q.scalar_type());
  const Tensor share = call.allocate({p.rows, p.heads, p.queries, return_share ? p.span_count : 0},
                                     ScalarType::Float);
  p.out = out.mutable_data_ptr();
  p.share = return_share ? static_cast<float*>(share.mutable_data_ptr()) : nullptr;
  if (p.vectors() > 0) kEnqueue(call);
  return {out, share};
}

}  // namespace lapa2
