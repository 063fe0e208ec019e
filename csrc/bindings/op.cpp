// Registers torch.ops.lapa2_kernels.attend. It uses torch's stable ABI alone, so one build runs
// on every supported torch, with or without CUDA.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "call.h"
#include "threads.h"

namespace {

void run_on_cpu(lapa2::Call& call) {
  const auto threads = lapa2::torch_threads();
  const auto workspace = call.follow(lapa2::cpu::choose_plan(call.p, threads.count));
  lapa2::cpu::run_attention(call.p, threads);
}

}  // namespace

STABLE_TORCH_LIBRARY(lapa2_kernels, m) { m.def(lapa2::kSchema); }
STABLE_TORCH_LIBRARY_IMPL(lapa2_kernels, CPU, m) {
  m.impl("attend", TORCH_BOX(&lapa2::attend<run_on_cpu>));
}

#ifdef LAPA2_CUDA_ARCHITECTURES

namespace {

// Looked up at first use: linking to libtorch_cuda would break the import on a CPU-only torch.
void* current_stream(int device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    STD_TORCH_CHECK(symbol, "this torch does not expose its current CUDA stream");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return stream;
}

void enqueue_on_gpu(lapa2::Call& call) {
  const torch::stable::accelerator::DeviceGuard guard(call.device_index());
  call.launch_cuda(current_stream(call.device_index()));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(lapa2_kernels, CUDA, m) {
  m.impl("attend", TORCH_BOX(&lapa2::attend<enqueue_on_gpu>));
}

#endif
