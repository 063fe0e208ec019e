// Llama's RMS norm and rotary encoding, each in one pass. They round where transformers does.
#pragma once

#include "cpu/launch.h"
#include "host_floats.h"

namespace lapa2::cpu {

template <class T>
float rounded(float x) {
  return widen(narrow<T>(x));
}

template <class T>
void normalize_row(const RmsNorm& p, int64_t row) {
  constexpr int kLanes = 16;  // sums of their own, which the compiler can keep in registers
  const T *x = static_cast<const T*>(p.x) + row * p.size, *weight = static_cast<const T*>(p.weight);
  float lanes[kLanes] = {}, sum = 0;
  const int whole = p.size / kLanes * kLanes;
  for (int i = 0; i < whole; i += kLanes) {
    for (int j = 0; j < kLanes; ++j) lanes[j] += widen(x[i + j]) * widen(x[i + j]);
  }
  for (int i = whole; i < p.size; ++i) sum += widen(x[i]) * widen(x[i]);
  for (const float lane : lanes) sum += lane;
  const float factor = 1 / std::sqrt(sum / p.size + p.epsilon);
  T* out = static_cast<T*>(p.out) + row * p.size;
  for (int i = 0; i < p.size; ++i) {
    out[i] = narrow<T>(widen(weight[i]) * rounded<T>(widen(x[i]) * factor));
  }
}

template <class T>
void rotate_token(const Rotary& p, int row, int token) {
  const int64_t angle = (row * p.angle_row_stride + token) * p.size;
  const T *cos = static_cast<const T*>(p.cos) + angle, *sin = static_cast<const T*>(p.sin) + angle;
  const int half = p.size / 2;
  for (int head = 0; head < p.heads; ++head) {
    const T* x = p.x.at<T>(row, head, token);
    T* out = static_cast<T*>(p.out) + ((int64_t{row} * p.heads + head) * p.tokens + token) * p.size;
    const auto turned = [&](int i, float partner) {
      return narrow<T>(rounded<T>(widen(x[i]) * widen(cos[i])) +
                       rounded<T>(partner * widen(sin[i])));
    };
    for (int i = 0; i < half; ++i) out[i] = turned(i, -widen(x[i + half]));
    for (int i = half; i < p.size; ++i) out[i] = turned(i, widen(x[i - half]));
  }
}

}  // namespace lapa2::cpu
