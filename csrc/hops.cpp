// One bounded breadth-first search from every node. resrgat_fast/reference/hops.py has the layout.
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <numeric>
#include <thread>
#include <utility>

#include "graph.h"
#include "parallel.h"
#include "simd.h"

void check_signals();  // in bindings.cpp

namespace {

// Lets Ctrl-C end a search. The calling thread asks Python, and the others follow it.
class Interrupt {
 public:
  void poll() {
    if (std::this_thread::get_id() == caller_ && Clock::now() >= due_) {
      try {
        check_signals();
      } catch (...) {
        error_ = std::current_exception();
        raised_ = true;
      }
      due_ = Clock::now() + kPeriod;
    }
    if (raised_) std::rethrow_exception(error_);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPeriod{100};  // asking may wait for the GIL
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point due_ = Clock::now() + kPeriod;
  std::exception_ptr error_;
  std::atomic<bool> raised_{false};
};

// Zeros whose pages cost nothing until touched: a search in a batch of molecules touches few.
template <class T>
using Zeros = std::unique_ptr<T[], void (*)(void*)>;
template <class T>
Zeros<T> untouched(int64_t size) {
  Zeros<T> data(static_cast<T*>(std::calloc(size, sizeof(T))), std::free);
  if (!data) throw std::bad_alloc();
  return data;
}

// The nodes that one search found, nearest first.
struct List {
  const int32_t* node;
  const uint8_t* distance;
  int64_t size;
};

// Up to 64 consecutive nodes that no path leaves, such as a few molecules of a batch. A set of
// them is one word, so all are searched together, and with no branch that depends on the edges.
class Island {
 public:
  static constexpr int kSize = 64;

  Island(const int32_t* ptr, const int32_t* next, int64_t nodes, int max_hops)
      : ptr_(ptr), next_(next), nodes_(nodes), max_hops_(std::min(max_hops, kSize)) {}

  // Moves to the island of `start`, if it has one. Starts must not fall.
  bool holds(int64_t start) {
    if (start < end_) return true;
    if (start < next_try_) return false;
    if (!survey(start)) return next_try_ = start + kSize / 4, false;
    search();
    return true;
  }

  int64_t count(int64_t start) const {
    return __builtin_popcountll(within_[levels_ - 1][start - begin_]);
  }

  // Both arrays need room for 2 * kSize.
  int64_t list(int64_t start, int32_t* node, uint8_t* distance) const {
    const int32_t begin = begin_;
    uint64_t nearer = 0;
    int64_t found = 0;
    for (int level = 0, levels = levels_; level < levels; ++level) {
      const uint64_t within = within_[level][start - begin];
      uint64_t shell = within & ~nearer;
      const int64_t end = found + __builtin_popcountll(shell);
      do {
        std::memset(distance + found, level, kStep);
        UNROLL for (int j = 0; j < kStep; ++j, shell &= shell - 1) node[found++] =
            begin + __builtin_ctzll(shell | 1ull << 63);
      } while (shell);
      found = end, nearer = within;
    }
    return found;
  }

 private:
  static constexpr int kStep = 4;  // nodes that are listed at a time; most shells have fewer

  // Finds the longest island that begins with the first node which `start` needs.
  bool survey(int64_t start) {
    int64_t low = start, high = start;
    auto fits = [&](int64_t v) {
      for (int32_t i = ptr_[v]; i < ptr_[v + 1] && high - low < kSize; ++i)
        low = std::min<int64_t>(low, next_[i]), high = std::max<int64_t>(high, next_[i]);
      return high - low < kSize;
    };
    for (int64_t below = start, above = start; below > low || above <= high;)
      if (!fits(below > low ? --below : above++)) return false;
    begin_ = low, end_ = high + 1;
    for (int64_t v = end_; v < nodes_; ++v) {
      high = std::max(high, v);
      if (!fits(v) || low < begin_) break;
      if (high == v) end_ = v + 1;
    }
    return true;
  }

