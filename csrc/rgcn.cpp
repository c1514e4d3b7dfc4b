// out[target(e)] += share(e) x[source(e)] weight[type(e)], with no message ever in memory.
//
// A type's edges form bundles that share one product. They are bundled by source, and the product
// goes to each target; or by target, and the sources are summed first. Each type takes the way with
// fewer products, which in a knowledge graph often differ a hundredfold.
#include "graph.h"
#include "segments.h"
#include "typed_product.h"

namespace {

constexpr int kAhead = 6;  // lines that are asked of memory early

// A bundle has a node of its own, and edges to or from other nodes. A type's bundles and its edges
// both start at first_edge[type].
template <class T>
class Bundles {
 public:
  Bundles(const Graph& g, bool mean)
      : first_edge_(g.num_types + 1),
        counts_(g.num_types),
        by_target_(g.num_types),
        bundles_(new Bundle[g.num_edges]),
        edges_(new Edge[g.num_edges]) {
    for (int64_t row = 0, rows = g.used_lines(); row < rows; ++row)
      first_edge_[g.type_of_row[row] + 1] += g.row_ptr[row + 1] - g.row_ptr[row];
    for (int64_t type = 0; type < g.num_types; ++type) first_edge_[type + 1] += first_edge_[type];
    const int tasks =
        std::min<int64_t>(tasks_for(g.num_edges), 1 + g.num_edges / (g.num_targets + 1));
    run_ranges(tasks, g.num_edges, [&](int, int64_t begin, int64_t end) {
      Tally tally{std::vector<Target>(g.num_targets), {}, {}};
      for (int64_t type = 0; type < g.num_types; ++type)
        if (first_edge_[type] >= begin && first_edge_[type] < end) bundle(g, type, mean, tally);
    });
  }

  std::vector<Batch> batches() const {
    std::vector<Batch> all;
    for (size_t type = 0; type < counts_.size(); ++type) {
      for (int64_t i = 0, at = first_edge_[type]; i < counts_[type]; ++i, ++at) {
        if (!i || all.back().count == kBatch || all.back().links > 16 * kChunk)
          all.push_back({int64_t(type), at, 0, 0});
        ++all.back().count, all.back().links += 1 + bundles_[at].end - bundles_[at].begin;
      }
    }
    return all;
  }

  // Sums the lines of `from`, which stand for targets or for sources, into those of the bundles.
  auto gather(Matrix<const T> from, bool targets) const {
    return [this, from, targets](const Batch& batch, const Scratch<T>& to) {
      walk(batch, from, targets, [&](int64_t i, const T* line, T share, bool first) LAMBDA {
        each<T>(from.cols, [&](auto at) LAMBDA {
          const Whole<T> padded{at.column};
          first ? padded.set(to[i], share * at(line)) : padded.add(to[i], share * at(line));
        });
      });
    };
  }

  // The way back.
  void scatter(const Batch& batch, const Scratch<T>& from, Matrix<T> to, bool targets) const {
    walk(batch, to, targets,
         [&](int64_t i, T* line, T share, bool) LAMBDA { add_to(line, from[i], to.cols, share); });
  }

 private:
  struct Bundle {
    int32_t node, begin, end;
  };
  struct Edge {
    int32_t node;
    T share;
  };
  struct Target {
    int32_t edges, next;
  };
  struct Tally {
    std::vector<Target> of;
    std::vector<int32_t> seen, targets;
  };

  template <class M, class F>
  INLINE void walk(const Batch& batch, M nodes, bool targets, F&& body) const {
    const Bundle* bundles = &bundles_[batch.first];
    if (by_target_[batch.type] == targets) {
      for (int64_t i = 0; i < batch.count; ++i) {
        if (i + kAhead < batch.count) prefetch(nodes[bundles[i + kAhead].node], nodes.cols);
        body(i, nodes[bundles[i].node], T(1), true);
      }
      return;
    }
    const int64_t last = first_edge_[batch.type + 1] - 1;
    for (int64_t i = 0; i < batch.count; ++i) {
      for (int64_t e = bundles[i].begin; e < bundles[i].end; ++e) {
        prefetch(nodes[edges_[std::min(e + kAhead, last)].node], nodes.cols);
        body(i, nodes[edges_[e].node], edges_[e].share, e == bundles[i].begin);
      }
    }
  }

