// out[l] = x[node(l)] weight[type(l)], for each row or each edge l.
#include "typed_product.h"

#include <numeric>

#include "graph.h"

namespace {

constexpr int kAhead = 6;  // lines that are asked of memory early

// The lines in the order of their types.
struct Listed {
  explicit Listed(const Args& args) : g(args) {
    const bool rows = g.lines == kPerRow;
    ptr = rows ? g.type_ptr : args.pointer<const int32_t>("ptr");
    lines = rows ? g.rows_by_type : args.pointer<const int32_t>("members");
    nodes = rows ? g.source_of_row : g.target;
    size = ptr[g.num_types];
  }

  std::vector<Batch> batches() const {
    std::vector<Batch> all;
    for (int64_t type = 0; type < g.num_types; ++type) {
      for (int64_t first = ptr[type]; first < ptr[type + 1]; first += kBatch) {
        const int64_t count = std::min<int64_t>(kBatch, ptr[type + 1] - first);
        all.push_back({type, first, count, 2 * count});
      }
    }
    return all;
  }

  // body(i, that line of the batch in `matrix`), which has a line for each node or each line.
  template <class T, class F>
  INLINE void visit(const Batch& batch, Matrix<T> matrix, bool by_node, F&& body) const {
    auto line = [&](int64_t at) LAMBDA { return matrix[by_node ? nodes[lines[at]] : lines[at]]; };
    for (int64_t i = 0, at = batch.first; i < batch.count; ++i, ++at) {
      if (at + kAhead < size) prefetch(line(at + kAhead), matrix.cols);
      body(i, line(at));
    }
  }

  template <class T>
  auto reader(Matrix<const T> from, bool by_node) const {
    return [this, from, by_node](const Batch& batch, const Scratch<T>& to) {
      visit(batch, from, by_node, [&](int64_t i, const T* in) { set_line(to[i], in, from.cols); });
    };
  }

  Graph g;
  const int32_t *ptr, *lines, *nodes;
  int64_t size;
};

void list_edges(const Args& args) {
  const Graph g(args);
  int32_t *ptr = args.pointer<int32_t>("ptr"), *members = args.pointer<int32_t>("members");
  zero(ptr, g.num_types + 1);
  for (int64_t e = 0; e < g.num_edges; ++e) ++ptr[g.edge_type[e]];
  std::partial_sum(ptr, ptr + g.num_types + 1, ptr);
  for (int64_t e = g.num_edges; e--;) members[--ptr[g.edge_type[e]]] = e;
}

template <class T>
void forward(const Args& args) {
  const Listed listed(args);
  const auto x = args.matrix<const T>("x");
  const auto out = args.matrix<T>("out");
  const TypedProduct<T> typed(args, listed.batches(), x.cols, out.cols, 0);
  run_tasks(typed.tasks, [&](int task) {
    typed.forward(task, listed.reader(x, true), [&](const Batch& batch, const Scratch<T>& from) {
      listed.visit(batch, out, false, [&](int64_t i, T* to) { set_line(to, from[i], out.cols); });
    });
  });
  zero(out[listed.size], (out.rows - listed.size) * out.cols);  // rows with no edge
}

// d_x[node(l)] += grad[l] weight[type(l)]^T, and d_weight[type(l)] += x[node(l)]^T grad[l].
template <class T>
void backward(const Args& args) {
  const Listed listed(args);
  const auto x = args.matrix<const T>("x"), grad = args.matrix<const T>("grad");
  const TypedProduct<T> typed(args, listed.batches(), x.cols, grad.cols, x.rows);
  typed.backward(args, listed.reader(x, true), listed.reader(grad, false),
                 [&](const Batch& batch, const Scratch<T>& from, Matrix<T> d_x) {
                   listed.visit(batch, d_x, true,
                                [&](int64_t i, T* to) { add_to(to, from[i], x.cols); });
                 });
}

const Export exports[] = {{"list_edges_by_type", list_edges},
                          {"typed_product_forward", forward<float>, forward<double>},
                          {"typed_product_backward", backward<float>, backward<double>}};

}  // namespace
