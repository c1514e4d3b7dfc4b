// Attention's backward. A pass over targets recomputes the softmax and leaves each edge's d_score
// and alpha; a pass over sources then sums the gradients of keys and values. No atomics.
#include "segment_attention.h"

namespace {

// to = sum over heads of weights[h] * probes^h, plus itself if `Adds`. This can read most of
// backward's bytes, so it fetches any `next` probes at the pace at which it uses these.
template <bool Adds, class T>
__attribute__((noinline)) void add_probes(T* to, const T* weights, const T* probes,
                                          const void* next, int64_t heads, int64_t width) {
  const T* ahead = next ? static_cast<const T*>(next) : probes;
  bool adds = Adds;
  auto add = [&](auto at_once) LAMBDA {
    constexpr int count = decltype(at_once)::value;
    for (; heads >= count; heads -= count) {
      Vec<T> factors[count];
      UNROLL for (int j = 0; j < count; ++j) factors[j] = splat<Vec<T>>(weights[j]);
      each<T>(width, [&](auto at) LAMBDA {
        UNROLL for (int i = 0; i < count * VECTOR_BYTES; i += 64)
            __builtin_prefetch((const char*)(ahead + count * at.column) + i);
        Vec<T> total = adds ? at(to) : Vec<T>{};
        UNROLL for (int j = 0; j < count; ++j) total += factors[j] * at(probes + j * width);
        at.set(to, total);
      });
      weights += count, probes += count * width, ahead += count * width, adds = true;
    }
  };
  add(std::integral_constant<int, 4>{});
  add(std::integral_constant<int, 2>{});
  add(std::integral_constant<int, 1>{});
}

// Collects the gradients of widened edge lines, and passes them to the narrow table and to its
// weight a block at a time.
template <class T>
class Narrowing {
 public:
  Narrowing(const Attention<T>& op, SharedSum<T>& d_table, SharedSum<T>& d_weight, int task)
      : op_(op),
        table_sum_(d_table ? &d_table.part(task) : nullptr),
        weight_sum_(d_weight ? &d_weight.part(task) : nullptr),
        weight_(op.edge_weight.data, op.widens && d_table, 0, op.query.cols, op.edge_key.cols,
                op.edge_key.cols, 1),
        d_wide_(op.widens ? kFull + kChunk + 1 : 0, op.query.cols, kUnset),
        narrow_(op.widens ? kFull + kChunk + 1 : 0, op.edge_key.cols, kUnset) {}

  // A zeroed line for the gradient of this line of the table. At most a chunk between two `pass`es.
  T* operator[](int64_t line) {
    lines_[count_] = line;
    zero(d_wide_[count_], op_.query.cols);
    return d_wide_[count_++];
  }

  void pass(bool last) {
    if (count_ < (last ? 1 : kFull)) return;
    const int64_t width = op_.query.cols, features = op_.edge_key.cols;
    if (weight_sum_) {
      for (int i = 0; i < count_; ++i) copy(narrow_[i], op_.edge_key[lines_[i]], features);
      product<T>({d_wide_[0], 1, d_wide_.stride}, Right<T>::rows(narrow_[0], narrow_.stride),
                 weight_sum_->recent[0], weight_sum_->recent.stride, width, count_, features, true);
    }
    if (table_sum_) {
      product<T>({d_wide_[0], d_wide_.stride, 1}, weight_[0], narrow_[0], narrow_.stride, count_,
                 width, features, false);
      for (int i = 0; i < count_; ++i) add_to((*table_sum_)[lines_[i]], narrow_[i], features);
    }
    count_ = 0;
  }

 private:
  static constexpr int kFull = 48;
  const Attention<T>& op_;
  typename SharedSum<T>::Part *table_sum_, *weight_sum_;
  Packed<T> weight_;
  Scratch<T> d_wide_, narrow_;
  int64_t lines_[kFull + kChunk + 1];
  int count_ = 0;
};

template <class T, Score S>
class Backward {
  using Q = Quad<T>;

  // What a block of targets brings to its edges.
  struct Targets {
    Probes<T> queries, grads;

    Targets(const Attention<T>& op, Matrix<const T> grad, int rows)
        : queries(op.query, &op.key_map, &op.edge_map, rows),
          grads(grad, &op.value_map, op.edge_in_value ? &op.edge_map : nullptr, rows) {}
    void fill(int64_t first, int64_t count) {
      queries.fill(first, count), grads.fill(first, count);
    }
  };

