// The edge MLP on each edge's own input, a block of edges at a time: only the messages leave the
// cache. resrgat_fast/reference/edgewise_mlp.py has the equations.
#include <cmath>

#include "dropout.h"
#include "graph.h"
#include "product.h"
#include "segments.h"

namespace {

constexpr int kBlock = 48;

struct Edge {
  int64_t id, source;
};

template <class T>
struct EdgewiseMlp {
  Graph g;
  Matrix<const T> x, node_hidden, node_weight, edge_weight, weight_b, table, edge_attr;
  const T *bias_a, *self_vector;
  int64_t width, edge_dim;
  bool normed;
  Dropout<T> input_dropout, dropout;
  Packed<T> from_node, from_edge;

  explicit EdgewiseMlp(const Args& args)
      : g(args),
        x(args.matrix<const T>("x")),
        node_hidden(args.matrix<const T>("node_hidden")),
        node_weight(args.matrix<const T>("node_weight")),
        edge_weight(args.matrix<const T>("edge_weight")),
        weight_b(args.matrix<const T>("weight_b")),
        table(args.matrix<const T>("table")),
        edge_attr(args.matrix<const T>("edge_attr")),
        bias_a(args.pointer<const T>("bias_a")),
        self_vector(args.pointer<const T>("self_vector")),
        width(x.cols),
        edge_dim(edge_weight.rows),
        normed(args.integer("normed")),
        input_dropout(args, "input_dropout", kInputStream),
        dropout(args, "dropout", kMessageStream),
        from_node(node_weight.data, node_weight.present, 0, width, 1, width, width),
        from_edge(edge_weight.data, 1, 0, edge_dim, width, width, 1) {}

  Edge edge(int64_t id) const {
    return {id, id < g.num_edges ? g.source[id] : id - g.num_edges + g.self_offset};
  }
  int64_t type_of(int64_t id) const { return g.typed ? g.edge_type[id] : 0; }

  // Sets `to` to the vector of an edge.
  INLINE void vector(int64_t id, T* to) const {
    const bool stored = id < g.num_edges;
    const T* first = !stored ? self_vector : table ? table[type_of(id)] : edge_attr[id];
    const T* second = stored && table && edge_attr ? edge_attr[id] : nullptr;
    each<T>(edge_dim,
            [&](auto at) LAMBDA { at.set(to, second ? at(first) + at(second) : at(first)); });
  }
};

// The first layer of a block of edges. The edges of the next block are known, and can be fetched.
template <class T>
class Block {
 public:
  explicit Block(const EdgewiseMlp<T>& op)
      : of_node(op.input_dropout ? kBlock : 0, op.width, kUnset),
        of_edge(kBlock, op.edge_dim, kUnset),
        hidden(kBlock, op.width, kUnset),
        active(kBlock, op.width, kUnset),
        op_(op) {}

  Edge edges[2 * kBlock];
  int count = 0;
  // The two parts of the input after its mask, `rstd [W_x, W_a] j`, and the CELU's output.
  Scratch<T> of_node, of_edge, hidden, active;
  T mean[kBlock], rstd[kBlock];

  // These two call `body()` for each block.
  template <class F>
  INLINE void push(Edge edge, F&& body) {
    edges[known_++] = edge;
    if (known_ == 2 * kBlock) run(body);
  }
  template <class F>
  void finish(F&& body) {
    while (known_) run(body);
  }

  const T* node_input(int i) const {
    return op_.input_dropout ? of_node[i] : op_.x[edges[i].source];
  }
  // The edge in the place of edge `i` of the next block, or else edge `i` itself.
  const Edge& after(int i) const { return edges[i + kBlock < known_ ? i + kBlock : i]; }