  void search() {
    const int size = end_ - begin_;
    int links = 0;
    for (int v = 0; v < size; ++v) {
      uint64_t near = within_[0][v] = 1ull << v;
      for (int32_t i = ptr_[begin_ + v]; i < ptr_[begin_ + v + 1]; ++i) {
        const int other = next_[i] - begin_;
        link_[links] = {uint8_t(v), uint8_t(other)};
        links += !(near >> other & 1), near |= 1ull << other;
      }
    }
    for (levels_ = 1; levels_ < max_hops_; ++levels_) {
      const uint64_t* last = within_[levels_ - 1];
      uint64_t *within = within_[levels_], sum = 0;
      std::copy_n(last, size, within);
      for (int i = 0, previous = -1; i < links; ++i) {
        const auto [v, other] = link_[i];
        sum = (sum & -uint64_t(v == previous)) | last[v] | last[other];
        within[v] = sum, previous = v;
      }
      if (std::equal(last, last + size, within)) break;
    }
  }

  const int32_t *ptr_, *next_;
  int64_t nodes_, begin_ = 0, end_ = 0, next_try_ = 0;
  int max_hops_, levels_ = 0;
  std::array<uint8_t, 2> link_[kSize * kSize];
  uint64_t within_[kSize][kSize];  // by distance and node
};

class Search {
 public:
  // Upstream to a receiver's origins, or with `by_origin` downstream to an origin's receivers.
  Search(const Graph& g, const Args& args, bool by_origin, Interrupt& interrupt)
      : interrupt_(interrupt),
        runs_per_poll_(1 + kWorkPerPoll / (g.num_targets + g.num_edges + 1)),
        ptr_(by_origin ? g.source_ptr : g.target_ptr),
        next_(by_origin ? g.target_by_source : g.source_of_slot),
        max_hops_(args.integer("max_hops")),
        island_(ptr_, next_, g.num_targets, max_hops_),
        seen_(untouched<int32_t>(g.num_targets + 1)),
        node_(untouched<int32_t>(g.num_targets + 2 * Island::kSize)),
        distance_(untouched<uint8_t>(g.num_targets + 2 * Island::kSize)) {}

  // The size of a list that is quicker to find again than to keep, or else 0.
  int64_t quick_size(int32_t start) { return island_.holds(start) ? island_.count(start) : 0; }

  // Starts must rise. The list is valid until the next run.
  List run(int32_t start) {
    if (++runs_ == runs_per_poll_) runs_ = 0, interrupt_.poll();
    const int32_t *ptr = ptr_, *next = next_, stamp = start + 1;
    int32_t *seen = seen_.get(), *node = node_.get();
    uint8_t* distance = distance_.get();
    if (island_.holds(start)) return {node, distance, island_.list(start, node, distance)};
    seen[start] = stamp, node[0] = start, distance[0] = 0;
    int64_t head = 0, found = 1;
    for (int level = 1, levels = max_hops_; level < levels && head < found; ++level) {
      const int64_t frontier_end = found;
      if (frontier_end - head >= kWide) {
        found = expand_wide(head, found, start);
        std::memset(distance + frontier_end, level, found - frontier_end);
        head = frontier_end;
      }
      for (; head < frontier_end; ++head)
        for (int32_t i = ptr[node[head]], end = ptr[node[head] + 1]; i < end; ++i)
          if (const int32_t neighbour = next[i]; seen[neighbour] != stamp)
            seen[neighbour] = stamp, node[found] = neighbour, distance[found++] = level;
    }
    return {node, distance, found};
  }

 private:
  static constexpr int kWide = 8, kStep = 8, kCopy = 16, kBatch = 1024;
  static constexpr int64_t kWorkPerPoll = 1 << 25;  // nodes and edges, if each run visits all

