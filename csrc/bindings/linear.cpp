// Registers torch.ops.lapa2_kernels.linear, for the decode loop on a CPU. It has no gradient.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "threads.h"

namespace {

using torch::stable::Tensor;

const float* floats(const Tensor& tensor) {
  STD_TORCH_CHECK(tensor.is_cpu() && tensor.scalar_type() == torch::headeronly::ScalarType::Float,
                  "linear takes float32 tensors on the CPU");
  STD_TORCH_CHECK(tensor.dim() > 0 && tensor.numel() > 0, "linear takes no empty tensor");
  return static_cast<const float*>(tensor.const_data_ptr());
}

Tensor linear(Tensor x, Tensor weight, std::optional<Tensor> bias) {
  lapa2::cpu::Linear p{};
  p.x = floats(x), p.weight = floats(weight), p.bias = bias ? floats(*bias) : nullptr;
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
  p.out = static_cast<float*>(out.mutable_data_ptr());
  lapa2::cpu::run_linear(p, lapa2::torch_threads());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lapa2_kernels, m) {
  m.def("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(lapa2_kernels, CPU, m) { m.impl("linear", TORCH_BOX(&linear)); }
