// alpha = softmax(src) within segments; in backward, alpha * (grad - sum(alpha * grad)).
#include "segments.h"
#include "softmax.h"

namespace {

// V is a whole vector, or exactly as wide as src.
template <class T, bool Backward, class V>
void normalise(const Args& args) {
  const auto src = args.matrix<const T>("src");
  const auto grad = Backward ? args.matrix<const T>("grad") : Matrix<const T>{};
  const auto out = Backward ? args.into<T>("src") : args.matrix<T>("out");
  const auto ptr = args.matrix<const int32_t>("ptr");
  const int32_t* members = args.pointer<const int32_t>("members");
  const Split split(ptr.data, ptr.cols - 1, ptr.cols - 1, 0, std::max<int64_t>(src.cols, 8));
  auto line = [&](int64_t i) -> int64_t { return members ? members[i] : i; };
  auto columns = [&](auto&& body) LAMBDA {
    if constexpr (std::is_same_v<V, Vec<T>>)
      each<T>(src.cols, body);
    else
      body(Whole<T, V>{0});
  };

  // Leaves the last chunk's weights in `weights`.
  auto gather = [&](const Piece& piece, auto at, V* weights) LAMBDA {
    Running<V> state;
    for (int64_t begin = piece.begin; begin < piece.end; begin += kChunk) {
      const int count = std::min<int64_t>(kChunk, piece.end - begin);
      V peak = state.peak, total{}, dot{};
      for (int i = 0; i < count; ++i) {
        if (members && begin + i + 16 < src.rows) {
          const int64_t ahead = members[begin + i + 16];
          __builtin_prefetch(src[ahead] + at.column), __builtin_prefetch(out[ahead] + at.column);
          if (Backward) __builtin_prefetch(grad[ahead] + at.column);
        }
        peak = larger(peak, weights[i] = at(src[line(begin + i)]));
      }
      if (begin == piece.begin)
        state.peak = peak;
      else
        state.raise(peak);
      for (int i = 0; i < count; ++i) {
        total += weights[i] = state.weight(weights[i]);
        if (Backward) dot += weights[i] * at(grad[line(begin + i)]);
      }
      state.total += total, state.dot += dot;
    }
    return state;
  };
  auto write = [&](const Piece& piece, auto at, const Running<V>& state, const V* weights) LAMBDA {
    const V inverse = state.inverse(), mean = state.dot * inverse;
    for (int64_t i = piece.begin; i < piece.end; ++i) {
      V alpha = (weights ? weights[i - piece.begin] : state.weight(at(src[line(i)]))) * inverse;
      if (Backward) alpha *= at(grad[line(i)]) - mean;
      at.set(out[line(i)], alpha);
    }
  };

  std::vector<std::vector<HubPart<V>>> parts(split.tasks);
  run_tasks(split.tasks, [&](int task) {
    V weights[kChunk];
    split.pieces(task, [&](const Piece& piece) {
      if (piece.whole && piece.begin == piece.end) return;
      if (!piece.whole) parts[task].push_back({piece.segment, {}});
      columns([&](auto at) LAMBDA {
        const Running<V> state = gather(piece, at, weights);
        if (!piece.whole) return parts[task].back().states.push_back(state);
        write(piece, at, state, piece.end - piece.begin <= kChunk ? weights : nullptr);
      });
    });
  });
  if (!split.cuts()) return;
  run_tasks(split.tasks, [&](int task) {
    split.cut_pieces(task, [&](const Piece& piece) {
      const auto states = merge_hub<V>(parts, piece.segment);
      columns([&](auto at) { write(piece, at, states[at.column / kLanes<T>], nullptr); });
    });
  });
}

template <class T, bool Backward>
void segment_softmax(const Args& args) {
  const int64_t cols = args.matrix<const T>("src").cols;
  if (cols == 4)
    normalise<T, Backward, Quad<T>>(args);
  else
    normalise<T, Backward, Vec<T>>(args);
}

const Export exports[] = {
    {"segment_softmax_forward", segment_softmax<float, false>, segment_softmax<double, false>},
    {"segment_softmax_backward", segment_softmax<float, true>, segment_softmax<double, true>}};

}  // namespace
