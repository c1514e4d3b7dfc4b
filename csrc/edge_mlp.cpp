// m = x[u] + W_B celu(rstd * (P[u] + T[r]) + b) + b_B, a block of lines at a time: the hidden
// layer never leaves the cache.
#include <cmath>

#include "graph.h"
#include "product.h"
#include "segments.h"

namespace {

constexpr int kBlock = 96;

template <class T>
struct EdgeMlp {
  Graph g;
  Matrix<const T> x, node_hidden, edge_hidden, edge_moments, weight_b;
  const T* bias_a;
  int64_t width;
  bool residual;
  T share;  // of x in [x; a]
  Scratch<T> zeros;

  explicit EdgeMlp(const Args& args)
      : g(args),
        x(args.matrix<const T>("x")),
        node_hidden(args.matrix<const T>("node_hidden")),
        edge_hidden(args.matrix<const T>("edge_hidden")),
        edge_moments(args.matrix<const T>("edge_moments")),
        weight_b(args.matrix<const T>("weight_b")),
        bias_a(args.pointer<const T>("bias_a")),
        width(x.cols),
        residual(args.integer("residual")),
        share(double(width) / (width + args.integer("edge_dim"))),
        zeros(1, width) {}

  struct Line {
    int64_t index, source = -1, table;
    Moments<T> node;
    T rstd = 1, gap = 0;  // gap: the node's mean less the edge's
  };

  Line stored(int64_t index) const {
    return {index, g.source_of_row[index], g.type_of_row[index], {}};
  }
  Line self(int64_t target) const {
    return {g.num_rows + target, g.self_offset + target, edge_hidden.rows - 1, {}};
  }

