// The CPU's matrix products against float64.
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

// Each row's blocks differ widely in size, and hold whole multiples of their scale. So quantising
// them loses nothing, and the product must be exact but for float32's rounding.
template <class T>
void check_int8(DType dtype, int rows, int inputs, int outputs) {
  static std::mt19937 random;
  const auto byte = [] { return random() % 4 ? static_cast<int>(random() % 255) - 127 : -127; };
  const auto bias = random_values<T>(outputs);
  std::vector<T> x(rows * inputs), out(rows * outputs);
  for (int i = 0; i < rows * inputs; ++i) {
    const int input = i % inputs, power = (i / inputs + input / cpu::kBlockInputs) % 5 - 9;
    x[i] = narrow<T>(std::ldexp(input % cpu::kBlockInputs ? byte() : 127, power));
  }
  cpu::Int8Linear p{dtype, rows, inputs, outputs, x.data(), {}, bias.data(), out.data(), {}};
  std::vector<cpu::WeightBlock> weight(p.panels() * p.blocks());
  for (cpu::WeightBlock& block : weight) {
    for (auto& quads : block.values) {
      for (auto& quad : quads) std::generate_n(quad, 4, byte);
    }
    for (BFloat16& scale : block.scales) scale = narrow<BFloat16>((1 + random() % 99) / 1e4f);
  }
  std::vector<cpu::RowBlock> workspace(rows * p.blocks());
  p.weight = weight.data(), p.workspace = workspace.data();
  for_each_variant([&] {
    std::fill(out.begin(), out.end(), narrow<T>(NAN));
    cpu::run_int8_linear(p, {kThreads, on_new_threads}, isa);
    for (int i = 0; i < rows * outputs; ++i) {
      const int output = i % outputs;
      double sum = widen(bias[output]);
      for (int k = 0; k < inputs; ++k) {
        const cpu::WeightBlock& block = weight[output / 32 * p.blocks() + k / 32];
        const double w = block.values[k % 32 / 4][output % 32][k % 4];
        sum += w * widen(block.scales[output % 32]) * widen(x[i / outputs * inputs + k]);
      }
      CHECK(is_close(widen(out[i]), sum, 1e-4 + (sizeof(T) == 2 ? std::fabs(sum) / 256 : 0)));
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

TEST(int8_around_the_edges_of_blocks_panels_and_bands) {
  for (int inputs : {1, 31, 32, 33, 100}) {
    for (int outputs : {1, 32, 70}) check_int8<float>(DType::kFloat32, 3, inputs, outputs);
  }
  for (int rows : {1, 64, 65, 130}) check_int8<float>(DType::kFloat32, rows, 70, 40);
  check_int8<BFloat16>(DType::kBFloat16, 5, 70, 40);
  check_int8<Float16>(DType::kFloat16, 5, 70, 40);
}

int main(int argc, char** argv) { return run(argc, argv); }