  // On a wide frontier branches are unpredictable. So this works in passes that have none, and
  // loads come in groups, ahead of the stores whose addresses they would otherwise wait for.
  int64_t expand_wide(int64_t head, int64_t found, int32_t start) {
    int32_t begin[kBatch], end[kBatch], candidates[kBatch + 2 * kCopy];
    int size = 0;
    for (const int64_t frontier_end = found; head < frontier_end; head += kBatch) {
      const int nodes = std::min<int64_t>(kBatch, frontier_end - head);
      for (int j = 0; j < nodes; ++j)
        begin[j] = ptr_[node_[head + j]], end[j] = ptr_[node_[head + j] + 1];
      for (int j = 0; j < nodes; ++j) {
        for (int64_t i = begin[j], stop = end[j]; i < stop; i += kCopy) {
          // This reads past the list, into the parts that follow it in the graph's buffer.
          std::memcpy(candidates + size, next_ + i, kCopy * sizeof(int32_t));
          size += std::min<int64_t>(kCopy, stop - i);
          if (size >= kBatch) found = keep_new(candidates, std::exchange(size, 0), found, start);
        }
      }
    }
    return keep_new(candidates, size, found, start);
  }

  int64_t keep_new(int32_t* candidates, int size, int64_t found, int32_t start) {
    int32_t *seen = seen_.get(), *node = node_.get(), is_new[kBatch + 2 * kCopy];
    std::fill_n(candidates + size, kStep, start);
    for (int i = 0; i < size; i += kStep) {
      int32_t group[kStep];
      UNROLL for (int j = 0; j < kStep; ++j) group[j] = candidates[i + j];
      std::atomic_signal_fence(std::memory_order_seq_cst);  // keeps the compiler to this order
      UNROLL for (int j = 0; j < kStep; ++j) is_new[i + j] =
          std::exchange(seen[group[j]], start + 1) != start + 1;
    }
    for (int i = 0; i < size; i += kStep / 2) {
      int32_t group[kStep / 2], keep[kStep / 2];
      UNROLL for (int j = 0; j < kStep / 2; ++j) group[j] = candidates[i + j],
                                                 keep[j] = is_new[i + j];
      std::atomic_signal_fence(std::memory_order_seq_cst);
      UNROLL for (int j = 0; j < kStep / 2; ++j) node[found] = group[j], found += keep[j];
    }
    return found;
  }

  Interrupt& interrupt_;
  int64_t runs_per_poll_, runs_ = 0;
  const int32_t *ptr_, *next_;
  int32_t max_hops_;
  Island island_;
  Zeros<int32_t> seen_, node_;
  Zeros<uint8_t> distance_;
};

// Each task calls its own copy of body(search, begin, end) on blocks of nodes, until it returns
// false. Searches differ too much in size for equal shares.
template <class F>
void for_blocks(const Graph& g, const Args& args, const F& prototype) {
  constexpr int64_t kBlock = 128;
  std::atomic<int64_t> next{0};
  Interrupt interrupt;
  run_tasks(tasks_for((g.num_targets + g.num_edges) * args.integer("max_hops")), [&](int) {
    Search search(g, args, args.integer("by_origin"), interrupt);
    F body = prototype;
    for (int64_t begin; (begin = next.fetch_add(kBlock)) < g.num_targets; interrupt.poll())
      if (!body(search, begin, std::min(begin + kBlock, g.num_targets))) return;
  });
}

// The edges into each node by type, and their sums over a search.
class Tally {
 public:
  Tally(const Graph& g, int64_t max_hops) : types_(g.num_types), max_hops_(max_hops) {
    const int64_t nodes = g.num_targets;
    auto type_at = [&](int64_t slot) { return g.typed ? g.edge_type[g.edge_of_slot[slot]] : 0; };
    int32_t max_degree = 0;
    for (int64_t v = 0; v < nodes; ++v)
      max_degree = std::max(max_degree, g.target_ptr[v + 1] - g.target_ptr[v]);
    if (types_ && types_ <= kMostGroups * kGroup && max_degree <= UINT16_MAX) {
      width_ = (types_ + kGroup - 1) / kGroup * kGroup;
      table_ = untouched<uint16_t>(nodes * width_ + 1);
      run_ranges(tasks_for(g.num_edges), nodes, [&](int, int64_t begin, int64_t end) {
        for (int64_t slot = g.target_ptr[begin]; slot < g.target_ptr[end]; ++slot)
          ++table_[g.target[g.edge_of_slot[slot]] * width_ + type_at(slot)];
      });
      return;
    }
    std::vector<int32_t> latest(types_, -1);
    ptr_.assign(1, 0);
    for (int64_t v = 0; v < nodes; ++v) {
      for (int64_t slot = g.target_ptr[v]; slot < g.target_ptr[v + 1]; ++slot) {
        const int32_t type = type_at(slot);
        if (latest[type] < ptr_[v]) latest[type] = entries_.size(), entries_.push_back({type, 0});
        ++entries_[latest[type]].count;
      }
      ptr_.push_back(entries_.size());
    }
  }