 public:
  Backward(const Attention<T>& op, const Args& args)
      : op(op),
        g(op.g),
        args(args),
        grad(args.matrix<const T>("grad")),
        grad_weights(args.matrix<const T>("grad_weights")),
        terms(args.matrix<T>("terms")),
        by_edge(args.matrix<T>("by_edge")),
        wide(args.matrix<T>("wide")) {}

  void over_targets() const {
    const auto d_query = args.into<T>("query");
    const Split split = op.by_target();
    const SplitRows<T> query_rows(d_query, split);
    Matrix<T> weight_rows = args.into<T>("weight");
    if (S == kAdditive) weight_rows.rows = 1, weight_rows.cols = op.query.cols;
    SharedSum<T> d_weight(weight_rows, split.tasks);
    SharedSum<T> d_edge_weight(args.into<T>("edge_weight"), split.tasks);
    SharedSum<T> d_value_weight(args.into<T>("value_weight"), split.tasks);
    const auto edge_rows = args.into<T>("edge_key");
    SharedSum<T> d_edge(edge_rows, split.tasks, g.first_shared_line(op.edge_key.rows));
    for (int64_t e = 0; g.drop_loops && e < g.num_edges; ++e) {
      if (g.source[e] != g.target[e]) continue;
      if (edge_rows && g.lines != kPerRow) zero(edge_rows[e], edge_rows.cols);
      if (by_edge) zero(by_edge[e], by_edge.cols);
    }
    const int64_t width = op.key_width, full = op.key.cols, features = op.edge_map.cols;
    // The weight that forward applied to each head's sum of whole lines.
    const HeadMap<T>& summed = op.edge_in_value ? op.edge_map : op.value_map;
    SharedSum<T>& d_summed = op.edge_in_value ? d_edge_weight : d_value_weight;

    std::vector<std::vector<HubPart<Q>>> parts(split.tasks);
    if (split.cuts()) {
      run_tasks(split.tasks, [&](int task) {
        EdgeChunk<T> edges(op);
        Targets hub(op, grad, 1);
        split.cut_pieces(task, [&](const Piece& piece) {
          hub.fill(piece.segment, 1);
          parts[task].push_back({piece.segment, std::vector<Running<Q>>(op.groups.size())});
          recompute(piece, edges, hub, parts[task].back().states.data(), false);
        });
      });
    }

    run_tasks(split.tasks, [&](int task) {
      EdgeChunk<T> edges(op);
      Targets targets(op, grad, kTargetBlock);
      Narrowing<T> narrowing(op, d_edge, d_edge_weight, task);
      const Scratch<T> d_wide = op.key_map.block(kTargetBlock),
                       d_narrow = op.edge_map.block(kTargetBlock),
                       spread = summed.block(d_summed ? kTargetBlock : 0);
      const Scratch<T> d_queries(kTargetBlock, op.query.cols);
      const Scratch<T> unused(1, op.query.cols), d_vector(1, op.query.cols);
      auto& edge_sum = d_edge.part(task);
      auto& weight_sum = d_weight.part(task);
      std::vector<Running<Q>> states(op.groups.size());
      Q d_scores[kChunk + 1], alphas[kChunk + 1];
      T* to_edge[kChunk + 1];
      const bool narrows = op.widens && (d_edge || d_edge_weight);

      // Turns a chunk's terms into (d_score, alpha), and sums what belongs to the target.
      auto take_chunk = [&](int64_t target, int64_t row, bool first, bool weighed) {
        const Probe<T> query = targets.queries[target], d_out = targets.grads[target];
        const T* q = query.line;
        T* d_q = d_queries[row];
        for (int i = 0; !op.edge_map && i < edges.count; ++i)
          to_edge[i] = narrows  ? narrowing[edges.table[i]]
                       : d_edge ? edge_sum[edges.table[i]]
                                : unused[0];
        if (S >= kAdditive && first) zero(d_q, op.query.cols);
        for (const HeadGroup& group : op.groups) {
          const Running<Q>& state = states[group.index];
          const Q inverse = state.inverse(), mean = state.dot * inverse;
          for (int i = 0; i < edges.count; ++i) {
            T *left = terms[edges.slot[i]] + group.first, *right = left + terms.cols / 2;
            Q alpha = (weighed ? load<Q>(left) : state.weight(load<Q>(left))) * inverse;
            d_scores[i] = alpha * (load<Q>(right) - mean) * op.scale;
            if constexpr (S == kLogits) {  // past the rectifier, so the second pass only adds
              d_scores[i] = op.leaky(op.logits(group, q, edges.key[i], edges.edge[i]), d_scores[i]);
              group.add(d_q, d_scores[i]);
              if (d_edge) group.add(to_edge[i], d_scores[i]);
            }
            if (op.dropout) alpha *= op.keep(group, edges.id[i]);
            store(left, d_scores[i]), store(right, alphas[i] = alpha);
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
            } else if (S != kLogits && d_edge && !op.edge_map) {
              add_by_head(to_edge[i], left, q, group.first, group.count, width);
              if (op.edge_in_value)
                add_by_head(to_edge[i], right, d_out.line, group.first, group.count, width);
            }
          }
          if (S >= kAdditive) continue;
          if (S == kProjected)
            weighted_sum<true>(d_wide[row], full, group, edges.key, d_scores, edges.count, full,
                               !first);
          if (S == kDot)
            weighted_sum<false>(d_q, width, group, edges.key, d_scores, edges.count, width, !first);
          if (op.edge_map)
            weighted_sum<true>(d_narrow[row], features, group, edges.edge, d_scores, edges.count,
                               features, !first);
          else if (op.edge_key)
            weighted_sum<false>(d_q, width, group, edges.edge, d_scores, edges.count, width,
                                S == kDot || !first);
          if (d_summed)
            weighted_sum<true>(spread[row], summed.cols, group,
                               op.value_map ? edges.key : edges.edge, alphas, edges.count,
                               summed.cols, !first);
        }
        if (S == kAdditive && d_weight) {
          add_to(weight_sum[0], d_vector[0], op.query.cols);
          zero(d_vector[0], op.query.cols);
        }
        if (narrows) narrowing.pass(false);
        // These come last, because the chunk's gradients may overwrite its own lines.
        for (int i = 0; op.edge_map && d_edge && i < edges.count; ++i) {
          const T *d_score = terms[edges.slot[i]], *alpha = d_score + terms.cols / 2;
          T* to = edge_sum[edges.table[i]];
          add_probes<true>(to, d_score, query.narrow, nullptr, op.heads, features);
          if (op.edge_in_value)
            add_probes<true>(to, alpha, d_out.narrow, nullptr, op.heads, features);
        }
        for (int i = 0; S == kProjected && by_edge && i < edges.count; ++i) {
          const T *d_score = terms[edges.slot[i]], *alpha = d_score + terms.cols / 2;
          T* to = by_edge[edges.id[i]];
          add_probes<false>(to, d_score, query.wide, nullptr, op.heads, full);
          if (op.value_map)
            add_probes<true>(to, alpha, d_out.wide, nullptr, op.heads, full);
          else if (!op.value)
            add_by_head(to, alpha, d_out.line, 0, op.heads, op.value_width);
        }
      };

      for (int64_t first = split.first(task); first < split.last(task); first += kTargetBlock) {
        const int64_t count = std::min<int64_t>(kTargetBlock, split.last(task) - first);
        targets.fill(first, count);
        for (int64_t row = 0, target = first; row < count; ++row, ++target) {
          const Piece piece = split.piece(task, target);
          if (S == kProjected && wide && piece.starts) {
            const int64_t size = op.heads * full;
            copy(wide[target], targets.queries[target].wide, size);
            if (op.value_map) copy(wide[target] + size, targets.grads[target].wide, size);
          }
          const bool single = piece.whole && piece.end - piece.begin <= kChunk;
          if (piece.whole)
            recompute(piece, edges, targets, states.data(), single);
          else
            states = merge_hub<Q>(parts, target);
          if (single)
            take_chunk(target, row, true, true);
          else
            edges.each_chunk(piece, [&](bool head) { take_chunk(target, row, head, false); });
        }
        if (d_query) {
          op.key_map.gather(d_wide, count, d_queries, op.edge_key && !op.edge_map);
          op.edge_map.gather(d_narrow, count, d_queries, true);
        }
        op.key_map.add_gradient(d_weight, task, op.query[first], d_wide, count);
        op.edge_map.add_gradient(d_edge_weight, task, op.query[first], d_narrow, count);
        summed.add_gradient(d_summed, task, grad[first], spread, count);
        for (int64_t row = 0; d_query && row < count; ++row)
          copy(query_rows(task, first + row), d_queries[row], op.query.cols);
      }
      narrowing.pass(true);
    });
    query_rows.merge();
    for (auto* total : {&d_weight, &d_edge, &d_edge_weight, &d_value_weight}) total->merge();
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
      const Scratch<T> d_message(1, op.key.cols), widened(1, op.key.cols);

