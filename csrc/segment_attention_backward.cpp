// Attention's backward. A pass over targets recomputes the softmax and leaves each edge's d_score
// and alpha; a pass over sources then sums the gradients of keys and values. No atomics.
#include "segment_attention.h"

namespace {

// to += sum over heads of weights[h] * probes^h. This reads most of backward's bytes, so it fetches
// the `next` probes at the pace at which it uses these.
template <class T>
__attribute__((noinline)) void add_probes(T* to, const T* weights, const T* probes, const T* next,
                                          int64_t heads, int64_t width) {
  auto add = [&](auto at_once) LAMBDA {
    constexpr int count = decltype(at_once)::value;
    for (; heads >= count; heads -= count) {
      Vec<T> factors[count];
      UNROLL for (int j = 0; j < count; ++j) factors[j] = splat<Vec<T>>(weights[j]);
      each<T>(width, [&](auto at) LAMBDA {
        UNROLL for (int i = 0; i < count * VECTOR_BYTES; i += 64)
            __builtin_prefetch((const char*)(next + count * at.column) + i);
        Vec<T> total = at(to);
        UNROLL for (int j = 0; j < count; ++j) total += factors[j] * at(probes + j * width);
        at.set(to, total);
      });
      weights += count, probes += count * width, next += count * width;
    }
  };
  add(std::integral_constant<int, 4>{});
  add(std::integral_constant<int, 2>{});
  add(std::integral_constant<int, 1>{});
}

template <class T, Score S>
class Backward {
  using Q = Quad<T>;

 public:
  Backward(const Attention<T>& op, const Args& args)
      : op(op),
        g(op.g),
        args(args),
        grad(args.matrix<const T>("grad")),
        grad_weights(args.matrix<const T>("grad_weights")),
        terms(args.matrix<T>("terms")),
        projected(args.matrix<T>("projected")) {}

