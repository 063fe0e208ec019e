// Registers torch.ops.lapa2_kernels.attend. It uses torch's stable ABI alone, so one build runs
// on every supported torch, with or without CUDA.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "call.h"
#include "cpu/launch.h"

namespace {

// torch's own threads, so that torch.set_num_threads holds and two pools never compete.
void on_torch_threads(int n, const std::function<void()>& work) {
  torch::stable::parallel_for(0, n, 1, [&](int64_t, int64_t) { work(); });
}

void run_on_cpu(lapa2::Call& call) {
  const int threads = static_cast<int>(torch::stable::get_num_threads());
  const auto workspace = call.split_into(lapa2::cpu::choose_splits(call.p, threads));
  lapa2::cpu::run_attention(call.p, {threads, on_torch_threads});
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