  void count(const List& list, int32_t* out) const {
    const auto [node, distance, found] = list;
    zero(out, types_ * max_hops_);
    if (!table_) {
      for (int64_t p = 0; p < found; ++p)
        for (int32_t i = ptr_[node[p]], end = ptr_[node[p] + 1]; i < end; ++i)
          out[entries_[i].type * max_hops_ + distance[p]] += entries_[i].count;
      return;
    }
    count_dense<kMostGroups>(list, out);
  }

 private:
  static constexpr int64_t kGroup = 8, kMostGroups = 6;  // beyond, a node's line is mostly zeros
  static constexpr int kMostHops = 256;
  struct Entry {
    int32_t type, count;
  };

  template <int kGroups>
  INLINE void count_dense(const List& list, int32_t* out) const {
    if constexpr (kGroups > 1)
      if (width_ < kGroups * kGroup) return count_dense<kGroups - 1>(list, out);
    const uint16_t* table = table_.get();
    const int64_t types = types_, max_hops = max_hops_;
    // Distances never fall, so each ends up with the running total of its last node.
    Wide total[kGroups] = {};
    int32_t within[kMostHops + 1][kGroups * kGroup];
    zero(within[0], kGroups * kGroup);
    for (int64_t p = 0; p < list.size; ++p) {
      const uint16_t* line = table + list.node[p] * (kGroups * kGroup);
      int32_t* to = within[list.distance[p] + 1];
      UNROLL for (int i = 0; i < kGroups; ++i) total[i] += widen(line + i * kGroup);
      UNROLL for (int i = 0; i < kGroups; ++i) store(to + i * kGroup, total[i]);
    }
    const int last = list.distance[list.size - 1];
    for (int64_t type = 0; type < types; ++type)
      for (int k = 0; k <= last; ++k)
        out[type * max_hops + k] = within[k + 1][type] - within[k][type];
  }

  using Wide = VectorOf<int32_t, kGroup>::type;
  static INLINE Wide widen(const uint16_t* from) {
#ifdef __AVX2__
    return (Wide)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
    return __builtin_convertvector(load<VectorOf<uint16_t, kGroup>::type>(from), Wide);
#endif
  }

