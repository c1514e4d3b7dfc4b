// A prepared graph and one layer's view of it. resrgat_fast/core/layout.py describes every field.
#pragma once

#include <algorithm>

#include "args.h"

enum Lines { kPerRow, kPerEdge, kPerSource };

struct Graph {
  int64_t num_sources, num_targets, num_edges, num_rows, num_types, typed;
  int64_t lines, num_self, self_offset, drop_loops;
  int32_t *source, *target, *edge_type;
  int32_t *target_ptr, *edge_of_slot, *source_of_slot, *row_of_slot;
  int32_t *source_ptr, *slot_by_source, *target_by_source, *row_ptr;
  int32_t *source_of_row, *type_of_row, *source_row_ptr, *type_ptr, *rows_by_type;

  explicit Graph(const Args& args) {
    const auto& v = args["view"].integers;
    num_sources = v[0], num_targets = v[1], num_edges = v[2], num_rows = v[3], num_types = v[4];
    typed = v[5], lines = v[8], num_self = v[9], self_offset = v[10], drop_loops = v[11];
    const auto buffer = args.matrix<const int32_t>("graph");
    if (lay_out(const_cast<int32_t*>(args.pointer<const int32_t>("graph")),
                [](int32_t*, int32_t*) {}) != buffer[1])
      throw std::invalid_argument("the graph's buffer does not have the size that its view states");
  }

  // Points the arrays into `next`, and calls padding(begin, end) for each gap between them.
  // Returns their end.
  template <class F>
  int32_t* lay_out(int32_t* next, F&& padding) {
    auto take = [&](int64_t length) {
      int32_t* array = next;
      next += (length + 3) / 4 * 4;
      padding(array + length, next);
      return array;
    };
    source = take(num_edges), target = take(num_edges), edge_type = take(num_edges * typed);
    target_ptr = take(num_targets + 1), edge_of_slot = take(num_edges);
    source_of_slot = take(num_edges), row_of_slot = take(num_edges);
    source_ptr = take(num_sources + 1), slot_by_source = take(num_edges);
    target_by_source = take(num_edges), row_ptr = take(num_rows + 1);
    source_of_row = take(num_rows), type_of_row = take(num_rows);
    source_row_ptr = take(num_sources + 1), type_ptr = take(num_types + 1);
    rows_by_type = take(num_rows);
    return next;
  }

  // Message lines are [0, used_lines), then padding, then the self edges' from first_self_line.
  int64_t used_lines() const { return lines == kPerRow ? source_row_ptr[num_sources] : num_edges; }
  int64_t first_self_line() const {
    return lines == kPerRow ? num_rows : lines == kPerEdge ? num_edges : self_offset;
  }
  int64_t self_table_line(int64_t target, int64_t table_size) const {
    return lines == kPerRow ? table_size - 1 : std::min(num_edges + target, table_size - 1);
  }
  // The target of the self edge from `source`, or -1.
  int64_t self_target(int64_t source) const {
    return source >= self_offset && source < self_offset + num_self ? source - self_offset : -1;
  }
  // Lines of an edge table before this one serve a single edge.
  int64_t first_shared_line(int64_t table_size) const {
    if (lines == kPerRow) return 0;
    return table_size >= num_edges + num_self ? num_edges + num_self : table_size - 1;
  }
};
