// What all the ops need of torch's tensors.
#pragma once

#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/Exception.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "params.h"

namespace lapa2 {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Optional = std::optional<Tensor>;

inline DType kernel_dtype(ScalarType type) {
  if (type == ScalarType::Half) return DType::kFloat16;
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  STD_TORCH_CHECK(type == ScalarType::Float, "the dtype must be float32, float16 or bfloat16");
  return DType::kFloat32;
}

// On the device of `like`. torch's `new_empty` would look its op up by name in every call.
inline Tensor empty(const Tensor& like, const std::vector<int64_t>& shape, DType dtype) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t i = shape.size(); i-- > 1;) {
    strides[i - 1] = strides[i] * std::max<int64_t>(shape[i], 1);
  }
  const int32_t type = dtype == DType::kFloat32   ? aoti_torch_dtype_float32()
                       : dtype == DType::kFloat16 ? aoti_torch_dtype_float16()
                                                  : aoti_torch_dtype_bfloat16();
  int32_t device = 0;
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device));
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), type,
                                                  device, like.get_device_index(), &handle));
  return Tensor(handle);
}

inline std::vector<int64_t> shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

}  // namespace lapa2