  void over_targets() const {
    const auto d_query = args.into<T>("query");
    const Split split = op.by_target();
    const SplitRows<T> query_rows(d_query, split);
    Matrix<T> weight_rows = args.into<T>("weight");
    if (S == kAdditive) weight_rows.rows = 1, weight_rows.cols = op.query.cols;
    SharedSum<T> d_weight(weight_rows, split.tasks);
    const auto edge_rows = args.into<T>("edge_key");
    SharedSum<T> d_edge(edge_rows, split.tasks, g.first_shared_line(op.edge_key.rows));
    for (int64_t e = 0; edge_rows && g.drop_loops && g.lines != kPerRow && e < g.num_edges; ++e)
      if (g.source[e] == g.target[e]) zero(edge_rows[e], edge_rows.cols);
    const int64_t width = op.key_width, full = op.key.cols, wide = op.heads * full;
    const Packed<T> back(op.weight.data, S == kProjected ? op.heads : 0, width * full, full, 1,
                         width, full);

    std::vector<std::vector<HubPart<Q>>> parts(split.tasks);
    if (split.cuts()) {
      run_tasks(split.tasks, [&](int task) {
        EdgeChunk<T> edges(op);
        const Scratch<T> probe(1, S == kProjected ? wide : 0);
        split.cut_pieces(task, [&](const Piece& piece) {
          if (S == kProjected) op.project(piece.segment, 1, probe[0], 0);
          parts[task].push_back({piece.segment, std::vector<Running<Q>>(op.groups.size())});
          recompute(piece, edges, probe[0], parts[task].back().states.data(), false);
        });
      });
    }

    run_tasks(split.tasks, [&](int task) {
      EdgeChunk<T> edges(op);
      const int64_t block = S == kProjected ? kTargetBlock : 0;
      const Scratch<T> probes(block, wide, kUnset), d_probes(block, wide, kUnset),
          d_queries(kTargetBlock, op.query.cols);
      const Scratch<T> unused(1, op.query.cols), d_vector(1, op.query.cols);
      auto& edge_sum = d_edge.part(task);
      auto& weight_sum = d_weight.part(task);
      std::vector<Running<Q>> states(op.groups.size());
      Q d_scores[kChunk + 1];
      T* to_edge[kChunk + 1];

      // Turns a chunk's terms into (d_score, alpha), and sums what belongs to the target.
      auto take_chunk = [&](int64_t target, int64_t row, bool first, bool weighed) {
        const T *q = op.query[target], *d_out = grad[target];
        T* d_q = d_queries[row];
        for (int i = 0; i < edges.count; ++i)
          to_edge[i] = d_edge ? edge_sum[edges.table[i]] : unused[0];
        if (S == kAdditive && first) zero(d_q, op.query.cols);
        for (const HeadGroup& group : op.groups) {
          const Running<Q>& state = states[group.index];
          const Q inverse = state.inverse(), mean = state.dot * inverse;
          for (int i = 0; i < edges.count; ++i) {
            T *left = terms[edges.slot[i]] + group.first, *right = left + terms.cols / 2;
            Q alpha = (weighed ? load<Q>(left) : state.weight(load<Q>(left))) * inverse;
            d_scores[i] = alpha * (load<Q>(right) - mean) * op.scale;
            if (op.dropout) alpha *= op.keep(group, edges.id[i]);
            store(left, d_scores[i]), store(right, alpha);
            if constexpr (S == kAdditive) {
              const T *k = edges.key[i], *edge = edges.edge[i];
              T *d_a = to_edge[i], *d_w = d_vector[0];
              each_head<T>(group.first, group.count, width, [&](auto at, int64_t h) LAMBDA {
                const auto sum = edge ? at(q) + (at(k) + at(edge)) : at(q) + at(k);
                const T d_score = left[h - group.first];
                const auto d_sum = op.leaky(sum, d_score * at(op.weight.data));
                at.add(d_q, d_sum), at.add(d_w, d_score * op.leaky(sum, sum));
                if (edge) at.add(d_a, d_sum);
              });
            } else if (d_edge) {
              add_by_head(to_edge[i], left, q, group.first, group.count, width);
              if (op.edge_in_value)
                add_by_head(to_edge[i], right, d_out, group.first, group.count, width);
            }
          }
          if (S == kProjected)
            weighted_sum<true>(d_probes[row], full, group, edges.key, d_scores, edges.count, full,
                               !first);
          if (S == kDot)
            weighted_sum<false>(d_q, width, group, edges.key, d_scores, edges.count, width, !first);
          if (S != kAdditive && op.edge_key)
            weighted_sum<false>(d_q, width, group, edges.edge, d_scores, edges.count, width,
                                S == kDot || !first);
        }
        if (S == kAdditive && d_weight) {
          add_to(weight_sum[0], d_vector[0], op.query.cols);
          zero(d_vector[0], op.query.cols);
        }
      };

      for (int64_t first = split.first(task); first < split.last(task); first += kTargetBlock) {
        const int64_t count = std::min<int64_t>(kTargetBlock, split.last(task) - first);
        if (S == kProjected) op.project(first, count, probes[0], probes.stride);
        for (int64_t row = 0; row < count; ++row) {
          const Piece piece = split.piece(task, first + row);
          const T* probe = S == kProjected ? probes[row] : nullptr;
          if (S == kProjected && projected && piece.starts)
            copy(projected[piece.segment], probe, wide);
          const bool single = piece.whole && piece.end - piece.begin <= kChunk;
          if (piece.whole)
            recompute(piece, edges, probe, states.data(), single);
          else
            states = merge_hub<Q>(parts, piece.segment);
          if (single)
            take_chunk(piece.segment, row, true, true);
          else
            edges.each_chunk(piece,
                             [&](bool head) { take_chunk(piece.segment, row, head, false); });
        }
        for (int64_t h = 0; S == kProjected && h < op.heads; ++h) {
          const T* d_probe = d_probes[0] + h * full;
          if (d_query)
            product<T>({d_probe, d_probes.stride, 1}, back[h], d_queries[0] + h * width,
                       d_queries.stride, count, full, width, op.edge_key.present);
          if (d_weight)
            product<T>({op.query[first] + h * width, 1, op.query.cols},
                       Right<T>::rows(d_probe, d_probes.stride), weight_sum.recent[h * width],
                       weight_sum.recent.stride, width, count, full, true);
        }
        for (int64_t row = 0; d_query && row < count; ++row)
          copy(query_rows(task, first + row), d_queries[row], op.query.cols);
      }
    });
    query_rows.merge(), d_weight.merge(), d_edge.merge();
  }

