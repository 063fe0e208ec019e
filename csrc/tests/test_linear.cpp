// The CPU's thin matrix product against float64.
#include <algorithm>
#include <random>

#include "host_floats.h"
#include "kernel.h"

using namespace lapa2;
using namespace testing;
using cpu::Linear;

namespace {

template <class T>
std::vector<T> random_values(size_t count) {
  static std::mt19937 random;
  std::normal_distribution<float> normal;
  std::vector<T> values(count);
  for (T& value : values) value = narrow<T>(normal(random));
  return values;
}

template <class T>
float element(const void* data, int64_t i) {
  return widen(static_cast<const T*>(data)[i]);
}

template <class T>
std::vector<T> multiply(Linear p) {
  std::vector<T> out(p.rows * p.outputs, narrow<T>(NAN));
  p.out = out.data();
  cpu::run_linear(p, {kThreads, on_new_threads}, isa);
  return out;
}

// Visits the product in both dtypes and layouts. The weight is a window of a wider matrix that is
// full of NaN, and ends where its memory ends.
template <class Visit>
void for_each_product(int rows, int inputs, int outputs, Visit visit) {
  const auto in_dtype = [&]<class T>(T, DType dtype) {
    const auto x = random_values<T>(rows * inputs), bias = random_values<T>(outputs);
    for (const bool transposed : {false, true}) {
      const int width = transposed ? outputs : inputs, stride = width + 3;
      auto weight = random_values<T>((transposed ? inputs : outputs) * stride - 3);
      for (size_t i = 0; i < weight.size(); ++i) {
        if (static_cast<int>(i % stride) >= width) weight[i] = narrow<T>(NAN);
      }
      Linear p{dtype, rows, inputs, outputs, x.data(), weight.data(), stride, 1, bias.data(), {}};
      if (transposed) std::swap(p.output_stride, p.input_stride);
      if (rows % 2) p.bias = nullptr;
      for_each_variant([&] { visit(T{}, p); });
    }
  };
  in_dtype(float{}, DType::kFloat32);
  in_dtype(BFloat16{}, DType::kBFloat16);
}

void check(int rows, int inputs, int outputs) {
  for_each_product(rows, inputs, outputs, [&]<class T>(T, const Linear& p) {
    const std::vector<T> out = multiply<T>(p);
    for (int row = 0; row < rows; ++row) {
      for (int output = 0; output < outputs; ++output) {
        double sum = p.bias ? element<T>(p.bias, output) : 0;
        for (int i = 0; i < inputs; ++i) {
          sum += element<T>(p.x, row * inputs + i) *
                 element<T>(p.weight, output * p.output_stride + i * p.input_stride);
        }
        const double rounding = sizeof(T) == 2 ? std::fabs(sum) / 256 : 0;
        CHECK(is_close(widen(out[row * outputs + output]), sum, 1e-4 + rounding));
      }
    }
  });
}

}  // namespace

TEST(every_number_of_rows) {
  for (int rows = 1; rows <= lapa2::cpu::kMaxLinearRows; ++rows) check(rows, 45, 21);
}

TEST(sizes_around_tile_edges) {
  for (int inputs : {1, 7, 8, 16, 17, 33, 64, 65, 130}) {
    for (int outputs : {1, 3, 4, 15, 16, 17, 50, 64, 65}) check(4, inputs, outputs);
  }
}

TEST(several_threads) { check(7, 20, 7001); }

TEST(a_row_has_the_same_bits_alone_and_in_a_batch) {
  for_each_product(20, 150, 40, []<class T>(T, Linear p) {
    const std::vector<T> batch = multiply<T>(p);
    p.x = static_cast<const T*>(p.x) + 13 * p.inputs, p.rows = 1;
    const std::vector<T> alone = multiply<T>(p);
    CHECK(std::memcmp(alone.data(), &batch[13 * p.outputs], p.outputs * sizeof(T)) == 0);
  });
}

int main(int argc, char** argv) { return run(argc, argv); }