  void bundle(const Graph& g, int64_t type, bool mean, Tally& tally) {
    const int32_t* rows = g.rows_by_type + g.type_ptr[type];
    const int64_t num_rows = g.type_ptr[type + 1] - g.type_ptr[type];
    int32_t at = first_edge_[type];
    const int64_t size = first_edge_[type + 1] - at;
    tally.targets.resize(size), tally.seen.resize(size);
    int32_t *targets = tally.targets.data(), *seen = tally.seen.data();
    Target* of = tally.of.data();
    int64_t distinct = 0;
    for (int64_t i = 0; i < num_rows; ++i) {
      for (int32_t e = g.row_ptr[rows[i]], end = g.row_ptr[rows[i] + 1]; e < end; ++e) {
        const int32_t target = *targets++ = seen[distinct] = g.target_by_source[e];
        distinct += !of[target].edges++;
      }
    }

    Bundle *const first = &bundles_[at], *next = first;
    auto add = [&](int32_t node, int32_t edges) {  // a hub becomes several
      for (const int32_t end = at + edges; at < end; at = next++->end)
        *next = {node, at, at + std::min(kChunk, end - at)};
    };
    const bool by_target = distinct < num_rows;
    by_target_[type] = by_target;
    for (int64_t i = 0; by_target && i < distinct; ++i)
      of[seen[i]].next = at, add(seen[i], of[seen[i]].edges);
    targets = tally.targets.data();
    for (int64_t i = 0; i < num_rows; ++i) {
      const int32_t source = g.source_of_row[rows[i]];
      const int32_t edges = g.row_ptr[rows[i] + 1] - g.row_ptr[rows[i]];
      for (int32_t e = 0; e < edges; ++e, ++targets) {
        Target& target = of[*targets];
        const T share = mean ? T(1) / target.edges : T(1);
        edges_[by_target ? target.next++ : at + e] = {by_target ? source : *targets, share};
      }
      if (!by_target) add(source, edges);
    }
    counts_[type] = next - first;
    for (int64_t i = 0; i < distinct; ++i) of[seen[i]].edges = 0;
  }

  std::vector<int64_t> first_edge_, counts_;
  std::vector<char> by_target_;
  std::unique_ptr<Bundle[]> bundles_;
  std::unique_ptr<Edge[]> edges_;
};

template <class T>
void forward(const Args& args) {
  const auto x = args.matrix<const T>("x");
  const auto out = args.matrix<T>("out");
  const Bundles<T> bundles(Graph(args), args.integer("mean"));
  const TypedProduct<T> typed(args, bundles.batches(), x.cols, out.cols, out.rows);
  Copies<T> sums(out, typed.tasks);
  run_tasks(typed.tasks, [&](int task) {
    const Matrix<T> own = sums.open(task, args.integer("adds"));
    typed.forward(task, bundles.gather(x, false), [&](const Batch& batch, const Scratch<T>& from) {
      bundles.scatter(batch, from, own, true);
    });
  });
  sums.merge();
}

template <class T>
void backward(const Args& args) {
  const auto x = args.matrix<const T>("x"), grad = args.matrix<const T>("grad");
  const Bundles<T> bundles(Graph(args), args.integer("mean"));
  const TypedProduct<T> typed(args, bundles.batches(), x.cols, grad.cols, x.rows);
  typed.backward(args, bundles.gather(x, false), bundles.gather(grad, true),
                 [&](const Batch& batch, const Scratch<T>& from, Matrix<T> d_x) {
                   bundles.scatter(batch, from, d_x, false);
                 });
}

const Export exports[] = {{"rgcn_forward", forward<float>, forward<double>},
                          {"rgcn_backward", backward<float>, backward<double>}};

}  // namespace
