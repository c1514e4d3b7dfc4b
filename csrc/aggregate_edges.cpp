// Sums by target of messages that each edge forms anew: reference/aggregate.py has both kinds.
// Backward walks by source, and widens the edge features again.
#include "graph.h"
#include "product.h"
#include "segments.h"

namespace {

constexpr int kBlock = 96;  // edges that one product widens
constexpr int kAhead = 6;   // edges between a prefetch and its use

// The edge features and their map, which gives each edge `width` channels.
template <class T>
struct Features {
  const Matrix<const T> edge, map;
  const int64_t width;
  const Packed<T> widen;

  Features(const Args& args, int64_t width)
      : edge(args.matrix<const T>("edge")),
        map(args.matrix<const T>("edge_map")),
        width(width),
        widen(map.data, map.present, 0, map.cols, 1, width, map.cols) {}
};

// A task's edges, a block at a time. `edge_at(i)` is the edge at position i of the walk.
template <class T, class EdgeAt>
class Block {
 public:
  Block(const Features<T>& features, EdgeAt edge_at, int64_t begin, int64_t end)
      : narrow(features.map ? kBlock : 0, features.map.cols, kUnset),
        wide(features.map ? kBlock : 1, features.width),
        first(begin),
        features_(features),
        edge_at_(edge_at),
        end_(end) {}

  INLINE bool holds(int64_t i) const { return i < first + count; }

  void advance() {
    const auto &edge = features_.edge, &map = features_.map;
    first += count, count = std::min<int64_t>(kBlock, end_ - first);
    known_ = edge ? std::min<int64_t>(kBlock + kAhead, end_ - first) : 0;
    for (int64_t k = 0; k < known_; ++k) edges[k] = edge_at_(first + k);
    if (!map) return;
    for (int64_t k = 0; k < count; ++k) {
      fetch_after(k);
      each<T>(edge.cols, [&](auto at) LAMBDA { at.set(narrow[k], at(edge[edges[k]])); });
    }
    product<T>({narrow[0], narrow.stride, 1}, features_.widen[0], wide[0], wide.stride, count,
               edge.cols, features_.width, false);
  }

  // The widened features of the block's edge k.
  INLINE const T* operator[](int64_t k) const {
    if (features_.map) return wide[k];
    fetch_after(k);
    return features_.edge ? features_.edge[edges[k]] : wide[0];
  }

  const Scratch<T> narrow, wide;
  int64_t first, count = 0;
  int32_t edges[kBlock + kAhead];

 private:
  INLINE void fetch_after(int64_t k) const {
    if (k + kAhead < known_) prefetch(features_.edge[edges[k + kAhead]], features_.edge.cols);
  }
  const Features<T>& features_;
  EdgeAt edge_at_;
  int64_t end_, known_ = 0;
};

template <class T, bool Gated>
struct Messages {
  const Graph g;
  const Matrix<const T> values;
  const int64_t width;
  const Features<T> features;
  Matrix<const T> source_gate, target_gate;
  const Scratch<T> bias;

  explicit Messages(const Args& args)
      : g(args),
        values(args.matrix<const T>("values")),
        width(values.cols),
        features(args, Gated ? 2 * width : width),
        bias(1, width) {
    if (Gated) {
      source_gate = args.matrix<const T>("source_gate");
      target_gate = args.matrix<const T>("target_gate");
    } else if (const T* given = args.pointer<const T>("edge_bias")) {
      copy(bias[0], given, width);
    }
  }

  // body(at, message's parts) for each vector of columns: the sum before the ReLU, or the gate and
  // what it multiplies.
  template <class F>
  INLINE void each_part(int64_t source, int64_t target, const T* edge, F&& body) const {
    const T *value = values[source], *shift = bias[0];
    const T *near = target_gate[target], *far = source_gate[source], *second = edge + width;
    each<T>(width, [&](auto at) LAMBDA {
      if constexpr (Gated)
        body(at, at(value) + at(second), vsigmoid(at(near) + at(far) + at(edge)));
      else
        body(at, at(value) + at(shift) + at(edge), Vec<T>{});
    });
  }

