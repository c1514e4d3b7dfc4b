// Attention's forward: scores, online softmax and the weighted sum, target by target.
#include "segment_attention.h"

namespace {

template <class T>
struct HubSum : HubPart<Quad<T>> {
  std::vector<T> sum;  // normalised within the piece
};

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
    const Scratch<T> projected(S == kProjected ? kTargetBlock : 0, op.heads * op.key.cols, kUnset);
    std::vector<Running<Q>> states(op.groups.size());
    Q weights[kChunk + 1];

    // `sum` is normalised after every chunk, so a short segment writes it just once.
    auto take_chunk = [&](const HeadGroup& group, const T* q, const T* probe, T* sum, bool first) {
      Running<Q>& state = states[group.index];
      if (first) state = {};
      Q peak = state.peak, total{};
      for (int i = 0; i < edges.count; ++i) {
        if (group.index == 0) edges.prefetch_after(i);
        weights[i] = op.template score_of<S>(group, q, probe, edges.key[i], edges.edge[i]);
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
        each_head<T>(group.first, group.count, width, [&](auto at, int64_t h) LAMBDA {
          at.set(sum, at(sum) * share[h - group.first]);
        });
      }
      weighted_sum<false>(sum, width, group, edges.value, weights, edges.count, width, !first);
      if (S == kDot && op.edge_in_value)
        weighted_sum<false>(sum, width, group, edges.edge, weights, edges.count, width, true);
    };

    split.pieces(task, [&](const Piece& piece) {
      const int64_t target = piece.segment, row = (target - split.first(task)) % kTargetBlock;
      if (S == kProjected && row == 0)
        op.project(target, std::min<int64_t>(kTargetBlock, split.last(task) - target), projected[0],
                   projected.stride);
      if (!piece.whole) parts[task].push_back({{target, {}}, std::vector<T>(out.cols)});
      T* sum = piece.whole ? out[target] : parts[task].back().sum.data();
      const T* probe = S == kProjected ? projected[row] : nullptr;
      edges.each_chunk(piece, [&](bool first) LAMBDA {
        for (const HeadGroup& group : op.groups)
          take_chunk(group, op.query[target], probe, sum, first);
      });
      if (piece.whole)
        report(target, states.data());
      else
        parts[task].back().states = states;
    });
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
  const Attention<T> op(args);
  with_score(op.score, [&](auto score) { attend<T, score>(op, args); });
}

const Export exported{"segment_attention_forward", forward<float>, forward<double>};

}  // namespace
