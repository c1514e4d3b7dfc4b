// The SGRU's pointwise stages. resrgat_fast/reference/sgru.py has the equations.
#include <cmath>

#include "dropout.h"
#include "segments.h"

namespace {

template <class T, bool Backward>
void gated_norm(const Args& args) {
  const auto input = args.matrix<const T>("input"), state = args.matrix<const T>("state");
  const auto gates = args.matrix<const T>("gates");
  const T *gain = args.pointer<const T>("weight"), *shift = args.pointer<const T>("bias");
  const Dropout<T> drop(args, "dropout", args.integer("stream"));
  const int64_t width = input.cols, both = 2 * width;
  const int tasks = tasks_for(input.rows * both * 2);
  auto output = [&](const char* name) { return Backward ? args.into<T>(name) : Matrix<T>{}; };
  const auto out = args.matrix<T>(Backward ? "grad" : "out");
  const auto d_input = output("input"), d_state = output("state");
  const auto d_gates = output("gates");
  auto earlier = [&](const char* name) {
    return Backward ? args.matrix<const T>(name) : Matrix<const T>{};
  };
  const auto earlier_input = earlier("earlier_input"), earlier_state = earlier("earlier_state");
  SharedSum<T> d_gain(output("weight"), tasks), d_shift(output("bias"), tasks);

  run_ranges(tasks, input.rows, [&](int task, int64_t begin, int64_t end) {
    const Scratch<T> scratch(4, both);
    T *joined = scratch[0], *open = scratch[1], *d_joined = scratch[2];
    for (int64_t line = begin; line < end; ++line) {
      copy(joined, input[line], width), copy(joined + width, state[line], width);
      if (const T* gate = gates[line]; gates)
        each<T>(both, [&](auto at) LAMBDA {
          const Vec<T> factor = vsigmoid(at(gate));
          at.set(open, factor), at.set(joined, at(joined) * factor);
        });
      const Moments<T> stats = moments(joined, both);
      const T mean = stats.mean, rstd = 1 / std::sqrt(stats.variance + T(kNormEps));
      const uint32_t key = drop.line_key(line);
      auto masked = [&](auto at, Vec<T> v)
                        LAMBDA { return drop ? v * drop.mask(key, at.column) : v; };
      T* row = out[line];
      if constexpr (!Backward) {
        each<T>(both, [&](auto at) LAMBDA {
          at.set(row, masked(at, (at(joined) - mean) * rstd * at(gain) + at(shift)));
        });
        continue;
      }

      T* to_gain = d_gain ? d_gain.part(task)[0] : scratch[3];
      T* to_shift = d_shift ? d_shift.part(task)[0] : scratch[3];
      Vec<T> total{}, along{};
      each<T>(both, [&](auto at) LAMBDA {
        const Vec<T> d_out = masked(at, at(row)), normed = (at(joined) - mean) * rstd;
        const Vec<T> d_normed = d_out * at(gain);
        at.add(to_gain, d_out * normed), at.add(to_shift, d_out), at.set(d_joined, d_normed);
        total += d_normed, along += d_normed * normed;
      });
      const T offset = sum(total) / both, slope = sum(along) / both * rstd;
      T* d_gate = d_gates ? d_gates[line] : scratch[3];
      each<T>(both, [&](auto at) LAMBDA {
        const Vec<T> d = rstd * (at(d_joined) - offset - slope * (at(joined) - mean));
        if (gates) at.set(d_gate, d * at(joined) * (1 - at(open)));
        at.set(d_joined, gates ? d * at(open) : d);
      });
      each<T>(width, [&](auto at) LAMBDA {
        if (d_input) at.set(d_input[line], at(earlier_input[line]) + at(d_joined));
        if (d_state) at.set(d_state[line], at(earlier_state[line]) + at(d_joined + width));
      });
    }
  });
  d_gain.merge(), d_shift.merge();
}

template <class T, bool Backward>
void gated_mix(const Args& args) {
  const auto input = args.matrix<const T>("input"), state = args.matrix<const T>("state");
  const auto gates = args.matrix<const T>("gates"), update = args.matrix<const T>("update");
  auto output = [&](const char* name) { return Backward ? args.into<T>(name) : Matrix<T>{}; };
  const auto out = args.matrix<T>(Backward ? "grad" : "out");
  const auto d_input = output("input"), d_state = output("state");
  const auto d_gates = output("gates"), d_update = output("update");
  const int64_t width = input.cols;

  run_ranges(tasks_for(input.rows * width * 4), input.rows, [&](int, int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      each<T>(width, [&](auto at) LAMBDA {
        const Vec<T> g_i = at(gates[line]), g_h = at(gates[line] + width);
        const Vec<T> peak = larger(larger(Vec<T>{}, g_i), g_h);
        Vec<T> w_i = vexp(g_i - peak), w_h = vexp(g_h - peak), w_u = vexp(-peak);
        const Vec<T> inverse = 1 / (w_i + w_h + w_u);
        w_i *= inverse, w_h *= inverse, w_u *= inverse;
        const Vec<T> i = at(input[line]), h = at(state[line]), u = vtanh(at(update[line]));
        const Vec<T> mixed = w_i * i + w_h * h + w_u * u;
        if constexpr (!Backward) return at.set(out[line], mixed);
        const Vec<T> d = at(out[line]);
        if (d_input) at.set(d_input[line], d * w_i);
        if (d_state) at.set(d_state[line], d * w_h);
        if (d_update) at.set(d_update[line], d * w_u * (1 - u * u));
        if (!d_gates) return;
        at.set(d_gates[line], d * w_i * (i - mixed));
        at.set(d_gates[line] + width, d * w_h * (h - mixed));
      });
    }
  });
}

const Export exports[] = {
    {"gated_norm_forward", gated_norm<float, false>, gated_norm<double, false>},
    {"gated_norm_backward", gated_norm<float, true>, gated_norm<double, true>},
    {"gated_mix_forward", gated_mix<float, false>, gated_mix<double, false>},
    {"gated_mix_backward", gated_mix<float, true>, gated_mix<double, true>}};

}  // namespace