  // `listed` gets each vector before its mask.
  void first_layer(Matrix<T> listed) {
    const int64_t width = op_.width, edge_dim = op_.edge_dim;
    for (int i = 0; i < count; ++i) {
      op_.vector(edges[i].id, of_edge[i]);
      if (const T* a = of_edge[i]; listed)
        each<T>(edge_dim, [&](auto at) LAMBDA { at.set(listed[edges[i].id], at(a)); });
      if (op_.input_dropout) {
        const uint32_t key = op_.input_dropout.line_key(edges[i].id);
        op_.input_dropout.apply(of_node[i], op_.x[edges[i].source], width, key, 0);
        op_.input_dropout.apply(of_edge[i], of_edge[i], edge_dim, key, width);
      }
    }
    find_moments();
    product<T>({of_edge[0], of_edge.stride, 1}, op_.from_edge[0], hidden[0], hidden.stride, count,
               edge_dim, width, false);
    if (op_.node_weight)
      product<T>({of_node[0], of_node.stride, 1}, op_.from_node[0], hidden[0], hidden.stride, count,
                 width, width, true);
    for (int i = 0; i < count; ++i) {
      const Edge& next = after(i);
      prefetch(op_.x[next.source], width);
      prefetch(op_.node_hidden[next.source], op_.node_hidden.cols);
      if (next.id < op_.g.num_edges) prefetch(op_.edge_attr[next.id], op_.edge_attr.cols);
      const T *p = op_.node_hidden ? op_.node_hidden[edges[i].source] : nullptr, *b = op_.bias_a;
      const T scale = rstd[i];
      T *h = hidden[i], *z = active[i];
      each<T>(width, [&](auto at) LAMBDA {
        const Vec<T> scaled = scale * (p ? at(h) + at(p) : at(h)), shifted = scaled + at(b);
        store(h + at.column, scaled), store(z + at.column, shifted > 0 ? shifted : vexpm1(shifted));
      });
    }
  }

 private:
  template <class F>
  void run(F&& body) {
    count = std::min(known_, kBlock);
    body();
    std::copy(edges + count, edges + known_, edges);
    known_ -= count;
  }

  // Four edges at a time, in two passes: a large mean costs no precision.
  void find_moments() {
    if (!op_.normed) return std::fill_n(rstd, count, 1), void(std::fill_n(mean, count, 0));
    const T share = T(1) / (op_.width + op_.edge_dim);
    for (int first = 0; first < count; first += 4) {
      const T *nodes[4], *vectors[4];
      UNROLL for (int j = 0; j < 4; ++j) {
        const int i = std::min(first + j, count - 1);
        nodes[j] = node_input(i), vectors[j] = of_edge[i];
      }
      auto average = [&](auto term) LAMBDA {
        Vec<T> totals[4] = {};
        auto add = [&](const T* const* rows, int64_t size) LAMBDA {
          each<T>(size, [&](auto at) LAMBDA {
            UNROLL for (int j = 0; j < 4; ++j) totals[j] += at.only(term(at(rows[j]), j));
          });
        };
        add(nodes, op_.width), add(vectors, op_.edge_dim);
        return sums<T>(totals) * share;
      };
      const Quad<T> centre = average([](Vec<T> v, int) LAMBDA { return v; });
      const Quad<T> variance =
          average([&](Vec<T> v, int j) LAMBDA { return (v - centre[j]) * (v - centre[j]); });
      store(mean + first, centre), store(rstd + first, variance + T(kNormEps));
    }
    for (int i = 0; i < count; ++i) rstd[i] = 1 / std::sqrt(rstd[i]);
  }