  // Fills in the norm's statistics and the hidden layer of a block.
  void hidden(Line* lines, int count, const Scratch<T>& z) const {
    for (int i = 0; edge_moments && i < count; ++i) {
      Line& line = lines[i];
      const bool repeated = i && lines[i - 1].source == line.source;
      line.node = repeated ? lines[i - 1].node : moments(x[line.source], width);
      const T* edge = edge_moments[line.table];
      line.gap = line.node.mean - edge[0];
      const T variance =
          share * line.node.variance + (1 - share) * (edge[1] + share * line.gap * line.gap);
      line.rstd = 1 / std::sqrt(variance + T(kNormEps));
    }
    for (int i = 0; i < count; ++i) {
      const T *p = node_hidden[lines[i].source], *t = edge_hidden[lines[i].table], *b = bias_a;
      const T rstd = lines[i].rstd;
      T* out = z[i];
      each<T>(width, [&](auto at) LAMBDA {
        const Vec<T> h = rstd * (at(p) + at(t)) + at(b);
        store(out + at.column, h > 0 ? h : vexpm1(h));
      });
    }
  }
};

template <class T>
void forward(const Args& args) {
  const EdgeMlp<T> op(args);
  using Line = typename EdgeMlp<T>::Line;
  const auto out = args.matrix<T>("out");
  const T* bias_b = args.pointer<const T>("bias_b");
  const int64_t width = op.width, used = op.g.used_lines(), size = used + op.g.num_self;
  const Packed<T> weight(op.weight_b.data, 1, 0, width, 1, width, width);
  zero(out[used], (op.g.first_self_line() - used) * width);

  run_ranges(tasks_for(size * width * 4), size, [&](int, int64_t begin, int64_t end) {
    const Scratch<T> z(kBlock, width, kUnset);
    Line lines[kBlock];
    for (int count; begin < end; begin += count) {
      count = std::min<int64_t>(kBlock, (begin < used ? std::min(used, end) : end) - begin);
      for (int i = 0; i < count; ++i)
        lines[i] = begin < used ? op.stored(begin + i) : op.self(begin + i - used);
      op.hidden(lines, count, z);
      for (int i = 0; i < count; ++i) {
        const T* x = op.residual ? op.x[lines[i].source] : op.zeros[0];
        T* message = out[lines[i].index];
        each<T>(width, [&](auto at) LAMBDA { at.set(message, at(x) + at(bias_b)); });
      }
      product<T>({z[0], z.stride, 1}, weight[0], out[lines[0].index], width, count, width, width,
                 true);
    }
  });
}

// Runs over sources, so that each task owns its nodes' gradients.
template <class T>
void backward(const Args& args) {
  const EdgeMlp<T> op(args);
  using Line = typename EdgeMlp<T>::Line;
  const Graph& g = op.g;
  const int64_t width = op.width;
  const auto grad = args.matrix<const T>("grad");
  const Packed<T> weight(op.weight_b.data, 1, 0, width, width, width, 1);
  const Split split(g.source_row_ptr, g.num_sources, op.x.rows, 1, width * 8);
  const int tasks = split.tasks;
  const SplitRows<T> d_x(args.into<T>("x"), split);
  const SplitRows<T> d_node(args.into<T>("node_hidden"), split);
  SharedSum<T> d_edge(args.into<T>("edge_hidden"), tasks);
  SharedSum<T> d_moments(args.into<T>("edge_moments"), tasks);
  SharedSum<T> d_weight(args.into<T>("weight_b"), tasks);
  SharedSum<T> d_bias_a(args.into<T>("bias_a"), tasks);
  SharedSum<T> d_bias_b(args.into<T>("bias_b"), tasks);

  run_tasks(tasks, [&](int task) {
    const Scratch<T> z(kBlock, width, kUnset), d_message(kBlock, width, kUnset),
        d_z(kBlock, width, kUnset), unused(1, width);
    RunSum<T> x_sum(d_x, task), node_sum(d_node, task);
    auto &edge_sum = d_edge.part(task), &moment_sum = d_moments.part(task);
    auto &bias_a_sum = d_bias_a.part(task), &bias_b_sum = d_bias_b.part(task);
    Line lines[kBlock];
    int count = 0;

    auto flush = [&] {
      op.hidden(lines, count, z);
      product<T>({d_message[0], d_message.stride, 1}, weight[0], d_z[0], d_z.stride, count, width,
                 width, false);
      if (d_weight) {
        const Scratch<T>& total = d_weight.part(task).recent;
        product<T>({d_message[0], 1, d_message.stride}, Right<T>::rows(z[0], z.stride), total[0],
                   total.stride, width, count, width, true);
      }
      for (int i = 0; i < count; ++i) {
        const Line& line = lines[i];
        const T *p = op.node_hidden[line.source], *t = op.edge_hidden[line.table],
                *x = op.x[line.source];
        const T *activation = z[i], *d_activation = d_z[i], *d_m = d_message[i];
        const T rstd = line.rstd;
        T* to_node = d_node ? node_sum[line.source] : unused[0];
        T* to_edge = d_edge ? edge_sum[line.table] : unused[0];
        T* to_bias = d_bias_a ? bias_a_sum[0] : unused[0];
        Vec<T> d_rstd{};
        each<T>(width, [&](auto at) LAMBDA {
          const Vec<T> a = at(activation), d_a = at(d_activation);
          const Vec<T> d_h = a > 0 ? d_a : d_a * a + d_a;
          d_rstd += d_h * (at(p) + at(t));
          at.add(to_node, d_h * rstd), at.add(to_edge, d_h * rstd), at.add(to_bias, d_h);
        });
        if (d_bias_b) add_to(bias_b_sum[0], d_m, width);

        const T d_variance = op.edge_moments ? T(-0.5) * rstd * rstd * (rstd * sum(d_rstd)) : 0;
        if (d_moments) {
          T* to = moment_sum[line.table];
          to[0] -= d_variance * 2 * op.share * (1 - op.share) * line.gap;
          to[1] += d_variance * (1 - op.share);
        }
        if (!d_x) continue;
        T* to_x = x_sum[line.source];
        const T* direct = op.residual ? d_m : op.zeros[0];
        if (!op.edge_moments) {
          add_to(to_x, direct, width);
          continue;
        }
        const T mean = line.node.mean - (1 - op.share) * line.gap;
        const T slope = d_variance * 2 * op.share / width;
        each<T>(width, [&](auto at) LAMBDA { at.add(to_x, at(direct) + slope * (at(x) - mean)); });
      }
      count = 0;
    };
    auto push = [&](const Line& line) {
      lines[count] = line;
      copy(d_message[count], grad[line.index], width);
      if (++count == kBlock) flush();
    };

    split.pieces(task, [&](const Piece& piece) {
      const int64_t target = piece.starts ? g.self_target(piece.segment) : -1;
      if (target >= 0) push(op.self(target));
      for (int64_t i = piece.begin; i < piece.end; ++i) push(op.stored(i));
      if (target >= 0 || piece.begin < piece.end) return;
      if (d_x) zero(d_x(task, piece.segment), width);
      if (d_node) zero(d_node(task, piece.segment), width);
    });
    if (count) flush();
  });
  d_x.merge(), d_node.merge();
  for (auto* total : {&d_edge, &d_moments, &d_weight, &d_bias_a, &d_bias_b}) total->merge();
}

const Export exports[] = {{"edge_mlp_forward", forward<float>, forward<double>},
                          {"edge_mlp_backward", backward<float>, backward<double>}};

}  // namespace