      auto take_edge = [&](int64_t source, int64_t target, int64_t slot, int64_t line,
                           int64_t next) LAMBDA {
        const T *d_score = terms[slot], *alpha = d_score + terms.cols / 2;
        auto id = [&]() -> int64_t { return slot < g.num_edges ? g.edge_of_slot[slot] : slot; };
        if (d_value) add_by_head(value_sum[line], alpha, grad[target], 0, op.heads, op.value_width);
        if (!d_key && !d_residual) return;
        T* to = op.residual ? d_message[0] : key_sum[line];
        if (!op.value && !op.value_map && !by_edge)
          add_by_head(to, alpha, grad[target], 0, op.heads, op.value_width);
        const T* edge = nullptr;
        if (S == kAdditive && op.edge_key)
          edge = op.edge_key[slot >= g.num_edges  ? g.self_table_line(target, op.edge_key.rows)
                             : g.lines == kPerRow ? g.type_of_row[line]
                                                  : id()];
        if (S == kAdditive && op.widens) op.widen(std::exchange(edge, widened[0]), 0, 1, widened);
        if (S == kProjected && by_edge)
          add_to(to, by_edge[id()], op.key.cols);
        else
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
  void recompute(const Piece& piece, EdgeChunk<T>& edges, const Targets& targets,
                 Running<Q>* states, bool weigh) const {
    const Probe<T> query = targets.queries[piece.segment], d_out = targets.grads[piece.segment];
    const int64_t width = op.value_width;
    edges.each_chunk(piece, [&](bool first) LAMBDA {
      for (const HeadGroup& group : op.groups) {
        Running<Q>& state = states[group.index];
        if (first) state = {};
        Q peak = state.peak, total{}, dot{};
        for (int i = 0; i < edges.count; ++i) {
          if (group.index == 0) edges.prefetch_after(i);
          if (S == kProjected && group.index == 0 && by_edge)
            prefetch(by_edge[edges.id[i]], by_edge.cols);
          const Q score = op.template score_of<S>(group, query, edges.key[i], edges.edge[i]);
          peak = larger(peak, score);
          Vec<T> totals[4] = {};
          if (S == kProjected && op.value_map)
            add_products<true>(totals, group, d_out.wide, op.key.cols, edges.key[i], op.key.cols);
          else
            add_products<false>(totals, group, d_out.line, width, edges.value[i], width);
          if (S == kDot && op.edge_in_value)
            op.add_edge_products(totals, group, d_out, edges.edge[i]);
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
    } else if constexpr (S == kLogits) {
      for (const HeadGroup& group : op.groups) group.add(to, load<Q>(d_score + group.first));
    } else if constexpr (S == kAdditive) {
      each_head<T>(0, op.heads, op.key_width, [&](auto at, int64_t h) LAMBDA {
        const auto sum = edge ? at(q) + (at(k) + at(edge)) : at(q) + at(k);
        at.add(to, op.leaky(sum, d_score[h] * at(op.weight.data)));
      });
    } else {
      const int64_t size = op.heads * op.key.cols;
      add_probes<true>(to, d_score, wide[target], wide[next], op.heads, op.key.cols);
      if (op.value_map)
        add_probes<true>(to, d_score + terms.cols / 2, wide[target] + size, wide[next] + size,
                         op.heads, op.key.cols);
    }
  }

  INLINE void prefetch_edge(int64_t target, int64_t slot) const {
    if (S == kProjected && by_edge) return prefetch(by_edge[g.edge_of_slot[slot]], by_edge.cols);
    if (S == kAdditive && op.edge_key)
      prefetch(op.edge_key[g.edge_of_slot[slot]], op.edge_key.cols);
    prefetch(terms[slot], terms.cols);
    prefetch(grad[target], grad.cols);
    if (S == kDot || S == kAdditive) prefetch(op.query[target], op.query.cols);
  }

  const Attention<T>& op;
  const Graph& g;
  const Args& args;
  const Matrix<const T> grad, grad_weights;
  // By slot, two halves with a value per head: first score and d_alpha, later d_score and alpha.
  const Matrix<T> terms;
  // Under kProjected, the first pass fills one of these for the second: each edge's gradient for
  // its key, or each target's wide query, and then any wide gradient.
  const Matrix<T> by_edge, wide;
};

template <class T>
void backward(const Args& args) {
  const Attention<T> op(args, true);
  with_score(op.score, [&](auto score) {
    const Backward<T, score> passes(op, args);
    passes.over_targets();
    passes.over_sources();
  });
}

const Export exported{"segment_attention_backward", backward<float>, backward<double>};

}  // namespace
