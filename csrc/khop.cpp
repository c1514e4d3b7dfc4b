// k-hop propagation, over the lists of a hop index or from its counts.
// resrgat_fast/reference/khop.py has the formulas.
#include <optional>

#include "graph.h"
#include "segments.h"

namespace {

// A weighted sum of rows. Terms are queued, so that the sums of several vectors stay in registers.
template <class T>
class Terms {
 public:
  explicit Terms(int64_t width) : width_(width) {}

  INLINE void start(T* out) { out_ = out, fresh_ = true; }
  INLINE void add(const T* row, T weight) {
    if (size_ == kChunk) finish();
    rows_[size_] = row, weights_[size_++] = weight;
  }
  void finish() {
    const int64_t column = blocks<2>(blocks<4>(blocks<8>(0)));
    each<T>(
        width_,
        [&](auto at) LAMBDA {
          Vec<T> total{};
          for (int i = 0; i < size_; ++i) total += weights_[i] * at(rows_[i]);
          at.set(out_, fresh_ ? total : total + at(out_));
        },
        column);
    size_ = 0, fresh_ = false;
  }

 private:
  template <int kVectors>
  INLINE int64_t blocks(int64_t column) {
    for (; column + kVectors * kLanes<T> <= width_; column += kVectors * kLanes<T>) {
      Vec<T> total[kVectors] = {};
      for (int i = 0; i < size_; ++i) {
        const T *row = rows_[i] + column, weight = weights_[i];
        UNROLL for (int v = 0; v < kVectors; ++v) total[v] +=
            weight * load<Vec<T>>(row + v * kLanes<T>);
      }
      T* out = out_ + column;
      const bool fresh = fresh_;
      UNROLL for (int v = 0; v < kVectors; ++v, out += kLanes<T>)
          store(out, fresh ? total[v] : total[v] + load<Vec<T>>(out));
    }
    return column;
  }

  int64_t width_;
  T* out_ = nullptr;
  bool fresh_ = true;
  int size_ = 0;
  const T* rows_[kChunk];
  T weights_[kChunk];
};

// Each receiver's origins, or each origin's receivers.
struct Lists {
  Lists(const Args& args, bool by_origin) {
    const auto ptrs = args.matrix<const int32_t>("ptr");
    const int64_t line = by_origin ? ptrs.rows - 1 : 0;
    ptr = ptrs[line];
    node = args.matrix<const int32_t>("node")[line];
    distance = args.matrix<const uint8_t>("distance")[line];
  }
  const int32_t *ptr, *node;
  const uint8_t* distance;
};

// What each origin sends to each distance that it reaches, summed over its rows.
template <class T>
class Sent {
 public:
  Sent(const Graph& g, const Args& args)
      : first_(first_lines(g, Lists(args, true))),
        lines_(first_.back(), args.matrix<const T>("values").cols, kUnset) {
    const auto values = args.matrix<const T>("values"), weight = args.matrix<const T>("weight");
    const int tasks = tasks_for(values.rows * values.cols * weight.cols);
    run_ranges(tasks, g.num_sources, [&](int, int64_t origin, int64_t end) {
      Terms<T> terms(values.cols);
      for (; origin < end; ++origin) {
        for (int64_t k = 0; k < first_[origin + 1] - first_[origin]; ++k) {
          terms.start(lines_[first_[origin] + k]);
          for (int64_t row = g.source_row_ptr[origin]; row < g.source_row_ptr[origin + 1]; ++row)
            terms.add(values[row], weight[g.type_of_row[row]][k]);
          terms.finish();
        }
      }
    });
  }
  const T* operator()(int64_t origin, int distance) const {
    return lines_[first_[origin] + distance];
  }

