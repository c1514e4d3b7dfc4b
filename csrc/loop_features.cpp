// The features of GAT's self loops. resrgat_fast/reference/loop_features.py has the formula.
#include "graph.h"
#include "segments.h"

namespace {

template <class T>
void forward(const Args& args) {
  const Graph g(args);
  const auto features = args.matrix<const T>("features");
  const auto out = args.matrix<T>("out");
  const int64_t width = out.cols;
  T* factors = args.pointer<T>("factors");
  std::vector<int32_t> loops(g.num_targets);
  for (int64_t e = 0; e < g.num_edges; ++e)
    if (g.source[e] == g.target[e]) ++loops[g.target[e]];
  const bool mean = args.integer("mean");
  for (int64_t v = 0; v < g.num_targets; ++v)
    factors[v] = mean ? T(1) / std::max(g.target_ptr[v + 1] - g.target_ptr[v] - loops[v], 1) : 1;

  const Split split(g.target_ptr, g.num_targets, g.num_targets, 1, 2 * width);
  SplitRows<T> sums({out[g.num_edges], g.num_self, width, true}, split.tasks);
  for (int task = 0; task < split.tasks; ++task)
    if (split.cut(task) && split.first(task) < g.num_self) sums.continues(task, split.first(task));
  run_tasks(split.tasks, [&](int task) {
    RunSum<T> total(sums, task);
    split.pieces(task, [&](const Piece& piece) {
      const int64_t v = piece.segment;
      if (v < g.num_self) total[v];
      for (int64_t slot = piece.begin; slot < piece.end; ++slot) {
        const int64_t e = g.edge_of_slot[slot];
        if (g.source_of_slot[slot] == v) {
          zero(out[e], width);
          continue;
        }
        copy(out[e], features[e], width);
        if (v < g.num_self) add_to(total[v], features[e], width, factors[v]);
      }
    });
  });
  sums.merge();
}

template <class T>
void backward(const Args& args) {
  const Graph g(args);
  const auto grad = args.matrix<const T>("grad");
  const auto out = args.into<T>("features");
  const T* factors = args.pointer<const T>("factors");
  run_ranges(tasks_for(out.rows * out.cols), out.rows, [&](int, int64_t e, int64_t end) {
    for (; e < end; ++e) {
      const int64_t v = g.target[e];
      if (g.source[e] == v) {
        zero(out[e], out.cols);
        continue;
      }
      copy(out[e], grad[e], out.cols);
      if (v < g.num_self) add_to(out[e], grad[g.num_edges + v], out.cols, factors[v]);
    }
  });
}

const Export exports[] = {{"loop_features_forward", forward<float>, forward<double>},
                          {"loop_features_backward", backward<float>, backward<double>}};

}  // namespace
