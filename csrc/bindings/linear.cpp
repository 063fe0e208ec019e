// Registers torch.ops.lapa2_kernels.linear, for the decode loop on a CPU. It has no gradient.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "threads.h"

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

const void* data(const Tensor& tensor, ScalarType type) {
  STD_TORCH_CHECK(tensor.is_cpu() && tensor.scalar_type() == type,
                  "linear takes tensors on the CPU, all float32 or all bfloat16");
  STD_TORCH_CHECK(tensor.dim() > 0 && tensor.numel() > 0, "linear takes no empty tensor");
  return tensor.const_data_ptr();
}

Tensor linear(Tensor x, Tensor weight, std::optional<Tensor> bias) {
  const bool is_narrow = x.scalar_type() == ScalarType::BFloat16;
  const ScalarType type = is_narrow ? ScalarType::BFloat16 : ScalarType::Float;
  lapa2::cpu::Linear p{};
  p.dtype = is_narrow ? lapa2::DType::kBFloat16 : lapa2::DType::kFloat32;
  p.x = data(x, type), p.weight = data(weight, type), p.bias = bias ? data(*bias, type) : nullptr;
  STD_TORCH_CHECK(weight.dim() == 2 && (weight.stride(0) == 1 || weight.stride(1) == 1),
                  "weight must be a matrix with one stride of 1");
  const int64_t outputs = weight.size(0), inputs = weight.size(1), rows = x.numel() / inputs;
  STD_TORCH_CHECK(x.is_contiguous() && x.sizes().back() == inputs, "x does not fit the weight");
  STD_TORCH_CHECK(!bias || (bias->is_contiguous() && bias->numel() == outputs),
                  "bias does not fit the weight");
  STD_TORCH_CHECK(rows <= lapa2::cpu::kMaxLinearRows && inputs < 1 << 30 && outputs < 1 << 30,
                  "a shape is out of range");

  std::vector<int64_t> shape(x.sizes().begin(), x.sizes().end());
  shape.back() = outputs;
  Tensor out = torch::stable::new_empty(x, shape);
  p.rows = rows, p.inputs = inputs, p.outputs = outputs;
  p.output_stride = weight.stride(0), p.input_stride = weight.stride(1);
  p.out = out.mutable_data_ptr();
  lapa2::cpu::run_linear(p, lapa2::torch_threads());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lapa2_kernels, m) {
  m.def("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(lapa2_kernels, CPU, m) { m.impl("linear", TORCH_BOX(&linear)); }
