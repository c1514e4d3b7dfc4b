// The SGRU's pointwise steps, on one line. resrgat_fast/reference/sgru.py has the equations.
#pragma once

#include <cmath>

#include "dropout.h"
#include "segments.h"

// One task's `dropout(layer_norm([input; state] * sigmoid(gates)))`. `gates` may be null.
template <class T>
class GatedNorm {
 public:
  GatedNorm(const Args& args, const char* gain, const char* shift, uint32_t stream)
      : input_(args.matrix<const T>("input")),
        state_(args.matrix<const T>("state")),
        gain_(args.pointer<const T>(gain)),
        shift_(args.pointer<const T>(shift)),
        drop_(args, "dropout", stream),
        both_(2 * input_.cols),
        scratch_(4, both_) {}

  void forward(int64_t line, const T* gates, T* out) const {
    const auto [mean, rstd] = join(line, gates);
    const T *joined = scratch_[0], *gain = gain_, *shift = shift_;
    const Dropout<T> drop = drop_;
    const uint32_t key = drop.line_key(line);
    each<T>(both_, [&, mean = mean, rstd = rstd](auto at) LAMBDA {
      const Vec<T> normed = (at(joined) - mean) * rstd * at(gain) + at(shift);
      at.set(out, drop ? normed * drop.mask(key, at.column) : normed);
    });
  }

  // Adds to the gradients of the gain, the shift and `[input; state]`, and sets any `d_gates`.
  void backward(int64_t line, const T* gates, const T* grad, SharedSum<T>& d_gain,
                SharedSum<T>& d_shift, int task, T* d_both, T* d_gates) const {
    const Statistics found = join(line, gates);
    const T mean = found.mean, rstd = found.rstd;
    const T *joined = scratch_[0], *open = scratch_[1], *gain = gain_;
    T *d_normed = scratch_[2], *unused = scratch_[3];
    T* to_gain = d_gain ? d_gain.part(task)[0] : unused;
    T* to_shift = d_shift ? d_shift.part(task)[0] : unused;
    const Dropout<T> drop = drop_;
    const uint32_t key = drop.line_key(line);
    Vec<T> total{}, along{};
    each<T>(both_, [&](auto at) LAMBDA {
      const Vec<T> d_out = drop ? at(grad) * drop.mask(key, at.column) : at(grad);
      const Vec<T> normed = (at(joined) - mean) * rstd, d = d_out * at(gain);
      at.add(to_gain, d_out * normed), at.add(to_shift, d_out), at.set(d_normed, d);
      total += d, along += d * normed;
    });
    const T offset = sum(total) / both_, slope = sum(along) / both_ * rstd;
    each<T>(both_, [&](auto at) LAMBDA {
      const Vec<T> d = rstd * (at(d_normed) - offset - slope * (at(joined) - mean));
      if (gates && d_gates) at.set(d_gates, d * at(joined) * (1 - at(open)));
      at.add(d_both, gates ? d * at(open) : d);
    });
  }

 private:
  struct Statistics {
    T mean, rstd;
  };

  // Leaves the norm's input and the open gates in the scratch.
  Statistics join(int64_t line, const T* gates) const {
    T *joined = scratch_[0], *open = scratch_[1];
    const int64_t width = input_.cols;
    copy(joined, input_[line], width), copy(joined + width, state_[line], width);
    if (gates)
      each<T>(both_, [&](auto at) LAMBDA {
        const Vec<T> factor = vsigmoid(at(gates));
        at.set(open, factor), at.set(joined, at(joined) * factor);
      });
    const Moments<T> found = moments(joined, both_);
    return {found.mean, 1 / std::sqrt(found.variance + T(kNormEps))};
  }

  Matrix<const T> input_, state_;
  const T *gain_, *shift_;
  Dropout<T> drop_;
  int64_t both_;
  Scratch<T> scratch_;
};

// The mix of `input`, `state` and `tanh(update)` by `softmax(g_i, g_h, 0)`.
template <class T>
struct GatedMix {
  const T *input, *state, *gates, *update;
  int64_t width;

  void forward(T* out) const {
    each_column([&](auto at, const Terms& t) LAMBDA { at.set(out, t.mixed); });
  }

  // It sets all three. `d_both` is for `[input; state]`.
  void backward(const T* grad, T* d_both, T* d_gates, T* d_update) const {
    each_column([&](auto at, const Terms& t) LAMBDA {
      const Vec<T> d = at(grad), d_i = d * t.w_i, d_h = d * t.w_h;
      at.set(d_gates, d_i * (at(input) - t.mixed));
      at.set(d_gates + width, d_h * (at(state) - t.mixed));
      at.set(d_both, d_i), at.set(d_both + width, d_h);
      at.set(d_update, d * t.w_u * (1 - t.u * t.u));
    });
  }

  struct Terms {
    Vec<T> w_i, w_h, w_u, u, mixed;
  };

  template <class F>
  INLINE void each_column(F&& body) const {
    each<T>(width, [&](auto at) LAMBDA {
      const Vec<T> g_i = at(gates), g_h = at(gates + width);
      const Vec<T> peak = larger(larger(Vec<T>{}, g_i), g_h), u = vtanh(at(update));
      Vec<T> w_i = vexp(g_i - peak), w_h = vexp(g_h - peak), w_u = vexp(-peak);
      const Vec<T> inverse = 1 / (w_i + w_h + w_u);
      w_i *= inverse, w_h *= inverse, w_u *= inverse;
      body(at, Terms{w_i, w_h, w_u, u, w_i * at(input) + w_h * at(state) + w_u * u});
    });
  }
};

// Gives the two halves of `d_both` to the gradients that are wanted.
template <class T>
void give_halves(const T* d_both, int64_t line, Matrix<T> d_input, Matrix<T> d_state) {
  if (d_input) copy(d_input[line], d_both, d_input.cols);
  if (d_state) copy(d_state[line], d_both + d_state.cols, d_state.cols);
}