 private:
  static std::vector<int64_t> first_lines(const Graph& g, const Lists& receivers) {
    std::vector<int64_t> first(g.num_sources + 1);
    for (int64_t origin = 0; origin < g.num_sources; ++origin)
      first[origin + 1] = first[origin] + receivers.distance[receivers.ptr[origin + 1] - 1] + 1;
    return first;
  }
  std::vector<int64_t> first_;
  Scratch<T> lines_;
};

template <class T>
void forward(const Args& args) {
  const Graph g(args);
  const Lists lists(args, false);
  const auto values = args.matrix<const T>("values"), weight = args.matrix<const T>("weight");
  const auto out = args.matrix<T>("out");
  const Split split(lists.ptr, out.rows, out.rows, 2, out.cols);
  const SplitRows<T> rows(out, split);
  // Where origins have many rows, a pair should still cost one term.
  std::optional<Sent<T>> sent;
  if (g.source_row_ptr[g.num_sources] > 3 * g.num_sources) sent.emplace(g, args);
  run_tasks(split.tasks, [&](int task) {
    Terms<T> terms(out.cols);
    split.pieces(task, [&](const Piece& piece) {
      terms.start(rows(task, piece.segment));
      for (int64_t p = piece.begin; sent && p < piece.end; ++p)
        terms.add((*sent)(lists.node[p], lists.distance[p]), 1);
      for (int64_t p = piece.begin; !sent && p < piece.end; ++p) {
        const int32_t* first_row = g.source_row_ptr + lists.node[p];
        for (int64_t row = first_row[0]; row < first_row[1]; ++row)
          terms.add(values[row], weight[g.type_of_row[row]][lists.distance[p]]);
      }
      terms.finish();
    });
  });
  rows.merge();
}

// An origin sums its receivers' gradients once for each distance, and all of its rows share those.
template <class T>
void backward(const Args& args) {
  const Graph g(args);
  const Lists lists(args, true);
  const auto values = args.matrix<const T>("values"), weight = args.matrix<const T>("weight");
  const auto grad = args.matrix<const T>("grad");
  const auto grad_values = args.into<T>("values");
  const int64_t width = grad.cols, max_hops = weight.cols;
  const int32_t* first_row = g.source_row_ptr;
  const Split split(lists.ptr, grad.rows, grad.rows, 2 * max_hops, width);
  SharedSum<T> grad_weight(args.into<T>("weight"), split.tasks);
  std::vector<std::vector<T>> spare(split.tasks);  // for the rows of a hub that another task began

  run_tasks(split.tasks, [&](int task) {
    Terms<T> terms(width);
    const Scratch<T> shells(max_hops, width);
    split.pieces(task, [&](const Piece& piece) {
      const int64_t begin = first_row[piece.segment], end = first_row[piece.segment + 1];
      if (begin == end) return;
      int nearest = 0, beyond = 0;
      if (piece.begin < piece.end) nearest = beyond = lists.distance[piece.begin];
      for (int64_t p = piece.begin; p < piece.end; ++beyond) {
        terms.start(shells[beyond]);
        for (; p < piece.end && lists.distance[p] == beyond; ++p) terms.add(grad[lists.node[p]], 1);
        terms.finish();
      }
      if (grad_values && !piece.starts) spare[task].resize((end - begin) * width);
      for (int64_t row = begin; row < end; ++row) {
        const int32_t type = g.type_of_row[row];
        if (grad_values) {
          terms.start(piece.starts ? grad_values[row] : spare[task].data() + (row - begin) * width);
          for (int k = nearest; k < beyond; ++k) terms.add(shells[k], weight[type][k]);
          terms.finish();
        }
        if (!grad_weight) continue;
        T* by_hop = grad_weight.part(task)[type];
        for (int k = nearest; k < beyond; ++k) by_hop[k] += dot(values[row], shells[k], width);
      }
    });
  });
  grad_weight.merge();
  if (!grad_values) return;
  for (int task = 0; task < split.tasks; ++task)
    add_to(grad_values[first_row[split.first(task)]], spare[task].data(), spare[task].size());
  const int64_t used = first_row[grad.rows];
  zero(grad_values[used], (grad_values.rows - used) * width);
}

// body(type, count, share) for each type that reaches a node: its counts, and their weighted sum.
template <class T, class F>
INLINE void arrivals(const int32_t* count, int64_t types, Matrix<const T> weight, F&& body) {
  for (int64_t type = 0; type < types; ++type, count += weight.cols) {
    int32_t any = 0;
    for (int64_t k = 0; k < weight.cols; ++k) any |= count[k];
    if (!any) continue;
    T share = 0;
    for (int64_t k = 0; k < weight.cols; ++k) share += count[k] * weight[type][k];
    if (share != share) {  // a weight that is not finite counts only where an edge arrives
      share = 0;
      for (int64_t k = 0; k < weight.cols; ++k) share += count[k] ? count[k] * weight[type][k] : 0;
    }
    body(type, count, share);
  }
}

template <class T>
void types_forward(const Args& args) {
  const auto values = args.matrix<const T>("values"), weight = args.matrix<const T>("weight");
  const auto out = args.matrix<T>("out");
  const int32_t* counts = args.pointer<const int32_t>("counts");
  const int64_t types = args.integer("types"), stride = types * weight.cols;
  run_ranges(tasks_for(out.rows * (out.cols + stride)), out.rows, [&](int, int64_t i, int64_t end) {
    Terms<T> terms(out.cols);
    for (; i < end; ++i) {
      terms.start(out[i]);
      arrivals(counts + i * stride, types, weight,
               [&](int64_t type, const int32_t*, T share)
                   LAMBDA { terms.add(values[type], share); });
      terms.finish();
    }
  });
}

template <class T>
void types_backward(const Args& args) {
  const auto values = args.matrix<const T>("values"), weight = args.matrix<const T>("weight");
  const auto grad = args.matrix<const T>("grad");
  const int32_t* counts = args.pointer<const int32_t>("counts");
  const int64_t types = args.integer("types"), stride = types * weight.cols;
  const int tasks = tasks_for(grad.rows * (grad.cols + stride));
  SharedSum<T> grad_values(args.into<T>("values"), tasks);
  SharedSum<T> grad_weight(args.into<T>("weight"), tasks);
  run_ranges(tasks, grad.rows, [&](int task, int64_t i, int64_t end) {
    auto &by_column = grad_values.part(task), &by_hop = grad_weight.part(task);
    for (; i < end; ++i) {
      arrivals(counts + i * stride, types, weight,
               [&](int64_t type, const int32_t* count, T share) LAMBDA {
                 if (grad_values) add_to(by_column[type], grad[i], grad.cols, share);
                 if (!grad_weight) return;
                 T *total = by_hop[type], product = dot(values[type], grad[i], grad.cols);
                 if (product - product == 0)
                   for (int64_t k = 0; k < weight.cols; ++k) total[k] += count[k] * product;
                 else
                   for (int64_t k = 0; k < weight.cols; ++k) total[k] += count[k] ? product : 0;
               });
    }
  });
  grad_values.merge();
  grad_weight.merge();
}

const Export exports[] = {
    {"khop_propagate_forward", forward<float>, forward<double>},
    {"khop_propagate_backward", backward<float>, backward<double>},
    {"khop_propagate_types_forward", types_forward<float>, types_forward<double>},
    {"khop_propagate_types_backward", types_backward<float>, types_backward<double>},
};

}  // namespace