  void over_sources() const {
    const auto d_key = args.into<T>("key"), d_value = args.into<T>("value");
    const auto d_residual = args.into<T>("residual");
    if (!d_key && !d_value && !d_residual) return;
    const int64_t nodes =
        g.lines == kPerSource
            ? op.key.rows
            : std::max({g.num_sources, g.self_offset + g.num_self, op.residual.rows});
    const Split split(g.source_ptr, g.num_sources, nodes, 1, 2 * grad.cols + 32);
    SplitRows<T> key_rows(d_key, split.tasks), value_rows(d_value, split.tasks);
    const SplitRows<T> residual_rows(d_residual, split);
    auto row_at = [&](int64_t i) { return g.row_of_slot[g.slot_by_source[i]]; };
    for (int task = 1; task < split.tasks; ++task) {
      const int64_t i = split.position(task);
      if (!split.cut(task) || g.lines == kPerEdge) continue;
      if (g.lines == kPerRow && row_at(i - 1) != row_at(i)) continue;
      const int64_t line = g.lines == kPerRow ? row_at(i) : split.first(task);
      key_rows.continues(task, line), value_rows.continues(task, line);
    }
    for (const Matrix<T>& out : {d_key, d_value})
      if (out && g.lines == kPerRow)
        zero(out[g.used_lines()], (g.num_rows - g.used_lines()) * out.cols);

    run_tasks(split.tasks, [&](int task) {
      RunSum<T> key_sum(key_rows, task), value_sum(value_rows, task), x_sum(residual_rows, task);
      const Scratch<T> d_message(1, op.key.cols);

      auto take_edge = [&](int64_t source, int64_t target, int64_t slot, int64_t line,
                           int64_t next) LAMBDA {
        const T *d_score = terms[slot], *alpha = d_score + terms.cols / 2;
        auto id = [&]() -> int64_t { return slot < g.num_edges ? g.edge_of_slot[slot] : slot; };
        if (d_value) add_by_head(value_sum[line], alpha, grad[target], 0, op.heads, op.value_width);
        if (!d_key && !d_residual) return;
        T* to = op.residual ? d_message[0] : key_sum[line];
        if (!op.value) add_by_head(to, alpha, grad[target], 0, op.heads, op.value_width);
        const T* edge = nullptr;
        if (S == kAdditive && op.edge_key)
          edge = op.edge_key[slot >= g.num_edges  ? g.self_table_line(target, op.edge_key.rows)
                             : g.lines == kPerRow ? g.type_of_row[line]
                                                  : id()];
        add_key_gradient(to, d_score, target, next, op.key[line], edge);
        if (!op.residual) return;
        if (d_residual) add_to(x_sum[source], to, op.key.cols);
        if (d_key) {
          const Dropout<T> drop = op.message_dropout;
          const uint32_t line_key = drop.line_key(id());
          T* masked = key_sum[line];
          each<T>(op.key.cols,
                  [&](auto at) LAMBDA { at.add(masked, at(to) * drop.mask(line_key, at.column)); });
        }
        zero(to, op.key.cols);
      };

      auto touch = [&](int64_t line) {  // zeroes a line that may get no term
        if (d_key) key_sum[line];
        if (d_value) value_sum[line];
      };

      const int64_t begin = split.position(task), end = split.position(task + 1);
      int64_t row = g.lines == kPerRow && begin < end ? row_at(begin) : 0;
      split.pieces(task, [&](const Piece& piece) {
        const int64_t source = piece.segment, self = piece.starts ? g.self_target(source) : -1;
        if (d_residual) x_sum[source];
        if (g.lines == kPerSource) touch(source);
        for (int64_t i = piece.begin - (self >= 0); i < piece.end; ++i) {
          int64_t target = self, slot = g.num_edges + self, line = g.first_self_line() + self;
          if (i >= piece.begin) {
            if (i + 4 < end) prefetch_edge(g.target_by_source[i + 4], g.slot_by_source[i + 4]);
            target = g.target_by_source[i], slot = g.slot_by_source[i];
            if (g.lines == kPerRow) row += g.row_ptr[row + 1] == i;
            line = g.lines == kPerRow ? row : g.lines == kPerEdge ? g.edge_of_slot[slot] : source;
            if (g.drop_loops && source == target) {
              touch(line);
              continue;
            }
          }
          take_edge(source, target, slot, line, i + 2 < end ? g.target_by_source[i + 2] : target);
        }
      });
    });
    key_rows.merge(), value_rows.merge(), residual_rows.merge();
  }

