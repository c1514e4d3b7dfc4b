// Weight folding, and the products of the edge vectors. reference/fold.py has the equations.
#include "product.h"
#include "segments.h"

namespace {

constexpr int kBlock = 96;

template <class T>
struct Fold {
  Matrix<const T> weight, key, vectors;
  const T *gain, *shift, *self_vector;
  int64_t width, joined, edge_dim, lines;
  bool in_key;
  Scratch<T> folded;  // [W_x, W_a]

  explicit Fold(const Args& args)
      : weight(args.matrix<const T>("weight_a")),
        key(args.matrix<const T>("weight_key")),
        vectors(args.matrix<const T>("vectors")),
        gain(args.pointer<const T>("norm_weight")),
        shift(args.pointer<const T>("norm_bias")),
        self_vector(args.pointer<const T>("self_vector")),
        width(weight.rows),
        joined(weight.cols),
        edge_dim(joined - width),
        lines(vectors.rows + (self_vector != nullptr)),
        in_key(key.cols > width),
        folded(width, joined, kUnset) {
    for (int64_t row = 0; row < width; ++row) {
      const T* w = weight[row];
      T* to = folded[row];
      if (!gain) {
        copy(to, w, joined);
        continue;
      }
      const T mean = dot(w, gain, joined) / joined;
      each<T>(joined, [&](auto at) LAMBDA { store(to + at.column, at(w) * at(gain) - mean); });
    }
  }

  const T* edge_key_weight() const { return in_key ? key.data + width : nullptr; }
  int tasks() const { return tasks_for(lines * width * 4); }

