// Sorts a graph in linear time, by counting. Python has checked the ids.
#include "graph.h"
#include "parallel.h"

namespace {

// Fills ptr[0..keys], calls place(item, position) in a stable order, and returns the longest run.
template <class Key, class Place>
int64_t counting_sort(int64_t items, int64_t keys, int32_t* ptr, Key&& key, Place&& place) {
  zero(ptr, keys + 1);
  for (int64_t i = 0; i < items; ++i) ++ptr[key(i) + 1];
  int32_t longest = 0;
  for (int64_t k = 1, start = 0; k <= keys; ++k) {
    const int32_t length = ptr[k];
    longest = std::max(longest, length);
    ptr[k] = start;
    start += length;
  }
  for (int64_t i = 0; i < items; ++i) place(i, ptr[key(i) + 1]++);
  return longest;
}

// The lowest source, target and type, then the highest of each, all with 0 among them.
void extremes(const Args& args) {
  const auto edge_index = args.matrix<const int64_t>("edge_index");
  const int64_t* lists[] = {edge_index[0], edge_index[1], args.pointer<const int64_t>("edge_type")};
  int64_t* out = args.pointer<int64_t>("facts");
  for (int k = 0; k < 3; ++k) {
    int64_t lowest = 0, highest = 0;
    for (int64_t e = 0; lists[k] && e < edge_index.cols; ++e)
      lowest = std::min(lowest, lists[k][e]), highest = std::max(highest, lists[k][e]);
    out[k] = lowest, out[3 + k] = highest;
  }
}

// Whether a graph holds exactly these ids.
void compare_edges(const Args& args) {
  const Graph g(args);
  const auto edge_index = args.matrix<const int64_t>("edge_index");
  const int64_t* given[] = {edge_index[0], edge_index[1], args.pointer<const int64_t>("edge_type")};
  const int32_t* held[] = {g.source, g.target, g.edge_type};
  int64_t differences = 0;
  for (int k = 0; k < 2 + g.typed; ++k)
    for (int64_t e = 0; e < g.num_edges; ++e) differences |= given[k][e] ^ held[k][e];
  *args.pointer<int64_t>("facts") = !differences;
}

// The buffer has room for a row per edge. Unless `padded`, only the rows that occur are laid out.
void prepare(const Args& args) {
  Graph g(args);
  const int64_t edges = g.num_edges;
  const auto edge_index = args.matrix<const int64_t>("edge_index");
  advise_huge_pages(g.source, args.matrix<const int32_t>("graph").cols * sizeof(int32_t));
  std::copy_n(edge_index[0], edges, g.source);
  std::copy_n(edge_index[1], edges, g.target);
  std::copy_n(args.pointer<const int64_t>("edge_type"), edges * g.typed, g.edge_type);

  std::vector<int32_t> target_of_slot(edges), type_of_slot(edges * g.typed);
  const int64_t max_in = counting_sort(
      edges, g.num_targets, g.target_ptr, [&](int64_t e) { return g.target[e]; },
      [&](int64_t e, int32_t slot) { g.edge_of_slot[slot] = e; });
  for (int64_t slot = 0; slot < edges; ++slot) {
    const int32_t e = g.edge_of_slot[slot];
    g.source_of_slot[slot] = g.source[e], target_of_slot[slot] = g.target[e];
    if (g.typed) type_of_slot[slot] = g.edge_type[e];
  }

  // By type, then by source. row_of_slot holds the first order until the rows are known.
  int32_t* by_type = g.row_of_slot;
  if (g.typed)
    counting_sort(
        edges, g.num_types, g.type_ptr, [&](int64_t slot) { return type_of_slot[slot]; },
        [&](int64_t slot, int32_t at) { by_type[at] = slot; });
  auto slot_at = [&](int64_t i) { return g.typed ? by_type[i] : i; };
  const int64_t max_out = counting_sort(
      edges, g.num_sources, g.source_ptr, [&](int64_t i) { return g.source_of_slot[slot_at(i)]; },
      [&](int64_t i, int32_t at) { g.slot_by_source[at] = slot_at(i); });

  int64_t* facts = args.pointer<int64_t>("facts");
  facts[0] = 0, facts[1] = max_in, facts[2] = max_out;
  auto zero_gaps = [&] {
    g.lay_out(g.source, [](int32_t* begin, int32_t* end) { zero(begin, end - begin); });
  };
  if (!args.integer("rows")) {
    for (int64_t i = 0; i < edges; ++i) g.target_by_source[i] = target_of_slot[g.slot_by_source[i]];
    zero(g.row_of_slot, edges), zero(g.row_ptr, g.rows_by_type - g.row_ptr);
    return zero_gaps();
  }

  auto type_at = [&](int64_t i) { return g.typed ? type_of_slot[g.slot_by_source[i]] : 0; };
  int64_t rows = 0;
  for (int64_t source = 0; source < g.num_sources; ++source) {
    for (int64_t i = g.source_ptr[source], previous = -1; i < g.source_ptr[source + 1]; ++i) {
      const int32_t slot = g.slot_by_source[i], type = type_at(i);
      g.row_ptr[rows] = i;  // kept only if a row starts here
      rows += type != previous;
      previous = type;
      g.row_of_slot[slot] = rows - 1, g.target_by_source[i] = target_of_slot[slot];
    }
  }

  if (!args.integer("padded")) g.num_rows = rows;
  zero_gaps();
  std::fill(g.row_ptr + rows, g.row_ptr + g.num_rows + 1, edges);
  for (int64_t source = 0, row = 0; source <= g.num_sources; ++source) {
    g.source_row_ptr[source] = row;
    for (; row < rows && g.row_ptr[row] < g.source_ptr[source + 1]; ++row)
      g.source_of_row[row] = source, g.type_of_row[row] = type_at(g.row_ptr[row]);
  }
  counting_sort(
      rows, g.num_types, g.type_ptr, [&](int64_t row) { return g.type_of_row[row]; },
      [&](int64_t row, int32_t at) { g.rows_by_type[at] = row; });
  for (int32_t* array : {g.source_of_row, g.type_of_row, g.rows_by_type})
    zero(array + rows, g.num_rows - rows);
  facts[0] = rows;
}

// The segments of the ids that occur, then empty ones.
void group(const Args& args) {
  const auto index = args.matrix<const int64_t>("index");
  const auto ptr = args.matrix<int32_t>("ptr");
  int32_t* members = args.pointer<int32_t>("members");
  std::vector<int32_t> bounds(args.integer("ids") + 1);
  counting_sort(
      index.cols, bounds.size() - 1, bounds.data(), [&](int64_t i) { return index.data[i]; },
      [&](int64_t i, int32_t at) { members[at] = i; });
  std::fill(std::unique_copy(bounds.begin(), bounds.end(), ptr.data), ptr[1], index.cols);
}

const Export exports[] = {{"extremes", extremes},
                          {"compare_edges", compare_edges},
                          {"prepare", prepare},
                          {"group", group}};

}  // namespace
