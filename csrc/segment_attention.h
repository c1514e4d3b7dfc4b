// What attention's forward and backward share: its inputs, its edges and its score functions.
// resrgat_fast/reference/segment_attention.py has the equations.
#pragma once

#include <utility>

#include "dropout.h"
#include "graph.h"
#include "head_map.h"
#include "heads.h"
#include "segments.h"
#include "softmax.h"

// kLogits is GAT's: the additive score of one value for each head, with no weight.
enum Score { kDot, kProjected, kAdditive, kLogits };

// Targets whose per-head queries are formed together.
constexpr int kTargetBlock = 48;

// A target's query, or its output's gradient. Where a weight stands between that and the edges, it
// has gone through the weight: `wide` meets a key's line, and `narrow` a line of the edge table.
template <class T>
struct Probe {
  const T *line, *wide, *narrow;
};

// Those of a block of targets.
template <class T>
class Probes {
 public:
  Probes(Matrix<const T> lines, const HeadMap<T>* wide, const HeadMap<T>* narrow, int rows)
      : lines_(lines), maps_{wide, narrow}, blocks_{block(wide, rows), block(narrow, rows)} {}

  void fill(int64_t first, int64_t count) {
    first_ = first;
    for (int i = 0; i < 2; ++i)
      if (maps_[i]) maps_[i]->spread(lines_[first], count, blocks_[i]);
  }
  Probe<T> operator[](int64_t target) const {
    auto row = [&](int i) { return maps_[i] && *maps_[i] ? blocks_[i][target - first_] : nullptr; };
    return {lines_[target], row(0), row(1)};
  }

 private:
  static Scratch<T> block(const HeadMap<T>* map, int rows) {
    return map ? map->block(rows) : Scratch<T>(0, 0);
  }
  Matrix<const T> lines_;
  const HeadMap<T>* maps_[2];
  Scratch<T> blocks_[2];
  int64_t first_ = 0;
};

template <class T>
struct Attention {
  Graph g;
  Matrix<const T> query, key, value, weight, edge_key, residual, edge_weight, value_weight;
  int64_t score, heads, key_width, value_width;  // the widths are per head
  T scale, slope;
  bool edge_in_value;
  Dropout<T> dropout, message_dropout;
  std::vector<HeadGroup> groups;
  // Under a dot product no weight meets an edge: <q^h, W^h m> = <(W^h)^T q^h, m>.
  HeadMap<T> key_map, edge_map, value_map;
  // An additive score needs each line of a narrow table at full width.
  bool widens;
  Packed<T> widening;

  Attention(const Args& args, bool backward)
      : g(args),
        query(args.matrix<const T>("query")),
        key(args.matrix<const T>("key")),
        value(args.matrix<const T>("value")),
        weight(args.matrix<const T>("weight")),
        edge_key(args.matrix<const T>("edge_key")),
        residual(args.matrix<const T>("residual")),
        edge_weight(args.matrix<const T>("edge_weight")),
        value_weight(args.matrix<const T>("value_weight")),
        score(args.integer("score") == kAdditive && !weight ? int64_t(kLogits)
                                                            : args.integer("score")),
        heads(args.integer("heads")),
        key_width(query.cols / heads),
        value_width((value ? value : key).cols / heads),
        scale(args.real("scale")),
        slope(args.real("slope")),
        edge_in_value(args.integer("edge_in_value") && edge_key),
        dropout(args, "dropout", kAttentionStream),
        message_dropout(args, "message_dropout", kMessageStream),
        key_map(score == kProjected ? weight : Matrix<const T>{}, heads, true, backward),
        edge_map(score == kAdditive ? Matrix<const T>{} : edge_weight, heads, true,
                 backward || edge_in_value),
        value_map(value_weight, heads, backward, !backward),
        widens(score == kAdditive && edge_weight),
        widening(edge_weight.data, widens, 0, edge_weight.cols, 1, query.cols, edge_weight.cols) {
    for (int64_t i = 0; 4 * i < heads; ++i) groups.emplace_back(i, heads);
  }

  Split by_target() const {
    const int64_t overhead = 2 + (key_map.cols + edge_map.cols + value_map.cols) / 32;
    return {g.target_ptr, g.num_targets, g.num_targets, overhead, 2 * heads * value_width + 32};
  }

  void widen(const T* lines, int64_t stride, int64_t count, const Scratch<T>& out) const {
    product<T>({lines, stride, 1}, widening[0], out[0], out.stride, count, edge_key.cols,
               query.cols, false);
  }

  template <class V>
  INLINE V leaky(V sum, V of) const {
    return sum > 0 ? of : of * slope;
  }

  INLINE Quad<T> logits(const HeadGroup& group, const T* q, const T* k, const T* edge) const {
    return edge ? group.of(q) + (group.of(k) + group.of(edge)) : group.of(q) + group.of(k);
  }

  template <Score S>
  INLINE Quad<T> score_of(const HeadGroup& group, const Probe<T>& probe, const T* k,
                          const T* edge) const {
    const T* q = probe.line;
    Vec<T> totals[4] = {};
    if constexpr (S == kLogits) {
      const Quad<T> sum = logits(group, q, k, edge);
      return leaky(sum, sum);
    }
    if constexpr (S == kAdditive) {
      auto term = [&](auto at) LAMBDA {
        const auto sum = edge ? at(q) + (at(k) + at(edge)) : at(q) + at(k);
        return at(weight.data) * leaky(sum, sum);
      };
      each<T>(key_width, [&](auto at) LAMBDA {
        UNROLL for (int j = 0; j < 4; ++j) {
          auto shifted = at;
          shifted.column += group.head[j] * key_width;
          totals[j] += term(shifted);
        }
      });
      return sums<T>(totals);
    }
    if constexpr (S == kProjected)
      add_products<true>(totals, group, probe.wide, key.cols, k, key.cols);
    else
      add_products<false>(totals, group, q, key_width, k, key_width);
    if (edge) add_edge_products(totals, group, probe, edge);
    return sums<T>(totals) * scale;
  }

