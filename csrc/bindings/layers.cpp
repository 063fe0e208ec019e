// Registers the ops that stand in for a model's own layers on a CPU. They have no gradient.
// Each writes to its `out`, if it is given one.
#include <torch/csrc/stable/library.h>

#include <memory>
#include <tuple>
#include <vector>

#include "tensors.h"
#include "threads.h"

namespace {

using namespace lapa2;

constexpr int64_t kLimit = 1 << 30;

const void* data(const Tensor& tensor, ScalarType type) {
  STD_TORCH_CHECK(tensor.is_cpu() && tensor.scalar_type() == type,
                  "the tensors must be on the CPU, and have one dtype");
  STD_TORCH_CHECK(tensor.dim() > 0 && tensor.numel() > 0, "a tensor is empty");
  return tensor.const_data_ptr();
}

const void* vector_data(const Optional& vector, ScalarType type, int64_t size) {
  if (!vector) return nullptr;
  STD_TORCH_CHECK(vector->is_contiguous() && vector->numel() == size, "a vector does not fit");
  return data(*vector, type);
}

Tensor result(const Optional& out, const Tensor& x, const std::vector<int64_t>& shape) {
  if (!out) return empty(x, shape, kernel_dtype(x.scalar_type()));
  STD_TORCH_CHECK(out->is_contiguous() && shape_of(*out) == shape, "out does not fit");
  data(*out, x.scalar_type());
  return *out;
}

// Sets all that the two products share, and returns their result.
template <class Product>
Tensor prepare(Product& p, const Tensor& x, int64_t outputs, const Optional& bias,
               const Optional& given) {
  const ScalarType type = x.scalar_type();
  p.dtype = kernel_dtype(type), p.x = data(x, type), p.bias = vector_data(bias, type, outputs);
  std::vector<int64_t> shape = shape_of(x);
  const int64_t inputs = shape.back(), rows = x.numel() / inputs;
  STD_TORCH_CHECK(x.is_contiguous(), "x must be contiguous");
  STD_TORCH_CHECK(rows < kLimit && inputs < kLimit && 0 < outputs && outputs < kLimit,
                  "a shape is out of range");
  shape.back() = outputs;
  Tensor out = result(given, x, shape);
  p.rows = rows, p.inputs = inputs, p.outputs = outputs, p.out = out.mutable_data_ptr();
  return out;
}

Tensor linear(Tensor x, Tensor weight, Optional bias, Optional given) {
  STD_TORCH_CHECK(weight.dim() == 2 && (weight.stride(0) == 1 || weight.stride(1) == 1),
                  "weight must be a matrix with one stride of 1");
  cpu::Linear p{};
  Tensor out = prepare(p, x, weight.size(0), bias, given);
  STD_TORCH_CHECK(p.dtype != DType::kFloat16, "linear takes float32 or bfloat16");
  STD_TORCH_CHECK(weight.size(1) == p.inputs, "x does not fit the weight");
  STD_TORCH_CHECK(p.rows <= cpu::kMaxLinearRows, "x has too many rows");
  p.weight = data(weight, x.scalar_type());
  p.output_stride = weight.stride(0), p.input_stride = weight.stride(1);
  cpu::run_linear(p, torch_threads());
  return out;
}

Tensor int8_linear(Tensor x, Tensor blocks, int64_t outputs, Optional bias, Optional given) {
  cpu::Int8Linear p{};
  Tensor out = prepare(p, x, outputs, bias, given);
  STD_TORCH_CHECK(blocks.dim() == 3 && blocks.is_contiguous() && blocks.size(0) == p.panels() &&
                      blocks.size(1) == p.blocks() && blocks.size(2) == sizeof(cpu::WeightBlock),
                  "x does not fit the weight");
  p.weight = static_cast<const cpu::WeightBlock*>(data(blocks, ScalarType::Byte));
  const std::unique_ptr<cpu::RowBlock[]> workspace(new cpu::RowBlock[int64_t{p.rows} * p.blocks()]);
  p.workspace = workspace.get();
  cpu::run_int8_linear(p, torch_threads());
  return out;
}

Tensor rms_norm(Tensor x, Tensor weight, double epsilon, Optional given) {
  const ScalarType type = x.scalar_type();
  cpu::RmsNorm p{};
  p.dtype = kernel_dtype(type), p.x = data(x, type), p.epsilon = static_cast<float>(epsilon);
  STD_TORCH_CHECK(x.is_contiguous() && x.sizes().back() < kLimit, "x must be contiguous");
  p.size = x.sizes().back(), p.rows = x.numel() / p.size;
  p.weight = vector_data(weight, type, p.size);
  Tensor out = result(given, x, shape_of(x));
  p.out = out.mutable_data_ptr();
  cpu::run_rms_norm(p, torch_threads());
  return out;
}

Tensor rotated(const Tensor& x, const Tensor& cos, const Tensor& sin, const Optional& given) {
  const ScalarType type = x.scalar_type();
  STD_TORCH_CHECK(x.dim() == 4 && x.numel() < kLimit && x.stride(3) == 1 && x.size(3) % 2 == 0,
                  "q and k must be [rows, heads, tokens, an even size], with a last stride of 1");
  cpu::Rotary p{};
  p.dtype = kernel_dtype(type), p.x = {data(x, type), x.stride(0), x.stride(1), x.stride(2)};
  p.rows = x.size(0), p.heads = x.size(1), p.tokens = x.size(2), p.size = x.size(3);
  STD_TORCH_CHECK(cos.dim() == 3 && (cos.size(0) == 1 || cos.size(0) == p.rows) &&
                      cos.size(1) == p.tokens && cos.size(2) == p.size,
                  "cos must be [rows or 1, tokens, size]");
  p.cos = vector_data(cos, type, cos.numel()), p.sin = vector_data(sin, type, cos.numel());
  p.angle_row_stride = cos.size(0) == 1 ? 0 : p.tokens;
  Tensor out = result(given, x, shape_of(x));
  p.out = out.mutable_data_ptr();
  cpu::run_rotary(p, torch_threads());
  return out;
}

std::tuple<Tensor, Tensor> rotary(Tensor q, Tensor k, Tensor cos, Tensor sin, Optional q_out,
                                  Optional k_out) {
  return {rotated(q, cos, sin, q_out), rotated(k, cos, sin, k_out)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lapa2_kernels, m) {
  m.def("linear(Tensor x, Tensor weight, Tensor? bias, Tensor(a!)? out=None) -> Tensor");
  m.def(
      "int8_linear(Tensor x, Tensor blocks, int outputs, Tensor? bias, Tensor(a!)? out=None) -> "
      "Tensor");
  m.def("rms_norm(Tensor x, Tensor weight, float epsilon, Tensor(a!)? out=None) -> Tensor");
  m.def(
      "rotary(Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor(a!)? q_out=None, Tensor(b!)? "
      "k_out=None) -> (Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(lapa2_kernels, CPU, m) {
  m.impl("linear", TORCH_BOX(&linear));
  m.impl("int8_linear", TORCH_BOX(&int8_linear));
  m.impl("rms_norm", TORCH_BOX(&rms_norm));
  m.impl("rotary", TORCH_BOX(&rotary));
}
