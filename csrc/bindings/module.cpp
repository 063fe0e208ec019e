// lapa2_ext._C. Importing it registers the op; its attributes describe the build.
#include <pybind11/pybind11.h>

#include "cpu/launch.h"

PYBIND11_MODULE(_C, module) {
  module.attr("max_spans") = lapa2::kMaxSpans;
  module.attr("max_head_size") = lapa2::kMaxHeadSize;
  module.attr("max_linear_rows") = lapa2::cpu::kMaxLinearRows;
  module.attr("compiler") = LAPA2_COMPILER;
  module.attr("cpu") = lapa2::cpu::isas().back().name;
#ifdef LAPA2_CUDA_ARCHITECTURES
  module.attr("cuda") = "nvcc " LAPA2_CUDA_VERSION " for " LAPA2_CUDA_ARCHITECTURES;
#else
  module.attr("cuda") = pybind11::none();
#endif
}
