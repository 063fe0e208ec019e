// The host's entry to the CUDA kernels. Both functions act on the current device, never wait for
// it, and throw std::runtime_error if CUDA refuses.
#pragma once

#include "params.h"

namespace lapa2 {

// The value for `p.plan` that fills the device. The call must have at least one vector.
Plan choose_plan(const Params& p);

// Enqueues the call on `stream`: one launch, and one more if it needs a merge.
void launch_attention(const Params& p, void* stream);

}  // namespace lapa2