  // body(first line, count, the block's vectors) over [begin, end).
  template <class F>
  void blocks(int64_t begin, int64_t end, F&& body) const {
    const Scratch<T> block(std::min<int64_t>(kBlock, end - begin), edge_dim);
    for (; begin < end; begin += kBlock) {
      const int64_t count = std::min<int64_t>(kBlock, end - begin);
      for (int64_t i = 0; i < count; ++i)
        copy(block[i], begin + i < vectors.rows ? vectors[begin + i] : self_vector, edge_dim);
      body(begin, count, block);
    }
  }
};

template <class T>
void forward(const Args& args) {
  const Fold<T> op(args);
  const int64_t width = op.width, edge_dim = op.edge_dim;
  const auto node_weight = args.matrix<T>("node_weight"), key_weight = args.matrix<T>("key_weight");
  const T* bias_a = args.pointer<const T>("bias_a");
  T* bias = args.pointer<T>("bias");
  if (const T* query = args.pointer<const T>("weight_query"))
    copy(node_weight[width], query, width * width);
  for (int64_t row = 0; row < width; ++row) {
    copy(node_weight[row], op.folded[row], width);
    if (op.key) copy(key_weight[row], op.key[row], width);
    bias[row] = bias_a[row] + (op.gain ? dot(op.weight[row], op.shift, op.joined) : 0);
  }

  const auto hidden = args.matrix<T>("edge_hidden"), keys = args.matrix<T>("edge_key");
  const auto stats = args.matrix<T>("edge_moments");
  const Packed<T> to_hidden(op.folded[0] + width, 1, 0, edge_dim, 1, width, op.folded.stride);
  const Packed<T> to_key(op.edge_key_weight(), op.in_key, 0, edge_dim, 1, width, op.key.cols);
  run_ranges(op.tasks(), op.lines, [&](int, int64_t begin, int64_t end) {
    op.blocks(begin, end, [&](int64_t first, int64_t count, const Scratch<T>& a) {
      const Left<T> left{a[0], a.stride, 1};
      product(left, to_hidden[0], hidden[first], width, count, edge_dim, width, false);
      if (op.in_key) product(left, to_key[0], keys[first], width, count, edge_dim, width, false);
      for (int64_t i = 0; stats && i < count; ++i) {
        const Moments<T> of_line = moments(a[i], edge_dim);
        stats[first + i][0] = of_line.mean, stats[first + i][1] = of_line.variance;
      }
    });
  });
}

// The gradients of the vectors, and [D, A] sums of outer products for W_a and for W_Ka.
template <class T>
void backward_of_table(const Fold<T>& op, const Args& args, Matrix<T> d_hidden_weight,
                       Matrix<T> d_key_weight) {
  const int64_t width = op.width, edge_dim = op.edge_dim;
  const auto d_stats = args.matrix<const T>("edge_moments");
  const auto d_vectors = args.into<T>("vectors"), d_self = args.into<T>("self_vector");
  const Matrix<const T> d_tables[] = {args.matrix<const T>("edge_hidden"),
                                      args.matrix<const T>("edge_key")};
  const Packed<T> weights[] = {
      {op.folded[0] + width, 1, 0, width, op.folded.stride, edge_dim, 1},
      {op.edge_key_weight(), op.in_key, 0, width, op.key.cols, edge_dim, 1}};
  SharedSum<T> sums[] = {{d_hidden_weight, op.tasks()}, {d_key_weight, op.tasks()}};

  run_ranges(op.tasks(), op.lines, [&](int task, int64_t begin, int64_t end) {
    const Scratch<T> d_a(std::min<int64_t>(kBlock, end - begin), edge_dim);
    op.blocks(begin, end, [&](int64_t first, int64_t count, const Scratch<T>& a) {
      const bool wanted = d_vectors || (d_self && first + count == op.lines);
      for (int k = 0; k < 1 + op.in_key; ++k) {
        const Scratch<T>& total = sums[k].part(task).recent;
        product<T>({d_tables[k][first], 1, width}, Right<T>::rows(a[0], a.stride), total[0],
                   total.stride, width, count, edge_dim, true);
        if (wanted)
          product<T>({d_tables[k][first], width, 1}, weights[k][0], d_a[0], d_a.stride, count,
                     width, edge_dim, k > 0);
      }
      for (int64_t i = 0, line = first; i < count; ++i, ++line) {
        const bool self = line == op.vectors.rows;
        if (self ? !d_self : !d_vectors) continue;
        T* to = self ? d_self.data : d_vectors[line];
        const T mean = moments(a[i], edge_dim).mean;
        const T offset = d_stats ? d_stats[line][0] / edge_dim : 0;
        const T slope = d_stats ? 2 * d_stats[line][1] / edge_dim : 0;
        each<T>(edge_dim, [&](auto at) LAMBDA {
          at.set(to, at(d_a[i]) + offset + slope * (at(a[i]) - mean));
        });
      }
    });
  });
  sums[0].merge(), sums[1].merge();
}

// The names of forward's results here hold their gradients.
template <class T>
void backward(const Args& args) {
  const Fold<T> op(args);
  const int64_t width = op.width, joined = op.joined, edge_dim = op.edge_dim;
  const Scratch<T> outer(2, width * edge_dim), rows(3, joined);
  const Matrix<T> d_edge{outer[0], width, edge_dim, true},
      d_edge_key{outer[1], width, edge_dim, true};
  backward_of_table(op, args, d_edge, d_edge_key);

  const auto d_node = args.matrix<const T>("node_weight"),
             d_key = args.matrix<const T>("key_weight");
  const T* d_bias = args.pointer<const T>("bias");
  const auto d_weight = args.into<T>("weight_a"), d_full_key = args.into<T>("weight_key");
  T *d_gain = rows[0], *d_shift = rows[1];
  for (int64_t row = 0; row < width; ++row) {
    if (d_full_key) copy(d_full_key[row], d_key[row], width);
    if (d_full_key && op.in_key) copy(d_full_key[row] + width, d_edge_key[row], edge_dim);
    const T* w = op.weight[row];
    T* d_w = d_weight ? d_weight[row] : rows[2];
    copy(d_w, d_node[row], width), copy(d_w + width, d_edge[row], edge_dim);
    if (!op.gain) continue;
    const T mean = moments(d_w, joined).mean, d_b = d_bias[row];
    each<T>(joined, [&](auto at) LAMBDA {
      const Vec<T> d_scaled = at(d_w) - mean;
      at.add(d_gain, d_scaled * at(w)), at.add(d_shift, d_b * at(w));
      at.set(d_w, d_scaled * at(op.gain) + d_b * at(op.shift));
    });
  }
  auto give = [&](const char* name, const T* from) {
    if (const auto out = args.into<T>(name)) copy(out.data, from, out.rows * out.cols);
  };
  give("bias_a", d_bias), give("weight_query", d_node[width]);
  give("norm_weight", d_gain), give("norm_bias", d_shift);
}

const Export exports[] = {{"fold_forward", forward<float>, forward<double>},
                          {"fold_backward", backward<float>, backward<double>}};

}  // namespace