  int64_t types_, max_hops_, width_ = 0;
  Zeros<uint16_t> table_{nullptr, std::free};  // a line for each node, or else the next two
  std::vector<int32_t> ptr_;
  std::vector<Entry> entries_;
};

void is_symmetric(const Args& args) {
  const Graph g(args);
  const auto sends_to = untouched<int32_t>(g.num_targets + 1);
  bool symmetric = true;
  for (int32_t v = 0; symmetric && v < g.num_targets; ++v) {
    for (int32_t i = g.target_ptr[v]; i < g.target_ptr[v + 1]; ++i)
      sends_to[g.source_of_slot[i]] = v + 1;
    for (int32_t i = g.source_ptr[v]; i < g.source_ptr[v + 1]; ++i)
      symmetric &= sends_to[g.target_by_source[i]] == v + 1;
  }
  *args.pointer<bool>("out") = symmetric;
}

// Bounded scratch space, where measuring leaves lists so that they need no second search.
struct Spool {
  explicit Spool(const Args& args)
      : start(args.pointer<int32_t>("spool_start")),
        node(args.pointer<int32_t>("spool_node")),
        distance(args.pointer<uint8_t>("spool_distance")),
        capacity(args.matrix<int32_t>("spool_node").cols) {}
  int32_t *start, *node;  // a list starts at -1 if it is not kept
  uint8_t* distance;
  int64_t capacity;
};

// Fills `ptr`, or gives up and ends it with -1 once the pairs exceed `max_pairs`.
void measure_hops(const Args& args) {
  constexpr int64_t kSlab = 4096;  // of the spool, claimed at a time
  const Graph g(args);
  const Spool spool(args);
  int32_t* ptr = args.pointer<int32_t>("ptr");
  const int64_t max_pairs = args.integer("max_pairs");
  std::atomic<int64_t> total{0}, claimed{0};
  int64_t at = 0, room = 0;  // each task's own
  for_blocks(g, args, [&, at, room](Search& search, int64_t begin, int64_t end) mutable {
    // The spool stays untouched while a refusal looks likely.
    const bool hopeful = total * g.num_targets <= max_pairs * begin;
    int64_t pairs = 0;
    for (int64_t v = begin; v < end; ++v) {
      if (const int64_t size = search.quick_size(v)) {
        pairs += ptr[v + 1] = size, spool.start[v] = -1;
        continue;
      }
      const List list = search.run(v);
      pairs += ptr[v + 1] = list.size;
      if (list.size > room && hopeful) {
        at = claimed.fetch_add(room = std::max(list.size, kSlab));
        room = std::min(room, spool.capacity - at);
      }
      spool.start[v] = list.size <= room ? at : -1;
      if (list.size > room) continue;
      copy(spool.node + at, list.node, list.size);
      copy(spool.distance + at, list.distance, list.size);
      at += list.size, room -= list.size;
    }
    return (total += pairs) <= max_pairs;
  });
  ptr[0] = 0;
  if (total > max_pairs)
    ptr[g.num_targets] = -1;
  else
    std::partial_sum(ptr, ptr + g.num_targets + 1, ptr);
}

// Fills the lists that `measure_hops` measured.
void list_hops(const Args& args) {
  const Graph g(args);
  const Spool spool(args);
  const int32_t* ptr = args.pointer<const int32_t>("ptr");
  int32_t* node = args.pointer<int32_t>("node");
  uint8_t* distance = args.pointer<uint8_t>("distance");
  for_blocks(g, args, [&](Search& search, int64_t begin, int64_t end) {
    for (int64_t v = begin; v < end; ++v) {
      const int64_t at = spool.start[v];
      const List list =
          at < 0 ? search.run(v) : List{spool.node + at, spool.distance + at, ptr[v + 1] - ptr[v]};
      copy(node + ptr[v], list.node, list.size);
      copy(distance + ptr[v], list.distance, list.size);
    }
    return true;
  });
}

// Fills the counts from the receivers' lists, or without them by searching.
void count_hops(const Args& args) {
  const Graph g(args);
  const int64_t max_hops = args.integer("max_hops");
  const int32_t *ptr = args.pointer<const int32_t>("ptr"),
                *node = args.pointer<const int32_t>("node");
  const uint8_t* distance = args.pointer<const uint8_t>("distance");
  int32_t* counts = args.pointer<int32_t>("counts");
  const Tally tally(g, max_hops);
  for_blocks(g, args, [&](Search& search, int64_t begin, int64_t end) {
    for (int64_t v = begin; v < end; ++v) {
      const List list =
          ptr ? List{node + ptr[v], distance + ptr[v], ptr[v + 1] - ptr[v]} : search.run(v);
      tally.count(list, counts + v * g.num_types * max_hops);
    }
    return true;
  });
}

const Export exports[] = {
    {"is_symmetric", is_symmetric},
    {"measure_hops", measure_hops},
    {"list_hops", list_hops},
    {"count_hops", count_hops},
};

}  // namespace
