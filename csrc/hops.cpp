// One bounded breadth-first search from every node. resrgat_fast/reference/hops.py has the layout.
#include <atomic>
#include <cstdlib>
#include <numeric>

#include "graph.h"
#include "parallel.h"
#include "simd.h"

namespace {

// Zeros whose pages cost nothing until touched: a search in a batch of molecules touches few.
template <class T>
auto untouched(int64_t size) {
  std::unique_ptr<T[], void (*)(void*)> data(static_cast<T*>(std::calloc(size, sizeof(T))), std::free);
  if (!data) throw std::bad_alloc();
  return data;
}

class Search {
 public:
  // Upstream to a receiver's origins, or with `by_origin` downstream to an origin's receivers.
  Search(const Graph& g, const Args& args, bool by_origin)
      : ptr_(by_origin ? g.source_ptr : g.target_ptr),
        next_(by_origin ? g.target_by_source : g.source_of_slot),
        max_hops_(args.integer("max_hops")),
        seen_(untouched<int32_t>(g.num_targets + 1)),
        node_(untouched<int32_t>(g.num_targets + 1)),
        distance_(untouched<uint8_t>(g.num_targets + 1)) {}

  // Returns how many nodes were found. Each start may be run once.
  int64_t run(int32_t start) {
    const int32_t *ptr = ptr_, *next = next_, stamp = start + 1, last = max_hops_ - 1;
    int32_t *seen = seen_.get(), *node = node_.get();
    uint8_t* distance = distance_.get();
    seen[start] = stamp, node[0] = start, distance[0] = 0;
    int64_t found = 1;
    for (int64_t head = 0; head < found && distance[head] < last; ++head) {
      const uint8_t further = distance[head] + 1;
      for (int32_t i = ptr[node[head]], end = ptr[node[head] + 1]; i < end; ++i) {
        const int32_t neighbour = next[i];
        node[found] = neighbour, distance[found] = further;  // kept only if new: no branch
        found += seen[neighbour] != stamp;
        seen[neighbour] = stamp;
      }
    }
    return found;
  }
  const int32_t* node() const { return node_.get(); }
  const uint8_t* distance() const { return distance_.get(); }

 private:
  const int32_t *ptr_, *next_;
  int32_t max_hops_;
  decltype(untouched<int32_t>(0)) seen_, node_;
  decltype(untouched<uint8_t>(0)) distance_;
};

// body(search, begin, end) on blocks of nodes, until it returns false. Searches differ too much in
// size for equal shares.
template <class F>
void for_blocks(const Graph& g, const Args& args, bool by_origin, F&& body) {
  constexpr int64_t kBlock = 128;
  std::atomic<int64_t> next{0};
  run_tasks(tasks_for((g.num_targets + g.num_edges) * args.integer("max_hops")), [&](int) {
    Search search(g, args, by_origin);
    for (int64_t begin; (begin = next.fetch_add(kBlock)) < g.num_targets;)
      if (!body(search, begin, std::min(begin + kBlock, g.num_targets))) return;
  });
}

// The edges into each node by type, and their sums over a search.
class Tally {
 public:
  Tally(const Graph& g, int64_t max_hops) : types_(g.num_types), max_hops_(max_hops) {
    const int64_t nodes = g.num_targets;
    auto type_at = [&](int64_t slot) { return g.typed ? g.edge_type[g.edge_of_slot[slot]] : 0; };
    if (dense()) {
      width_ = (types_ + kGroup - 1) / kGroup * kGroup;
      table_ = untouched<int32_t>(nodes * width_ + 1);
      run_ranges(tasks_for(g.num_edges), nodes, [&](int, int64_t begin, int64_t end) {
        for (int64_t v = begin; v < end; ++v)
          for (int64_t slot = g.target_ptr[v]; slot < g.target_ptr[v + 1]; ++slot)
            ++table_[v * width_ + type_at(slot)];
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

  void count(const Search& search, int64_t found, int32_t* out) const {
    const int32_t* node = search.node();
    const uint8_t* distance = search.distance();
    zero(out, types_ * max_hops_);
    if (!dense()) {
      for (int64_t p = 0; p < found; ++p)
        for (int32_t i = ptr_[node[p]], end = ptr_[node[p] + 1]; i < end; ++i)
          out[entries_[i].type * max_hops_ + distance[p]] += entries_[i].count;
      return;
    }
    for (int64_t first = 0; first < types_; first += kGroup) {
      // Distances never fall, so each ends up with the running total of its last node.
      Group total{}, within[257];
      within[0] = total;
      for (int64_t p = 0; p < found; ++p)
        within[distance[p] + 1] = total += load<Group>(&table_[node[p] * width_ + first]);
      for (int64_t lane = 0; lane < std::min(kGroup, types_ - first); ++lane)
        for (int k = 0, last = distance[found - 1]; k <= last; ++k)
          out[(first + lane) * max_hops_ + k] = within[k + 1][lane] - within[k][lane];
    }
  }

 private:
  static constexpr int64_t kGroup = 8;
  using Group = VectorOf<int32_t, kGroup>::type;
  struct Entry {
    int32_t type, count;
  };
  bool dense() const { return types_ <= 6 * kGroup; }  // beyond, most of a node's line is zeros

  int64_t types_, max_hops_, width_ = 0;
  decltype(untouched<int32_t>(0)) table_{nullptr, std::free};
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

// Fills `ptr`, or gives up and ends it with -1 once the pairs exceed `max_pairs`.
void measure_hops(const Args& args) {
  const Graph g(args);
  int32_t* ptr = args.pointer<int32_t>("ptr");
  const int64_t max_pairs = args.integer("max_pairs");
  std::atomic<int64_t> total{0};
  for_blocks(g, args, args.integer("by_origin"), [&](Search& search, int64_t begin, int64_t end) {
    int64_t pairs = 0;
    for (int64_t v = begin; v < end; ++v) pairs += ptr[v + 1] = search.run(v);
    return (total += pairs) <= max_pairs;
  });
  ptr[0] = 0;
  if (total > max_pairs) ptr[g.num_targets] = -1;
  else std::partial_sum(ptr, ptr + g.num_targets + 1, ptr);
}

// Fills the lists if there is a `ptr`, and the counts if they are passed.
void list_hops(const Args& args) {
  const Graph g(args);
  const int64_t max_hops = args.integer("max_hops");
  const int32_t* ptr = args.pointer<const int32_t>("ptr");
  int32_t *node = args.pointer<int32_t>("node"), *counts = args.pointer<int32_t>("counts");
  uint8_t* distance = args.pointer<uint8_t>("distance");
  const auto tally = counts ? std::make_unique<Tally>(g, max_hops) : nullptr;
  for_blocks(g, args, args.integer("by_origin"), [&](Search& search, int64_t begin, int64_t end) {
    for (int64_t v = begin; v < end; ++v) {
      const int64_t found = search.run(v);
      if (tally) tally->count(search, found, counts + v * g.num_types * max_hops);
      if (!ptr) continue;
      copy(node + ptr[v], search.node(), found);
      copy(distance + ptr[v], search.distance(), found);
    }
    return true;
  });
}

const Export exports[] = {
    {"is_symmetric", is_symmetric}, {"measure_hops", measure_hops}, {"list_hops", list_hops}};

}  // namespace
