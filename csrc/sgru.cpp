// The whole SGRU, a block of lines at a time. Only its gates and its update leave the cache.
// `gate_weight` and `gate_bias` are those of four gates, as in resrgat_fast/cpu/sgru.py.
#include "product.h"
#include "sgru_steps.h"

namespace {

constexpr int kBlock = 96;

template <class T>
struct Sgru {
  Matrix<const T> input, state, gate_weight, update_weight;
  Matrix<T> gates, update;
  int64_t width, both;
  int tasks;

  explicit Sgru(const Args& args)
      : input(args.matrix<const T>("input")),
        state(args.matrix<const T>("state")),
        gate_weight(args.matrix<const T>("gate_weight")),
        update_weight(args.matrix<const T>("update_weight")),
        gates(args.matrix<T>("gates")),
        update(args.matrix<T>("update")),
        width(input.cols),
        both(2 * width),
        tasks(tasks_for(input.rows * width * 16)) {}

  GatedMix<T> mix(int64_t line) const {
    return {input[line], state[line], gates[line] + both, update[line], width};
  }
};

template <class T>
struct Norms {
  GatedNorm<T> of_gates, of_update;

  explicit Norms(const Args& args)
      : of_gates(args, "gate_norm_weight", "gate_norm_bias", kGateStream),
        of_update(args, "update_norm_weight", "update_norm_bias", kUpdateStream) {}
};

template <class T>
void forward(const Args& args) {
  const Sgru<T> op(args);
  const auto out = args.matrix<T>("out");
  const T *gate_bias = args.pointer<const T>("gate_bias"),
          *update_bias = args.pointer<const T>("update_bias");
  const int64_t both = op.both;
  const Packed<T> to_gates(op.gate_weight.data, 1, 0, both, 1, 2 * both, both);
  const Packed<T> to_update(op.update_weight.data, 1, 0, both, 1, op.width, both);

  run_ranges(op.tasks, out.rows, [&](int, int64_t begin, int64_t end) {
    const Norms<T> norms(args);
    const Scratch<T> normed(kBlock, both, kUnset);
    for (; begin < end; begin += kBlock) {
      const int64_t count = std::min<int64_t>(kBlock, end - begin);
      auto linear = [&](const Packed<T>& weight, const T* bias, Matrix<T> to) {
        for (int64_t i = 0; i < count; ++i) copy(to[begin + i], bias, to.cols);
        product<T>({normed[0], normed.stride, 1}, weight[0], to[begin], to.cols, count, both,
                   to.cols, true);
      };
      for (int64_t i = 0; i < count; ++i) norms.of_gates.forward(begin + i, nullptr, normed[i]);
      linear(to_gates, gate_bias, op.gates);
      for (int64_t i = 0; i < count; ++i)
        norms.of_update.forward(begin + i, op.gates[begin + i], normed[i]);
      linear(to_update, update_bias, op.update);
      for (int64_t line = begin; line < begin + count; ++line) op.mix(line).forward(out[line]);
    }
  });
}

// The gradients of a norm's parameters, and of those of the linear map after it.
template <class T>
struct StageSums {
  Packed<T> weight;
  SharedSum<T> d_gain, d_shift, d_weight, d_bias;

  StageSums(const Args& args, const std::string& stage, Matrix<const T> of_map, int tasks)
      : weight(of_map.data, 1, 0, of_map.rows, of_map.cols, of_map.cols, 1),
        d_gain(args.into<T>(stage + "_norm_weight"), tasks),
        d_shift(args.into<T>(stage + "_norm_bias"), tasks),
        d_weight(args.into<T>(stage + "_weight"), tasks),
        d_bias(args.into<T>(stage + "_bias"), tasks) {}

  void merge() const { d_gain.merge(), d_shift.merge(), d_weight.merge(), d_bias.merge(); }
};

template <class T>
void backward(const Args& args) {
  const Sgru<T> op(args);
  const auto grad = args.matrix<const T>("grad");
  const auto d_input = args.into<T>("input"), d_state = args.into<T>("state");
  const int64_t both = op.both;
  StageSums<T> of_gates(args, "gate", op.gate_weight, op.tasks);
  StageSums<T> of_update(args, "update", op.update_weight, op.tasks);

  run_ranges(op.tasks, grad.rows, [&](int task, int64_t begin, int64_t end) {
    const Norms<T> norms(args);
    const Scratch<T> d_both(kBlock, both, kUnset), d_gates(kBlock, 2 * both, kUnset),
        d_update(kBlock, op.width, kUnset), normed(kBlock, both, kUnset);
    for (; begin < end; begin += kBlock) {
      const int64_t count = std::min<int64_t>(kBlock, end - begin);
      // Back through a linear map and its norm. `normed` holds the map's input, then its gradient.
      auto stage = [&](StageSums<T>& sums, const GatedNorm<T>& norm, const Scratch<T>& d_out,
                       int64_t size, bool gated) {
        auto gates = [&](int64_t i) { return gated ? op.gates[begin + i] : nullptr; };
        for (int64_t i = 0; sums.d_bias && i < count; ++i)
          add_to(sums.d_bias.part(task)[0], d_out[i], size);
        if (sums.d_weight) {
          for (int64_t i = 0; i < count; ++i) norm.forward(begin + i, gates(i), normed[i]);
          const Scratch<T>& total = sums.d_weight.part(task).recent;
          product<T>({d_out[0], 1, d_out.stride}, Right<T>::rows(normed[0], normed.stride),
                     total[0], total.stride, size, count, both, true);
        }
        product<T>({d_out[0], d_out.stride, 1}, sums.weight[0], normed[0], normed.stride, count,
                   size, both, false);
        for (int64_t i = 0; i < count; ++i)
          norm.backward(begin + i, gates(i), normed[i], sums.d_gain, sums.d_shift, task, d_both[i],
                        d_gates[i]);
      };
      for (int64_t i = 0; i < count; ++i)
        op.mix(begin + i).backward(grad[begin + i], d_both[i], d_gates[i] + both, d_update[i]);
      stage(of_update, norms.of_update, d_update, op.width, true);
      stage(of_gates, norms.of_gates, d_gates, 2 * both, false);
      for (int64_t i = 0; i < count; ++i) give_halves(d_both[i], begin + i, d_input, d_state);
    }
  });
  of_gates.merge(), of_update.merge();
}

const Export exports[] = {{"sgru_forward", forward<float>, forward<double>},
                          {"sgru_backward", backward<float>, backward<double>}};

}  // namespace
