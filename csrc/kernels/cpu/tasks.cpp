// Compiled once for each instruction set, with LAPA2_ISA as the name of the result. The entries are
// flattened, so that no inline function is emitted here that the linker could give to another
// build.
#include "cpu/attention.h"
#include "cpu/linear.h"

namespace lapa2::cpu {
namespace {

[[gnu::flatten]] void attend(const Params& p, const Work& work, float* const* records) {
  visit_dtype(p.dtype, [&]<class T>(T) {
    Attention<T> task(p, work);
    task.run();
    task.store_records(records);
  });
}

[[gnu::flatten]] void multiply(const Linear& p, int begin, int end) {
  p.dtype == DType::kBFloat16 ? multiply_range<BFloat16>(p, begin, end)
                              : multiply_range<float>(p, begin, end);
}

}  // namespace

extern const Isa LAPA2_ISA{kIsaName, attend, multiply};

}  // namespace lapa2::cpu
