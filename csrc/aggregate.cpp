// out[i] = the sum over edges e from j to i of factor(e) * values[line(e)], where the factor is
// weight[e] over the norm. Backward is the same sum by line, of grad[i]; and
// d_weight[e] = grad[i] . values[line(e)] over the norm, also for a dropped loop.
#include <cmath>

#include "graph.h"
#include "segments.h"

namespace {

enum Norm { kSum, kMean, kSymmetric };
constexpr int kHeld = 8;   // vectors of a sum that stay in registers
constexpr int kAhead = 8;  // members between a prefetch and its use

// Up to a chunk of a segment's terms, which are then summed in registers.
template <class T>
class Terms {
 public:
  explicit Terms(int64_t width) : width_(width) {}

  INLINE void start(T* to) { to_ = to, adds_ = false; }
  INLINE void add(const T* line, T factor) {
    if (count_ == kChunk) finish();
    lines_[count_] = line, factors_[count_++] = factor;
  }
  void finish() {
    int64_t column = 0;
    for (; width_ - column > kHeld * kLanes<T>; column += kHeld * kLanes<T>)
      sum_columns<kHeld, false>(column, 0);
    sum_last<kHeld>(column, width_ - column);
    count_ = 0, adds_ = true;
  }

 private:
  template <int Vectors>
  INLINE void sum_last(int64_t column, int size) {
    if constexpr (Vectors > 0)
      if (size < Vectors * kLanes<T>) return sum_last<Vectors - 1>(column, size);
    const int rest = size - Vectors * kLanes<T>;
    rest ? sum_columns<Vectors, true>(column, rest) : sum_columns<Vectors, false>(column, 0);
  }

  template <int Vectors, bool HasTail>
  INLINE void sum_columns(int64_t column, int rest) {
    Vec<T> total[Vectors + 1] = {};
    auto each_vector = [&](auto&& body) LAMBDA {
      UNROLL for (int v = 0; v < Vectors; ++v) body(Whole<T>{column + v * kLanes<T>}, total[v]);
      if (HasTail) body(Tail<T>{column + Vectors * kLanes<T>, rest}, total[Vectors]);
    };
    for (int k = 0; k < count_; ++k)
      each_vector([&](auto at, Vec<T>& sum) LAMBDA { sum += factors_[k] * at(lines_[k]); });
    each_vector([&](auto at, Vec<T>& sum) LAMBDA { adds_ ? at.add(to_, sum) : at.set(to_, sum); });
  }

  const int64_t width_;
  T* to_ = nullptr;
  bool adds_ = false;
  int count_ = 0;
  const T* lines_[kChunk];
  T factors_[kChunk];
};

template <class T>
struct Weighted {
  const Graph g;
  const Matrix<const T> values;
  const T* weight;
  const Matrix<const T> scale;  // each target's factor, and the weight of its self edge
  const int64_t norm;

  explicit Weighted(const Args& args)
      : g(args),
        values(args.matrix<const T>("values")),
        weight(args.pointer<const T>("weight")),
        scale(args.matrix<const T>("scale")),
        norm(args.integer("norm")) {}

