// Compiled once for each instruction set, with LAPA2_ISA as the name of the result. The entries are
// flattened, so that no inline function is emitted here that the linker could give to another
// build. Under sanitizers that takes minutes, so those builds give such functions local symbols.
#include "cpu/attention.h"
#include "cpu/int8_linear.h"
#include "cpu/linear.h"

#if defined(LAPA2_SANITIZED) && !defined(__clang__)
#define LAPA2_ENTRY
#else
#define LAPA2_ENTRY [[gnu::flatten]]
#endif

namespace lapa2::cpu {
namespace {

LAPA2_ENTRY void attend(const Params& p, const Work& work, float* const* records) {
  visit_dtype(p.dtype, [&]<class T>(T) {
    Attention<T> task(p, work);
    task.run();
    task.store_records(records);
  });
}

LAPA2_ENTRY void multiply(const Linear& p, int begin, int end) {
  p.dtype == DType::kBFloat16 ? multiply_range<BFloat16>(p, begin, end)
                              : multiply_range<float>(p, begin, end);
}

LAPA2_ENTRY void quantize(const Int8Linear& p, int row) {
  visit_dtype(p.dtype, [&]<class T>(T) { quantize_row<T>(p, row); });
}

LAPA2_ENTRY void multiply_int8(const Int8Linear& p, int band, int panel) {
  visit_dtype(p.dtype, [&]<class T>(T) { multiply_panel<T>(p, band, panel); });
}

}  // namespace

extern const Isa LAPA2_ISA{kIsaName, kMultipliesPairs, attend, multiply, quantize, multiply_int8};

}  // namespace lapa2::cpu
