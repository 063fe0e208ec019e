// Each PTX wrapper against the PTX ISA's description of it. Built for the emulator this tests the
// host model, and built for a GPU the instruction. Where both pass, they agree.
#include <cmath>

#include "host_floats.h"
#include "platform.cuh"
#include "target.h"

using namespace lapa2;
using namespace testing;

namespace {

struct Probe {
  uint32_t in[kLanes][8];
  uint32_t out[kLanes][8];
  float sums[kLanes][4];
};

Buffer<Probe> empty_probe() {
  Buffer<Probe> probe(1);
  probe[0] = {};
  return probe;
}

void run_warp(void (*kernel)(Probe*), const Buffer<Probe>& probe) {
  launch_on_target([&] {
    launch_kernel(kernel, dim3(1), kLanes, kLanes * 32, nullptr, on_target(probe.data()));
  });
}

// Two groups; odd lanes get zeros in the second.
__global__ void copy_kernel(Probe* probe) {
  const int lane = lane_id();
  uint32_t* own = reinterpret_cast<uint32_t*>(shared_memory()) + 8 * lane;
  copy_async(own, probe->in[lane], true);
  commit_copies();
  copy_async(own + 4, probe->in[lane] + 4, lane % 2 == 0);
  commit_copies();
  wait_for_copies<1>();
  for (int i = 0; i < 4; ++i) probe->out[lane][i] = own[i];
  wait_for_copies<0>();
  for (int i = 4; i < 8; ++i) probe->out[lane][i] = own[i];
}

// Element (r, c) of matrix m holds 64 m + 8 r + c. The rows lie in memory in reverse.
__global__ void matrices_kernel(Probe* probe) {
  const int lane = lane_id();
  uint16_t* row = reinterpret_cast<uint16_t*>(shared_memory()) + 16 * (kLanes - 1 - lane);
  for (int c = 0; c < 8; ++c) row[c] = static_cast<uint16_t>(8 * lane + c);
  __syncwarp();
  uint32_t plain[4], transposed[4];
  load_matrices(plain, row);
  load_matrices_transposed(transposed, row);
  for (int m = 0; m < 4; ++m) {
    probe->out[lane][m] = plain[m];
    probe->out[lane][4 + m] = transposed[m];
  }
}

template <class T>
__global__ void mma_kernel(Probe* probe) {
  const uint32_t* in = probe->in[lane_id()];
  const uint32_t a[4] = {in[0], in[1], in[2], in[3]};
  mma(T{}, probe->sums[lane_id()], a, in[4], in[5]);
}

template <class T>
__global__ void pack_kernel(Probe* probe) {
  const float* pair = probe->sums[lane_id()];
  probe->out[lane_id()][0] = pack(T{}, pair[0], pair[1]);
}

__global__ void scalars_kernel(Probe* probe) {
  float* own = probe->sums[lane_id()];
  const uint16_t bits = static_cast<uint16_t>(probe->in[lane_id()][0]);
  own[0] = fast_exp(own[0]), own[1] = unpack(Float16{bits}), own[2] = unpack(BFloat16{bits});
}

template <class T>
void check_mma() {
  const auto a = [](int row, int k) { return float((row * 5 + k * 3 + row * k) % 17 - 8); };
  const auto b = [](int k, int column) { return float((k * 7 + column * column * 2) % 13 - 6); };
  const Buffer<Probe> probe = empty_probe();
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane >> 2, thread = lane % 4;
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      const int k = thread * 2 + (i & 1) + (i < 4 ? 0 : 8);
      probe[0].in[lane][i / 2] |= uint32_t{narrow<T>(a(row, k)).bits} << 16 * (i & 1);
    }
    for (int i = 0; i < 4; ++i) {
      const int k = thread * 2 + (i & 1) + (i < 2 ? 0 : 8);
      probe[0].in[lane][4 + i / 2] |= uint32_t{narrow<T>(b(k, group)).bits} << 16 * (i & 1);
      probe[0].sums[lane][i] = 1000.f * i;
    }
  }
  run_warp(mma_kernel<T>, probe);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
      float expected = 1000.f * i;
      for (int k = 0; k < 16; ++k) expected += a(row, k) * b(k, column);
      CHECK(probe[0].sums[lane][i] == expected);
    }
  }
}

template <class T>
uint32_t packed(float low, float high) {
  const Buffer<Probe> probe = empty_probe();
  probe[0].sums[0][0] = low, probe[0].sums[0][1] = high;
  run_warp(pack_kernel<T>, probe);
  return probe[0].out[0][0];
}

}  // namespace

TEST(async_copies_land_and_fill_zeros) {
  const Buffer<Probe> probe = empty_probe();
  for (int i = 0; i < kLanes * 8; ++i) probe[0].in[i / 8][i % 8] = i + 1;
  run_warp(copy_kernel, probe);
  for (uint32_t i = 0; i < kLanes * 8; ++i) {
    CHECK(probe[0].out[i / 8][i % 8] == (i / 8 % 2 && i % 8 >= 4 ? 0 : i + 1));
  }
}

TEST(matrix_loads) {
  const Buffer<Probe> probe = empty_probe();
  run_warp(matrices_kernel, probe);
  for (uint32_t lane = 0; lane < kLanes; ++lane) {
    for (uint32_t m = 0; m < 4; ++m) {
      const uint32_t along = 64 * m + 8 * (lane / 4) + 2 * (lane % 4);
      const uint32_t down = 64 * m + 16 * (lane % 4) + lane / 4;
      CHECK(probe[0].out[lane][m] == (along | (along + 1) << 16));
      CHECK(probe[0].out[lane][4 + m] == (down | (down + 8) << 16));
    }
  }
}

TEST(tensor_core_products) {
  check_mma<Float16>();
  check_mma<BFloat16>();
}

TEST(packing_rounds_to_even) {
  CHECK(packed<Float16>(1.f, -2.f) == 0xc0003c00u);
  CHECK(packed<Float16>(1.f + 0x1p-11f, 1.f + 0x3p-11f) == 0x3c023c00u);
  CHECK(packed<Float16>(0x3p-25f, 65520.f) == 0x7c000002u);
  CHECK(packed<BFloat16>(1.f, -2.f) == 0xc0003f80u);
  CHECK(packed<BFloat16>(1.f + 0x1p-8f, 1.f + 0x3p-8f) == 0x3f823f80u);
}

TEST(exponentials_and_unpacking) {
  const Buffer<Probe> probe = empty_probe();
  for (int lane = 0; lane < kLanes; ++lane) probe[0].sums[lane][0] = 5.5f - 0.7f * lane;
  probe[0].sums[0][0] = -INFINITY, probe[0].in[0][0] = 0xc100;
  run_warp(scalars_kernel, probe);
  CHECK(probe[0].sums[0][0] == 0 && probe[0].sums[0][1] == -2.5f && probe[0].sums[0][2] == -8.f);
  for (int lane = 1; lane < kLanes; ++lane) {
    CHECK(is_close(probe[0].sums[lane][0] / std::exp(5.5 - 0.7 * lane), 1, 4e-6));
  }
}

int main(int argc, char** argv) { return run_on_target(argc, argv); }
