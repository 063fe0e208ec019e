// The CUDA op's own argument handling and launch, on CPU tensors and through the emulator.
#include <torch/csrc/stable/library.h>

#include "call.h"

namespace {

void enqueue(lapa2::Call& call) { call.launch_cuda(nullptr); }

}  // namespace

STABLE_TORCH_LIBRARY(lapa2_emulated, m) { m.def(lapa2::kSchema); }
STABLE_TORCH_LIBRARY_IMPL(lapa2_emulated, CPU, m) {
  m.impl("attend", TORCH_BOX(&lapa2::attend<enqueue>));
}
