// The SGRU's pointwise steps as kernels of their own, for a unit whose modules must be called.
#include "sgru_steps.h"

namespace {

template <class T, bool Backward>
void gated_norm(const Args& args) {
  const auto input = args.matrix<const T>("input"), gates = args.matrix<const T>("gates");
  const auto out = args.matrix<T>(Backward ? "grad" : "out"), d_gates = args.into<T>("gates");
  const auto d_input = args.into<T>("input"), d_state = args.into<T>("state");
  const int tasks = tasks_for(input.rows * input.cols * 4);
  SharedSum<T> d_gain(args.into<T>("weight"), tasks), d_shift(args.into<T>("bias"), tasks);
  run_ranges(tasks, input.rows, [&](int task, int64_t begin, int64_t end) {
    const GatedNorm<T> norm(args, "weight", "bias", args.integer("stream"));
    const Scratch<T> d_both(1, out.cols);
    for (int64_t line = begin; line < end; ++line) {
      if constexpr (Backward) {
        zero(d_both[0], out.cols);
        norm.backward(line, gates[line], out[line], d_gain, d_shift, task, d_both[0],
                      d_gates[line]);
        give_halves(d_both[0], line, d_input, d_state);
      } else {
        norm.forward(line, gates[line], out[line]);
      }
    }
  });
  d_gain.merge(), d_shift.merge();
}

template <class T, bool Backward>
void gated_mix(const Args& args) {
  const auto input = args.matrix<const T>("input"), state = args.matrix<const T>("state");
  const auto gates = args.matrix<const T>("gates"), update = args.matrix<const T>("update");
  const auto out = args.matrix<T>(Backward ? "grad" : "out");
  const auto d_input = args.into<T>("input"), d_state = args.into<T>("state");
  const auto d_gates = args.into<T>("gates"), d_update = args.into<T>("update");
  run_ranges(
      tasks_for(input.rows * input.cols * 4), input.rows, [&](int, int64_t begin, int64_t end) {
        const Scratch<T> scratch(2, gates.cols);
        T *d_both = scratch[0], *unused = scratch[1];
        for (int64_t line = begin; line < end; ++line) {
          const GatedMix<T> mix{input[line], state[line], gates[line], update[line], input.cols};
          if constexpr (Backward) {
            mix.backward(out[line], d_both, d_gates ? d_gates[line] : unused,
                         d_update ? d_update[line] : unused);
            give_halves(d_both, line, d_input, d_state);
          } else {
            mix.forward(out[line]);
          }
        }
      });
}

const Export exports[] = {
    {"gated_norm_forward", gated_norm<float, false>, gated_norm<double, false>},
    {"gated_norm_backward", gated_norm<float, true>, gated_norm<double, true>},
    {"gated_mix_forward", gated_mix<float, false>, gated_mix<double, false>},
    {"gated_mix_backward", gated_mix<float, true>, gated_mix<double, true>}};

}  // namespace
