// The pointwise part of weight folding. The launcher does the products with the edge vectors.
#include "parallel.h"
#include "simd.h"

namespace {

template <class T>
void forward(const Args& args) {
  const auto weight = args.matrix<const T>("weight_a"), key = args.matrix<const T>("weight_key");
  const T *gain = args.pointer<const T>("norm_weight"), *shift = args.pointer<const T>("norm_bias");
  const T* bias_a = args.pointer<const T>("bias_a");
  const auto node_weight = args.matrix<T>("node_weight"), key_weight = args.matrix<T>("key_weight");
  const auto edge_weight = args.matrix<T>("edge_weight");
  T* bias = args.pointer<T>("bias");
  const int64_t width = weight.rows, joined = weight.cols, edge_dim = joined - width;

  copy(node_weight[width], args.pointer<const T>("weight_query"), width * width);
  for (int64_t row = 0; row < width; ++row) {
    const T* w = weight[row];
    Vec<T> scaled{}, shifted{};
    if (gain)
      each<T>(joined, [&](auto at) LAMBDA { scaled += at(w) * at(gain), shifted += at(w) * at(shift); });
    const T mean = sum(scaled) / joined;
    bias[row] = bias_a[row] + sum(shifted);
    auto part = [&](T* to, int64_t first, int64_t size) {
      if (!gain) return copy(to, w + first, size);
      each<T>(size, [&](auto at) LAMBDA { at.set(to, at(w + first) * at(gain + first) - mean); });
    };
    part(node_weight[row], 0, width), part(edge_weight[row], width, edge_dim);
    copy(key_weight[row], key[row], width);
  }

  const auto vectors = args.matrix<const T>("vectors");
  const auto out = args.matrix<T>("edge_moments");
  run_ranges(tasks_for(vectors.rows * edge_dim), vectors.rows, [&](int, int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const Moments<T> of_line = moments(vectors[line], edge_dim);
      out[line][0] = of_line.mean, out[line][1] = of_line.variance;
    }
  });
}

template <class T>
void backward(const Args& args) {
  const auto weight = args.matrix<const T>("weight_a");
  const T *gain = args.pointer<const T>("norm_weight"), *shift = args.pointer<const T>("norm_bias");
  const auto d_node = args.matrix<const T>("d_node_weight"), d_edge = args.matrix<const T>("d_edge_weight");
  const T* d_bias = args.pointer<const T>("d_bias");
  const auto d_weight = args.matrix<T>("grad_weight_a");
  T *d_gain = args.pointer<T>("grad_norm_weight"), *d_shift = args.pointer<T>("grad_norm_bias");
  const int64_t width = weight.rows, joined = weight.cols, edge_dim = joined - width;

  if (gain) zero(d_gain, joined), zero(d_shift, joined);
  for (int64_t row = 0; row < width; ++row) {
    const T* w = weight[row];
    T* d_w = d_weight[row];
    copy(d_w, d_node[row], width), copy(d_w + width, d_edge[row], edge_dim);
    if (!gain) continue;
    Vec<T> total{};
    each<T>(joined, [&](auto at) LAMBDA { total += at(d_w); });
    const T mean = sum(total) / joined, d_b = d_bias[row];
    each<T>(joined, [&](auto at) LAMBDA {
      const Vec<T> d_scaled = at(d_w) - mean;
      at.add(d_gain, d_scaled * at(w)), at.add(d_shift, d_b * at(w));
      at.set(d_w, d_scaled * at(gain) + d_b * at(shift));
    });
  }

  const auto vectors = args.matrix<const T>("vectors"), d_moments = args.matrix<const T>("d_moments");
  const auto d_vectors = args.matrix<T>("d_vectors");
  run_ranges(tasks_for(d_vectors.rows * edge_dim), d_vectors.rows, [&](int, int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const T* a = vectors[line];
      T* d_a = d_vectors[line];
      const T mean = moments(a, edge_dim).mean;
      const T offset = d_moments[line][0] / edge_dim, slope = 2 * d_moments[line][1] / edge_dim;
      each<T>(edge_dim, [&](auto at) LAMBDA { at.set(d_a, offset + slope * (at(a) - mean)); });
    }
  });
}

const Export exports[] = {{"fold_forward", forward<float>, forward<double>},
                          {"fold_backward", backward<float>, backward<double>}};

}  // namespace