 private:
  // Fills in a piece's scores and d_alpha. If `weigh`, it is one chunk, and scores are
  // replaced by their unnormalised weights.
  void recompute(const Piece& piece, EdgeChunk<T>& edges, const T* probe, Running<Q>* states,
                 bool weigh) const {
    const T *q = op.query[piece.segment], *d_out = grad[piece.segment];
    const int64_t width = op.value_width;
    edges.each_chunk(piece, [&](bool first) LAMBDA {
      for (const HeadGroup& group : op.groups) {
        Running<Q>& state = states[group.index];
        if (first) state = {};
        Q peak = state.peak, total{}, dot{};
        for (int i = 0; i < edges.count; ++i) {
          if (group.index == 0) edges.prefetch_after(i);
          const Q score = op.template score_of<S>(group, q, probe, edges.key[i], edges.edge[i]);
          peak = larger(peak, score);
          Vec<T> totals[4] = {};
          add_products<false>(totals, group, d_out, width, edges.value[i], width);
          if (S == kDot && op.edge_in_value)
            add_products<false>(totals, group, d_out, width, edges.edge[i], width);
          Q d_alpha = sums<T>(totals);
          if (op.dropout) d_alpha *= op.keep(group, edges.id[i]);
          for (int j = 0; grad_weights && j < group.count; ++j)
            d_alpha[j] += grad_weights[edges.id[i]][group.first + j];
          T* left = terms[edges.slot[i]] + group.first;
          store(left, score), store(left + terms.cols / 2, d_alpha);
        }
        if (first)
          state.peak = peak;
        else
          state.raise(peak);
        for (int i = 0; i < edges.count; ++i) {
          T* left = terms[edges.slot[i]] + group.first;
          const Q weight = state.weight(load<Q>(left));
          total += weight, dot += weight * load<Q>(left + terms.cols / 2);
          if (weigh) store(left, weight);
        }
        state.total += total, state.dot += dot;
      }
    });
  }

  INLINE void add_key_gradient(T* to, const T* d_score, int64_t target, int64_t next, const T* k,
                               const T* edge) const {
    const T* q = op.query[target];
    if constexpr (S == kDot) {
      add_by_head(to, d_score, q, 0, op.heads, op.key_width);
    } else if constexpr (S == kAdditive) {
      each_head<T>(0, op.heads, op.key_width, [&](auto at, int64_t h) LAMBDA {
        const auto sum = edge ? at(q) + (at(k) + at(edge)) : at(q) + at(k);
        at.add(to, op.leaky(sum, d_score[h] * at(op.weight.data)));
      });
    } else {
      add_probes(to, d_score, projected[target], projected[next], op.heads, op.key.cols);
    }
  }

  INLINE void prefetch_edge(int64_t target, int64_t slot) const {
    prefetch(terms[slot], terms.cols);
    prefetch(grad[target], grad.cols);
    if (S != kProjected) prefetch(op.query[target], op.query.cols);
  }

  const Attention<T>& op;
  const Graph& g;
  const Args& args;
  const Matrix<const T> grad, grad_weights;
  // By slot, two halves with a value per head: first score and d_alpha, later d_score and alpha.
  const Matrix<T> terms;
  const Matrix<T> projected;  // [targets, heads * D], for the second pass
};

template <class T>
void backward(const Args& args) {
  const Attention<T> op(args);
  with_score(op.score, [&](auto score) {
    const Backward<T, score> passes(op, args);
    passes.over_targets();
    passes.over_sources();
  });
}

const Export exported{"segment_attention_backward", backward<float>, backward<double>};

}  // namespace