  INLINE void add_edge_products(Vec<T> (&totals)[4], const HeadGroup& group, const Probe<T>& probe,
                                const T* edge) const {
    if (edge_map)
      add_products<true>(totals, group, probe.narrow, edge_map.cols, edge, edge_map.cols);
    else
      add_products<false>(totals, group, probe.line, key_width, edge, key_width);
  }

  INLINE Quad<T> keep(const HeadGroup& group, int64_t edge_id) const {
    return dropout.template mask<Quad<T>>(dropout.line_key(edge_id), group.first);
  }
};

// Up to kChunk edges into one target, with the self edge among them and dropped loops left out.
template <class T>
class EdgeChunk {
 public:
  explicit EdgeChunk(const Attention<T>& op)
      : op_(op),
        lines_(op.g.lines == kPerRow    ? op.g.row_of_slot
               : op.g.lines == kPerEdge ? op.g.edge_of_slot
                                        : op.g.source_of_slot),
        messages_(op.residual ? kChunk + 1 : 0, op.key.cols, kUnset),
        narrow_(op.widens ? kChunk + 1 : 0, op.edge_key.cols, kUnset),
        widened_(op.widens ? kChunk + 1 : 0, op.query.cols, kUnset) {}

  int count = 0;
  const T *key[kChunk + 1], *value[kChunk + 1], *edge[kChunk + 1];
  int64_t id[kChunk + 1], slot[kChunk + 1], table[kChunk + 1];  // a self edge's slot is its id

  // Calls body(first) once per chunk of the piece, and at least once.
  template <class F>
  INLINE void each_chunk(const Piece& piece, F&& body) {
    int64_t begin = piece.begin;
    do {
      collect(piece, begin, std::min(begin + kChunk, piece.end));
      body(begin == piece.begin);
    } while ((begin += kChunk) < piece.end);
  }

  // Called while edge i is scored, so that memory and arithmetic overlap.
  INLINE void prefetch_after(int i) const {
    if (!op_.residual) prefetch_slot(slot[i] + kAhead);
  }

 private:
  static constexpr int kAhead = 8;

  INLINE void prefetch_slot(int64_t s) const {
    const Graph& g = op_.g;
    if (s >= g.num_edges) return;
    prefetch(op_.key[lines_[s]], op_.key.cols);
    prefetch(op_.value[lines_[s]], op_.value.cols);
    if (g.lines != kPerRow) prefetch(op_.edge_key[g.edge_of_slot[s]], op_.edge_key.cols);
  }

  void collect(const Piece& piece, int64_t begin, int64_t end) {
    const Graph& g = op_.g;
    const int64_t target = piece.segment;
    count = 0;
    for (int64_t s = begin; s < end; ++s) {
      if (op_.residual) prefetch_slot(s + kAhead);
      if (g.drop_loops && g.source_of_slot[s] == target) continue;
      const int64_t edge_id = g.edge_of_slot[s];
      push(edge_id, s, lines_[s], g.lines == kPerRow ? g.type_of_row[lines_[s]] : edge_id,
           g.source_of_slot[s]);
    }
    if (piece.starts && begin == piece.begin && target < g.num_self)
      push(g.num_edges + target, g.num_edges + target, g.first_self_line() + target,
           g.self_table_line(target, op_.edge_key.rows), g.self_offset + target);
    if (!op_.widens) return;
    for (int i = 0; i < count; ++i) {
      const T* from = std::exchange(edge[i], widened_[i]);
      each<T>(op_.edge_key.cols, [&](auto at) LAMBDA { store(narrow_[i] + at.column, at(from)); });
    }
    op_.widen(narrow_[0], narrow_.stride, count, widened_);
  }

  INLINE void push(int64_t edge_id, int64_t edge_slot, int64_t line, int64_t table_line,
                   int64_t source) {
    const T* k = op_.key[line];
    if (op_.residual) {
      const Dropout<T> drop = op_.message_dropout;
      const uint32_t line_key = drop.line_key(edge_id);
      const T* x = op_.residual[source];
      T* message = messages_[count];
      each<T>(op_.key.cols, [&](auto at) LAMBDA {
        store(message + at.column, at(x) + at(k) * drop.mask(line_key, at.column));
      });
      k = message;
    }
    key[count] = k, value[count] = op_.value ? op_.value[line] : k;
    edge[count] = op_.edge_key ? op_.edge_key[table_line] : nullptr;
    id[count] = edge_id, slot[count] = edge_slot, table[count] = table_line;
    ++count;
  }

  const Attention<T>& op_;
  const int32_t* lines_;  // by slot
  Scratch<T> messages_, narrow_, widened_;
};

// Calls body with the score function as a compile-time constant.
template <class F>
void with_score(int64_t score, F&& body) {
  if (score == kDot)
    body(std::integral_constant<Score, kDot>{});
  else if (score == kProjected)
    body(std::integral_constant<Score, kProjected>{});
  else if (score == kAdditive)
    body(std::integral_constant<Score, kAdditive>{});
  else
    body(std::integral_constant<Score, kLogits>{});
}
