#include "launch.h"

#include "decode.cuh"

namespace lapa2 {
namespace {

// Calls `visit` with the narrowest variant that holds the call's head size.
template <class Visitor>
auto visit_tiling(const Params& p, Visitor&& visit) {
  return visit_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    if (p.size <= 64) return visit(Tiling<T, 64>{});
    if (p.size <= 128) return visit(Tiling<T, 128>{});
    return visit(Tiling<T, kMaxHeadSize>{});
  });
}

template <class Tiles>
Prepared prepare(Tiles) {
  return prepare_kernel<decode_kernel<Tiles>>(Tiles::kThreads, Tiles::kSharedBytes);
}

template <class Tiles>
void launch(Tiles tiles, const Params& p, void* stream) {
  const bool early = prepare(tiles).can_wait;
  const dim3 grid(static_cast<unsigned>(block_count(p)));
  launch_kernel(decode_kernel<Tiles>, grid, Tiles::kThreads, Tiles::kSharedBytes, stream, p);
  if (!needs_merge(p)) return;
  launch_kernel(merge_kernel<typename Tiles::Element>, dim3(static_cast<unsigned>(p.vectors())),
                ceil_div(record_floats(p), kLanes) * kLanes, 0, stream, p, early);
}

}  // namespace

Plan choose_plan(const Params& p) {
  return plan_for(p, visit_tiling(p, [](auto tiles) { return prepare(tiles).resident_blocks; }));
}

void launch_attention(const Params& p, void* stream) {
  visit_tiling(p, [&](auto tiles) { launch(tiles, p, stream); });
}

}  // namespace lapa2
