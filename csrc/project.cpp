// Up to four linear maps of one input. Backward reads each block of x once, and sums its gradient
// in cache.
#include "product.h"
#include "segments.h"

namespace {

constexpr int kBlock = 96;

template <class T>
std::vector<Matrix<T>> parts_of(const Args& args) {
  constexpr std::array names{"first", "second", "third", "fourth"};
  std::vector<Matrix<T>> parts;
  for (int k = 0; k < args.integer("count"); ++k) parts.push_back(args.matrix<T>(names.at(k)));
  return parts;
}

template <class T>
void forward(const Args& args) {
  const auto x = args.matrix<const T>("x"), weight = args.matrix<const T>("weight");
  const T* bias = args.pointer<const T>("bias");
  const auto outs = parts_of<T>(args);
  const int parts = outs.size();
  const int64_t depth = x.cols, width = weight.rows / parts;
  const Packed<T> packed(weight.data, parts, width * depth, depth, 1, width, depth);
  run_ranges(tasks_for(x.rows * width * 4), x.rows, [&](int, int64_t begin, int64_t end) {
    for (; begin < end; begin += kBlock) {
      const int64_t count = std::min<int64_t>(kBlock, end - begin);
      for (int k = 0; k < parts; ++k) {
        for (int64_t i = 0; bias && i < count; ++i)
          copy(outs[k][begin + i], bias + k * width, width);
        product<T>({x[begin], depth, 1}, packed[k], outs[k][begin], width, count, depth, width,
                   bias);
      }
    }
  });
}

template <class T>
void backward(const Args& args) {
  const auto x = args.matrix<const T>("x"), weight = args.matrix<const T>("weight");
  const auto grads = parts_of<const T>(args);
  const int parts = grads.size();
  const auto d_x = args.into<T>("x");
  const int64_t depth = x.cols, width = weight.rows / parts;
  const bool adds = args.integer("adds_to_x");
  const int tasks = tasks_for(x.rows * width * 4);
  const Packed<T> packed(weight.data, d_x ? parts : 0, width * depth, width, depth, depth, 1);
  SharedSum<T> d_weight(args.into<T>("weight"), tasks);
  SharedSum<T> d_bias(args.into<T>("bias"), tasks);

  run_ranges(tasks, x.rows, [&](int task, int64_t begin, int64_t end) {
    const Scratch<T> block(kBlock, depth, kUnset), grad(kBlock, width, kUnset);
    const Scratch<T>& total = d_weight.part(task).recent;
    for (; begin < end; begin += kBlock) {
      const int64_t count = std::min<int64_t>(kBlock, end - begin);
      for (int64_t i = 0; d_weight && i < count; ++i) copy(block[i], x[begin + i], depth);
      for (int k = 0; k < parts; ++k) {
        for (int64_t i = 0; i < count; ++i) {
          copy(grad[i], grads[k][begin + i], width);
          if (d_bias) add_to(d_bias.part(task)[0] + k * width, grad[i], width);
        }
        if (d_x)
          product<T>({grad[0], grad.stride, 1}, packed[k], d_x[begin], depth, count, width, depth,
                     adds || k);
        if (d_weight)
          product<T>({grad[0], 1, grad.stride}, Right<T>::rows(block[0], block.stride),
                     total[k * width], total.stride, width, count, depth, true);
      }
    }
  });
  d_weight.merge(), d_bias.merge();
}

const Export exports[] = {{"project_forward", forward<float>, forward<double>},
                          {"project_backward", backward<float>, backward<double>}};

}  // namespace
