// out = x + W_out celu(W_x x + W_near near + W_far far + b) + b_out, a block of nodes at a time.
#include "product.h"
#include "segments.h"

namespace {

constexpr int kBlock = 96;

// One linear map of the MLP, with its weight packed for one direction.
template <class T>
struct Map {
  Map(const Args& args, const char* input, const char* name, bool backward)
      : in(args.matrix<const T>(input)), packed(pack(args.matrix<const T>(name), backward)) {}

  static Packed<T> pack(Matrix<const T> w, bool backward) {
    if (backward) return {w.data, w.present, 0, w.rows, w.cols, w.cols, 1};
    return {w.data, w.present, 0, w.cols, 1, w.rows, w.cols};
  }
  void add_product(int64_t begin, int64_t count, Matrix<T> out) const {
    product<T>({in[begin], in.cols, 1}, packed[0], out[begin], out.cols, count, in.cols, out.cols,
               true);
  }

  Matrix<const T> in;
  Packed<T> packed;
};

template <class T>
void forward(const Args& args) {
  const Map<T> x(args, "x", "weight_x", false), near(args, "near", "weight_near", false);
  const Map<T> far(args, "far", "weight_far", false), last(args, "hidden", "weight_out", false);
  const T *bias = args.pointer<const T>("bias"), *bias_out = args.pointer<const T>("bias_out");
  const auto hidden = args.matrix<T>("hidden"), out = args.matrix<T>("out");
  const bool maps_far = far.in && args["weight_far"].present, adds_far = far.in && !maps_far;
  const int64_t width = out.cols;
  run_ranges(tasks_for(out.rows * width * 4), out.rows, [&](int, int64_t begin, int64_t end) {
    for (; begin < end; begin += kBlock) {
      const int64_t count = std::min<int64_t>(kBlock, end - begin);
      for (int64_t i = begin; i < begin + count; ++i)
        each<T>(width, [&](auto at) LAMBDA {
          at.set(hidden[i], adds_far ? at(bias) + at(far.in[i]) : at(bias));
        });
      x.add_product(begin, count, hidden), near.add_product(begin, count, hidden);
      if (maps_far) far.add_product(begin, count, hidden);
      for (int64_t i = begin; i < begin + count; ++i)
        each<T>(width, [&](auto at) LAMBDA {
          const Vec<T> h = at(hidden[i]);
          at.set(hidden[i], h > 0 ? h : vexpm1(h)), at.set(out[i], at(bias_out));
        });
      // The residual comes last, so that a large one does not round each term of the product.
      last.add_product(begin, count, out);
      add_to(out[begin], x.in[begin], count * width);
    }
  });
}

template <class T>
struct BackwardMap : Map<T> {
  BackwardMap(const Args& args, const char* input, const char* name, int tasks)
      : Map<T>(args, input, name, true), d_weight(args.into<T>(name), tasks) {}

  // From `grad`, for a block of nodes: fills `d_in` unless it is null, and adds to the weight's.
  void pull(int task, int64_t begin, int64_t count, const Scratch<T>& grad, int64_t width, T* d_in,
            int64_t stride, const Scratch<T>& block) {
    const int64_t depth = this->in.cols;
    if (d_in)
      product<T>({grad[0], grad.stride, 1}, this->packed[0], d_in, stride, count, width, depth,
                 false);
    if (!d_weight) return;
    for (int64_t i = 0; i < count; ++i) copy(block[i], this->in[begin + i], depth);
    const Scratch<T>& total = d_weight.part(task).recent;
    product<T>({grad[0], 1, grad.stride}, Right<T>::rows(block[0], block.stride), total[0],
               total.stride, width, count, depth, true);
  }

  SharedSum<T> d_weight;
};

template <class T>
void backward(const Args& args) {
  const auto grad = args.matrix<const T>("grad");
  const int64_t width = grad.cols;
  const int tasks = tasks_for(grad.rows * width * 4);
  BackwardMap<T> x(args, "x", "weight_x", tasks), near(args, "near", "weight_near", tasks);
  BackwardMap<T> far(args, "far", "weight_far", tasks), last(args, "hidden", "weight_out", tasks);
  const auto d_x = args.into<T>("x"), d_near = args.into<T>("near"), d_far = args.into<T>("far");
  SharedSum<T> d_bias(args.into<T>("bias"), tasks), d_bias_out(args.into<T>("bias_out"), tasks);
  const bool maps_far = far.in && args["weight_far"].present;

  run_ranges(tasks, grad.rows, [&](int task, int64_t begin, int64_t end) {
    const Scratch<T> d_out(kBlock, width, kUnset), d_hidden(kBlock, width, kUnset);
    const Scratch<T> block(kBlock, std::max(width, far.in.cols));
    for (; begin < end; begin += kBlock) {
      const int64_t count = std::min<int64_t>(kBlock, end - begin);
      for (int64_t i = 0; i < count; ++i) {
        copy(d_out[i], grad[begin + i], width);
        if (d_bias_out) add_to(d_bias_out.part(task)[0], d_out[i], width);
      }
      last.pull(task, begin, count, d_out, width, d_hidden[0], d_hidden.stride, block);
      for (int64_t i = 0; i < count; ++i) {
        each<T>(width, [&](auto at) LAMBDA {
          const Vec<T> h = at(last.in[begin + i]), d = at(d_hidden[i]);
          at.set(d_hidden[i], h > 0 ? d : d * (h + 1));
        });
        if (d_bias) add_to(d_bias.part(task)[0], d_hidden[i], width);
        if (d_far && !maps_far) copy(d_far[begin + i], d_hidden[i], width);
      }
      auto pull = [&](BackwardMap<T>& map, Matrix<T> d_in) {
        map.pull(task, begin, count, d_hidden, width, d_in ? d_in[begin] : nullptr, d_in.cols,
                 block);
      };
      pull(x, d_x), pull(near, d_near);
      if (maps_far) pull(far, d_far);
      if (d_x) add_to(d_x[begin], grad[begin], count * width);
    }
  });
  for (auto* map : {&x, &near, &far, &last}) map->d_weight.merge();
  d_bias.merge(), d_bias_out.merge();
}

const Export exports[] = {{"node_update_forward", forward<float>, forward<double>},
                          {"node_update_backward", backward<float>, backward<double>}};

}  // namespace