  INLINE T over_norm(int64_t line, int64_t target) const {
    return norm == kSum ? 1 : norm == kMean ? scale[target][0] : scale[target][0] * scale[line][0];
  }
  INLINE T of_self(int64_t node) const { return scale[node][1] * over_norm(node, node); }
};

template <class T>
void fill_scale(const Weighted<T>& op, T self_weight, Matrix<T> scale) {
  const Graph& g = op.g;
  const bool weighs = op.norm == kSymmetric && op.weight;
  const int tasks = tasks_for(g.num_targets + (weighs || g.drop_loops) * g.num_edges);
  run_ranges(tasks, g.num_targets, [&](int, int64_t begin, int64_t end) {
    for (int64_t target = begin; target < end; ++target) {
      const int64_t first = g.target_ptr[target], last = g.target_ptr[target + 1];
      double degree = weighs ? 0 : last - first;
      T own = self_weight;
      for (int64_t slot = first; weighs && slot < last; ++slot) {
        const T weight = op.weight[g.edge_of_slot[slot]];
        const bool dropped = g.drop_loops && g.source_of_slot[slot] == target;
        own = dropped ? weight : own, degree += dropped ? 0 : weight;
      }
      if (!weighs && g.drop_loops) {
        const int64_t loops = std::count(g.source_of_slot + first, g.source_of_slot + last, target);
        degree -= loops, own = loops ? 1 : own;
      }
      if (target < g.num_self) degree += own;
      scale[target][0] = degree == 0 ? 0 : 1 / (op.norm == kMean ? degree : std::sqrt(degree));
      scale[target][1] = own;
    }
  });
}

template <class T>
void forward(const Args& args) {
  const Weighted<T> op(args);
  const Graph& g = op.g;
  const auto out = args.matrix<T>("out");
  if (op.norm != kSum) fill_scale(op, T(args.real("self_weight")), args.matrix<T>("scale"));
  const int32_t* lines = g.lines == kPerRow ? g.row_of_slot : g.source_of_slot;
  const Split split(g.target_ptr, g.num_targets, g.num_targets, 2, out.cols);
  const SplitRows<T> rows(out, split);
  run_tasks(split.tasks, [&](int task) {
    Terms<T> terms(out.cols);
    split.pieces(task, [&](const Piece& piece) {
      const int64_t target = piece.segment;
      terms.start(rows(task, target));
      for (int64_t slot = piece.begin; slot < piece.end; ++slot) {
        const int64_t line = lines[slot];
        if (g.drop_loops && line == target) continue;
        if (slot + kAhead < g.num_edges) __builtin_prefetch(op.values[lines[slot + kAhead]]);
        const T weight = op.weight ? op.weight[g.edge_of_slot[slot]] : 1;
        terms.add(op.values[line], weight * op.over_norm(line, target));
      }
      if (piece.starts && target < g.num_self) terms.add(op.values[target], op.of_self(target));
      terms.finish();
    });
  });
  rows.merge();
}

template <class T>
void backward(const Args& args) {
  const Weighted<T> op(args);
  const Graph& g = op.g;
  const auto grad = args.matrix<const T>("grad");
  T* d_weight = args.into<T>("weight").data;
  const int32_t* ptr = g.lines == kPerRow ? g.row_ptr : g.source_ptr;
  auto edge_at = [&](int64_t i) { return g.edge_of_slot[g.slot_by_source[i]]; };
  const Split split(ptr, op.values.rows, op.values.rows, 2, grad.cols);
  const SplitRows<T> d_values(args.into<T>("values"), split);
  run_tasks(split.tasks, [&](int task) {
    Terms<T> terms(d_values.cols());
    // In a loop of their own, these scattered reads overlap.
    const int64_t first = split.position(task), count = split.position(task + 1) - first;
    std::vector<T> weights(op.weight ? count : 0);
    for (size_t k = 0; k < weights.size(); ++k) weights[k] = op.weight[edge_at(first + k)];
    split.pieces(task, [&](const Piece& piece) {
      const int64_t line = piece.segment;
      terms.start(d_values(task, line));
      for (int64_t i = piece.begin; i < piece.end; ++i) {
        const int64_t target = g.target_by_source[i];
        const bool dropped = g.drop_loops && line == target;
        const T share = op.over_norm(line, target);
        if (i + kAhead < g.num_edges) __builtin_prefetch(grad[g.target_by_source[i + kAhead]]);
        if (d_weight) d_weight[edge_at(i)] = share * dot(grad[target], op.values[line], grad.cols);
        if (!dropped) terms.add(grad[target], op.weight ? share * weights[i - first] : share);
      }
      if (piece.starts && line < g.num_self) terms.add(grad[line], op.of_self(line));
      terms.finish();
    });
  });
  d_values.merge();
}

const Export exports[] = {{"weighted_sum_forward", forward<float>, forward<double>},
                          {"weighted_sum_backward", backward<float>, backward<double>}};

}  // namespace