  int64_t cost() const { return width * (Gated ? 4 : 1) + features.map.rows; }
};

template <class T, bool Gated>
void forward(const Args& args) {
  const Messages<T, Gated> op(args);
  const Graph& g = op.g;
  const Split split(g.target_ptr, g.num_targets, g.num_targets, 1, op.cost());
  const SplitRows<T> out(args.matrix<T>("out"), split), slope(args.matrix<T>("slope"), split);
  run_tasks(split.tasks, [&](int task) {
    const int64_t end = split.position(task + 1);
    auto edge_at = [&](int64_t slot) { return g.edge_of_slot[slot]; };
    Block block(op.features, edge_at, split.position(task), end);
    RunSum<T> totals(out, task), slopes(slope, task);
    split.pieces(task, [&](const Piece& piece) {
      const int64_t target = piece.segment;
      totals[target], slopes[target];
      for (int64_t slot = piece.begin; slot < piece.end; ++slot) {
        if (!block.holds(slot)) block.advance();
        if (slot + kAhead < end) {
          prefetch(op.values[g.source_of_slot[slot + kAhead]], op.width);
          if (Gated) prefetch(op.source_gate[g.source_of_slot[slot + kAhead]], op.width);
        }
        T *total = totals[target], *steep = Gated ? slopes[target] : nullptr;
        auto add = [&](auto at, Vec<T> value, Vec<T> gate) LAMBDA {
          at.add(total, Gated ? gate * value : larger(value, Vec<T>{}));
          if (Gated) at.add(steep, gate * (1 - gate) * value);
        };
        op.each_part(g.source_of_slot[slot], target, block[slot - block.first], add);
      }
    });
  });
  out.merge(), slope.merge();
}

template <class T, bool Gated>
void backward(const Args& args) {
  const Messages<T, Gated> op(args);
  const Graph& g = op.g;
  const auto grad = args.matrix<const T>("grad"), map = op.features.map;
  const auto d_edge = args.into<T>("edge"), d_map = args.into<T>("edge_map");
  const int64_t width = op.width, wide = op.features.width, depth = map.cols;
  const Split split(g.source_ptr, g.num_sources, g.num_sources, 1, op.cost());
  const SplitRows<T> d_values(args.into<T>("values"), split);
  const SplitRows<T> d_gates(args.into<T>("source_gate"), split);
  const Packed<T> narrow(map.data, map && d_edge, 0, wide, depth, depth, 1);
  std::vector<T> transposed(d_map ? depth * wide : 0);  // narrow features make few, long rows
  SharedSum<T> d_transposed({transposed.data(), depth, wide, d_map.present}, split.tasks);

  run_tasks(split.tasks, [&](int task) {
    const int64_t end = split.position(task + 1);
    auto edge_at = [&](int64_t i) { return g.edge_of_slot[g.slot_by_source[i]]; };
    Block block(op.features, edge_at, split.position(task), end);
    const Scratch<T> d_wide(map ? kBlock : 1, wide), unwanted(2, width);
    auto finish_block = [&] {
      if (!map || !block.count) return;
      if (d_map) {
        const Scratch<T>& total = d_transposed.part(task).recent;
        product<T>({block.narrow[0], 1, block.narrow.stride},
                   Right<T>::rows(d_wide[0], d_wide.stride), total[0], total.stride, depth,
                   block.count, wide, true);
      }
      if (!d_edge) return;
      product<T>({d_wide[0], d_wide.stride, 1}, narrow[0], block.narrow[0], block.narrow.stride,
                 block.count, wide, depth, false);
      for (int64_t k = 0; k < block.count; ++k)
        copy(d_edge[block.edges[k]], block.narrow[k], depth);
    };
    RunSum<T> value_sums(d_values, task), gate_sums(d_gates, task);
    split.pieces(task, [&](const Piece& piece) {
      const int64_t source = piece.segment;
      value_sums[source], gate_sums[source];
      for (int64_t i = piece.begin; i < piece.end; ++i) {
        if (!block.holds(i)) finish_block(), block.advance();
        const int64_t k = i - block.first, target = g.target_by_source[i];
        if (i + kAhead < end) {
          prefetch(grad[g.target_by_source[i + kAhead]], width);
          if (Gated) prefetch(op.target_gate[g.target_by_source[i + kAhead]], width);
          if (d_edge && !map) prefetch(d_edge[block.edges[k + kAhead]], wide);
        }
        T* d_value = d_values ? value_sums[source] : unwanted[0];
        T* d_gate = d_gates ? gate_sums[source] : unwanted[1];
        T* d_own = map ? d_wide[k] : d_edge ? d_edge[block.edges[k]] : d_wide[0];
        const T* upstream = grad[target];
        op.each_part(source, target, block[k], [&](auto at, Vec<T> value, Vec<T> gate) LAMBDA {
          const Vec<T> share = Gated ? at(upstream) * gate : value <= 0 ? Vec<T>{} : at(upstream);
          at.add(d_value, share), at.set(d_own + Gated * width, share);
          if constexpr (Gated) {
            const Vec<T> d_logit = share * (1 - gate) * value;
            at.add(d_gate, d_logit), at.set(d_own, d_logit);
          }
        });
      }
    });
    finish_block();
  });
  d_values.merge(), d_gates.merge(), d_transposed.merge();
  for (int64_t row = 0; row < d_map.rows; ++row)
    for (int64_t k = 0; k < depth; ++k) d_map[row][k] = transposed[k * wide + row];
}

const Export exports[] = {
    {"rectified_sum_forward", forward<float, false>, forward<double, false>},
    {"rectified_sum_backward", backward<float, false>, backward<double, false>},
    {"gated_sum_forward", forward<float, true>, forward<double, true>},
    {"gated_sum_backward", backward<float, true>, backward<double, true>}};

}  // namespace
