// Attention's forward: scores, online softmax and the weighted sum, target by target.
#include "segment_attention.h"

namespace {

template <class T>
struct HubSum : HubPart<Quad<T>> {
  std::vector<T> sum;  // normalised within the piece
};

static_assert(std::is_nothrow_move_constructible_v<HubSum<float>>, "a sum must stay in place");

template <class T, Score S>
void attend(const Attention<T>& op, const Args& args) {
  using Q = Quad<T>;
  const auto out = args.matrix<T>("out"), scores = args.matrix<T>("scores");
  const auto peaks = args.matrix<T>("peak"), inverses = args.matrix<T>("inverse_sum");
  const int64_t width = op.value_width;
  const Split split = op.by_target();
  std::vector<std::vector<HubSum<T>>> parts(split.tasks);

  auto report = [&](int64_t target, const Running<Q>* states) {
    for (int64_t h = 0; scores && h < op.heads; ++h) {
      peaks[target][h] = states[h / 4].shift()[h % 4];
      inverses[target][h] = states[h / 4].inverse()[h % 4];
    }
  };

  run_tasks(split.tasks, [&](int task) {
    EdgeChunk<T> edges(op);
    Probes<T> queries(op.query, &op.key_map, &op.edge_map, kTargetBlock);
    // A weight on the values meets each head's sum of whole lines, a block of targets at a time.
    const HeadMap<T>& map = op.edge_in_value ? op.edge_map : op.value_map;
    const Scratch<T> spread = map.block(kTargetBlock), mapped(map ? kTargetBlock : 0, out.cols);
    std::vector<Running<Q>> states(op.groups.size());
    Q weights[kChunk + 1];

    // `sum` is normalised after every chunk, so a short segment writes it just once.
    auto take_chunk = [&](const HeadGroup& group, const Probe<T>& query, T* sum, T* wide,
                          bool first) {
      Running<Q>& state = states[group.index];
      if (first) state = {};
      Q peak = state.peak, total{};
      for (int i = 0; i < edges.count; ++i) {
        if (group.index == 0) edges.prefetch_after(i);
        weights[i] = op.template score_of<S>(group, query, edges.key[i], edges.edge[i]);
        peak = larger(peak, weights[i]);
      }
      for (int i = 0; scores && i < edges.count; ++i)
        for (int j = 0; j < group.count; ++j) scores[edges.id[i]][group.first + j] = weights[i][j];
      if (first)
        state.peak = peak;
      else
        state.raise(peak);
      for (int i = 0; i < edges.count; ++i) total += weights[i] = state.weight(weights[i]);
      const Q earlier = state.total;
      state.total += total;
      const Q inverse = state.inverse();
      for (int i = 0; i < edges.count; ++i)
        weights[i] *= op.dropout ? inverse * op.keep(group, edges.id[i]) : inverse;
      if (!first) {
        const Q share = earlier * inverse;
        auto scale = [&](T* row, int64_t size) {
          each_head<T>(group.first, group.count, size, [&](auto at, int64_t h) LAMBDA {
            at.set(row, at(row) * share[h - group.first]);
          });
        };
        if (!op.value_map) scale(sum, width);
        if (map) scale(wide, map.cols);
      }
      if (map)
        weighted_sum<true>(wide, map.cols, group, op.value_map ? edges.key : edges.edge, weights,
                           edges.count, map.cols, !first);
      if (S == kProjected && op.value_map) return;
      weighted_sum<false>(sum, width, group, edges.value, weights, edges.count, width, !first);
      if (S == kDot && op.edge_in_value && !map)
        weighted_sum<false>(sum, width, group, edges.edge, weights, edges.count, width, true);
    };

    for (int64_t first = split.first(task); first < split.last(task); first += kTargetBlock) {
      const int64_t count = std::min<int64_t>(kTargetBlock, split.last(task) - first);
      T* sums[kTargetBlock];
      queries.fill(first, count);
      for (int64_t row = 0, target = first; row < count; ++row, ++target) {
        const Piece piece = split.piece(task, target);
        if (!piece.whole) parts[task].push_back({{target, {}}, std::vector<T>(out.cols)});
        sums[row] = piece.whole ? out[target] : parts[task].back().sum.data();
        const Probe<T> query = queries[target];
        edges.each_chunk(piece, [&](bool head) LAMBDA {
          for (const HeadGroup& group : op.groups)
            take_chunk(group, query, sums[row], map ? spread[row] : nullptr, head);
        });
        if (piece.whole)
          report(target, states.data());
        else
          parts[task].back().states = states;
      }
      if (!map) continue;
      map.gather(spread, count, mapped, false);
      for (int64_t row = 0; row < count; ++row)
        op.value_map ? copy(sums[row], mapped[row], out.cols)
                     : add_to(sums[row], mapped[row], out.cols);
    }
  });

  int64_t current = -1;
  std::vector<Running<Q>> whole;
  for (const auto& of_task : parts) {
    for (const HubSum<T>& part : of_task) {
      if (part.segment != current) {
        whole = merge_hub<Q>(parts, current = part.segment);
        zero(out[current], out.cols);
        report(current, whole.data());
      }
      for (const HeadGroup& group : op.groups) {
        const Running<Q>&all = whole[group.index], &own = part.states[group.index];
        const Q share = all.weight(own.peak) * own.total * all.inverse();
        add_by_head(out[current], (const T*)&share, part.sum.data(), group.first, group.count,
                    width);
      }
    }
  }
}

template <class T>
void forward(const Args& args) {
  const Attention<T> op(args, false);
  with_score(op.score, [&](auto score) { attend<T, score>(op, args); });
}

const Export exported{"segment_attention_forward", forward<float>, forward<double>};

}  // namespace