  const EdgewiseMlp<T>& op_;
  int known_ = 0;
};

template <class T>
void forward(const Args& args) {
  const EdgewiseMlp<T> op(args);
  const auto out = args.matrix<T>("out"), vectors = args.matrix<T>("vectors");
  const T* bias_b = args.pointer<const T>("bias_b");
  const int64_t width = op.width, size = op.g.num_edges + op.g.num_self;
  const Packed<T> weight(op.weight_b.data, out.present, 0, width, 1, width, width);

  run_ranges(tasks_for(size * width * 4), size, [&](int, int64_t begin, int64_t end) {
    for (; !out && begin < end; ++begin) op.vector(begin, vectors[begin]);
    Block<T> block(op);
    auto finish = [&] {
      block.first_layer(vectors);
      const Scratch<T>& update = block.hidden;
      product<T>({block.active[0], block.active.stride, 1}, weight[0], update[0], update.stride,
                 block.count, width, width, false);
      const Dropout<T> drop = op.dropout;
      for (int i = 0; i < block.count; ++i) {
        const T *x = op.x[block.edges[i].source], *y = update[i];
        const uint32_t key = drop ? drop.line_key(block.edges[i].id) : 0;
        T* message = out[block.edges[i].id];
        each<T>(width, [&](auto at) LAMBDA {
          const Vec<T> term = at(y) + at(bias_b);
          at.set(message, at(x) + (drop ? term * drop.mask(key, at.column) : term));
        });
      }
    };
    for (; begin < end; ++begin) block.push(op.edge(begin), finish);
    block.finish(finish);
  });
}

// total += left^T right, over the lines of a block.
template <class T>
void add_outer(SharedSum<T>& total, int task, const Scratch<T>& left, const Scratch<T>& right,
               int64_t rows, int count, int64_t cols) {
  if (!total) return;
  const Scratch<T>& to = total.part(task).recent;
  product<T>({left[0], 1, left.stride}, Right<T>::rows(right[0], right.stride), to[0], to.stride,
             rows, count, cols, true);
}

// With u = rstd * (W_B^T d_update) celu', the input gets [W_x, W_a]^T u + slope * (j - mean).
// It runs over sources, so that each task owns its nodes' gradients.
template <class T>
void backward(const Args& args) {
  const EdgewiseMlp<T> op(args);
  const Graph& g = op.g;
  const int64_t width = op.width, edge_dim = op.edge_dim;
  const auto grad = args.matrix<const T>("grad"),
             grad_vectors = args.matrix<const T>("grad_vectors");
  const auto d_attr = args.into<T>("edge_attr");
  const Split split(g.source_ptr, g.num_sources, op.x.rows, 1, width * 8);
  const SplitRows<T> d_x(args.into<T>("x"), split), d_node(args.into<T>("node_hidden"), split);
  auto shared = [&](const char* name) { return SharedSum<T>(args.into<T>(name), split.tasks); };
  auto d_table = shared("table"), d_self = shared("self_vector");
  auto d_node_weight = shared("node_weight"), d_edge_weight = shared("edge_weight");
  auto d_weight_b = shared("weight_b"), d_bias_a = shared("bias_a"), d_bias_b = shared("bias_b");
  const bool has_vectors = d_attr || d_table || d_self, through_mask = d_x && op.node_weight;
  const Packed<T> to_active(op.weight_b.data, 1, 0, width, width, width, 1);
  const Packed<T> to_node(op.node_weight.data, through_mask, 0, width, width, width, 1);
  const Packed<T> to_edge(op.edge_weight.data, has_vectors, 0, width, 1, edge_dim, width);

  run_tasks(split.tasks, [&](int task) {
    Block<T> block(op);
    const Scratch<T> d_update(kBlock, width, kUnset), scaled(kBlock, width, kUnset),
        d_edge(kBlock, edge_dim, kUnset), biases(2, width), unused(1, width);
    RunSum<T> x_sum(d_x, task), node_sum(d_node, task);
    const Dropout<T> drop = op.dropout, input_drop = op.input_dropout;
    T slope[kBlock];

    auto to_hidden = [&](int i) LAMBDA {
      const Edge& next = block.after(i);
      prefetch(grad[next.id], width);
      const T *h = block.hidden[i], *z = block.active[i], *d_y = d_update[i], rstd = block.rstd[i];
      T *u = scaled[i], *to = d_node ? node_sum[block.edges[i].source] : unused[0];
      T *to_a = biases[0], *to_b = biases[1];
      Vec<T> along{};
      each<T>(width, [&](auto at) LAMBDA {
        const Vec<T> a = at(z), d_a = at(u), d_h = a > 0 ? d_a : d_a * a + d_a;
        along += d_h * at(h);
        store(u + at.column, d_h * rstd);
        at.add(to, d_h * rstd), at.add(to_a, d_h), at.add(to_b, at(d_y));
      });
      slope[i] = op.normed ? -rstd * rstd * sum(along) / (width + edge_dim) : 0;
    };

    // Adds one part of the input's gradient to `to`. `linear` and `direct` may be null.
    auto to_input = [&](int i, T* to, const T* input, const T* linear, const T* direct,
                        int64_t size, int64_t first) LAMBDA {
      const uint32_t key = input_drop ? input_drop.line_key(block.edges[i].id) : 0;
      const T mean = block.mean[i], factor = slope[i];
      each<T>(size, [&](auto at) LAMBDA {
        Vec<T> total = linear ? at(linear) : Vec<T>{};
        if (op.normed) total += factor * (at(input) - mean);
        if (input_drop) total *= input_drop.mask(key, first + at.column);
        at.add(to, direct ? total + at(direct) : total);
      });
    };

    // Often only the self vector needs a gradient, so the lines that do are moved together first.
    auto to_vectors = [&] {
      int wanted[kBlock], count = 0;
      for (int i = 0; i < block.count; ++i) {
        if (block.edges[i].id < g.num_edges ? !d_attr && !d_table : !d_self) continue;
        if (count < i) copy(scaled[count], scaled[i], width);
        wanted[count++] = i;
      }
      product<T>({scaled[0], scaled.stride, 1}, to_edge[0], d_edge[0], d_edge.stride, count, width,
                 edge_dim, false);
      for (int k = 0; k < count; ++k) {
        const int64_t i = wanted[k], id = block.edges[i].id;
        prefetch(grad_vectors[block.after(i).id], grad_vectors.cols);
        const bool stored = id < g.num_edges;
        T* to = !stored  ? d_self.part(task)[0]
                : d_attr ? d_attr[id]
                         : d_table.part(task)[op.type_of(id)];
        if (stored && d_attr) zero(to, edge_dim);
        to_input(i, to, block.of_edge[i], d_edge[k], grad_vectors ? grad_vectors[id] : nullptr,
                 edge_dim, width);
        if (stored && d_attr && d_table) add_to(d_table.part(task)[op.type_of(id)], to, edge_dim);
      }
    };

    auto finish = [&] {
      const int count = block.count;
      block.first_layer({});
      for (int i = 0; i < count; ++i) {
        const int64_t id = block.edges[i].id;
        drop.apply(d_update[i], grad[id], width, drop ? drop.line_key(id) : 0, 0);
      }
      product<T>({d_update[0], d_update.stride, 1}, to_active[0], scaled[0], scaled.stride, count,
                 width, width, false);
      add_outer(d_weight_b, task, d_update, block.active, width, count, width);
      for (int i = 0; i < count; ++i) to_hidden(i);
      if (d_bias_a) add_to(d_bias_a.part(task)[0], biases[0], width);
      if (d_bias_b) add_to(d_bias_b.part(task)[0], biases[1], width);
      zero(biases[0], 2 * biases.stride);
      add_outer(d_node_weight, task, scaled, block.of_node, width, count, width);
      add_outer(d_edge_weight, task, block.of_edge, scaled, edge_dim, count, width);

      const Left<T> u{scaled[0], scaled.stride, 1};
      const Scratch<T>& d_masked = d_update;
      if (through_mask)
        product(u, to_node[0], d_masked[0], d_masked.stride, count, width, width, false);
      for (int i = 0; d_x && i < count; ++i)
        to_input(i, x_sum[block.edges[i].source], block.node_input(i),
                 through_mask ? d_masked[i] : nullptr, grad[block.edges[i].id], width, 0);
      if (has_vectors) to_vectors();
    };

    const int64_t last = split.position(task + 1) - 1;
    split.pieces(task, [&](const Piece& piece) {
      const int64_t source = piece.segment, target = piece.starts ? g.self_target(source) : -1;
      if (target < 0 && piece.begin == piece.end) {
        if (d_x) zero(d_x(task, source), width);
        if (d_node) zero(d_node(task, source), width);
      }
      if (target >= 0) block.push({g.num_edges + target, source}, finish);
      for (int64_t i = piece.begin; i < piece.end; ++i) {
        __builtin_prefetch(g.edge_of_slot + g.slot_by_source[std::min(i + kBlock, last)]);
        block.push({g.edge_of_slot[g.slot_by_source[i]], source}, finish);
      }
    });
    block.finish(finish);
  });
  d_x.merge(), d_node.merge();
  for (auto* total :
       {&d_table, &d_self, &d_node_weight, &d_edge_weight, &d_weight_b, &d_bias_a, &d_bias_b})
    total->merge();
}

const Export exports[] = {{"edgewise_mlp_forward", forward<float>, forward<double>},
                          {"edgewise_mlp_backward", backward<float>, backward<double>}};

}  // namespace
