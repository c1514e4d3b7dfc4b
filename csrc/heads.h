// Arithmetic on rows that are divided among heads, four heads at a time.
#pragma once

#include <algorithm>

#include "simd.h"

// Heads 4 * index and on. Lanes past the last head repeat it, and are never stored.
struct HeadGroup {
  int64_t index, first, count, head[4];

  HeadGroup(int64_t index, int64_t heads)
      : index(index), first(4 * index), count(std::min<int64_t>(4, heads - first)) {
    for (int j = 0; j < 4; ++j) head[j] = first + std::min<int64_t>(j, count - 1);
  }

  // These two take a row with one value for each head.
  template <class T>
  INLINE Quad<T> of(const T* row) const {
    if (count == 4) return load<Quad<T>>(row + first);
    return Quad<T>{row[head[0]], row[head[1]], row[head[2]], row[head[3]]};
  }
  template <class T>
  INLINE void add(T* row, Quad<T> values) const {
    if (count == 4) return store(row + first, of(row) + values);
    for (int j = 0; j < count; ++j) row[first + j] += values[j];
  }
};

// totals[j] += a^h * b^h, where head h of a row starts at h * step. A `Shared` b serves all heads.
template <bool Shared, class T>
INLINE void add_products(Vec<T> (&totals)[4], const HeadGroup& group, const T* a, int64_t step,
                         const T* b, int64_t width) {
  const T *left[4], *right[4];
  UNROLL for (int j = 0; j < 4; ++j) left[j] = a + group.head[j] * step,
                                     right[j] = Shared ? b : b + group.head[j] * step;
  each<T>(width, [&](auto at) LAMBDA {
    UNROLL for (int j = 0; j < 4; ++j) totals[j] += at(left[j]) * at(right[j]);
  });
}

// out^h = sum over i of weights[i][h] * rows[i]^h, plus out^h itself if `accumulate`.
template <bool Shared, class T>
INLINE void weighted_sum(T* out, int64_t step, const HeadGroup& group, const T* const* rows,
                         const Quad<T>* weights, int count, int64_t width, bool accumulate) {
  auto columns = [&](auto... at) LAMBDA {
    Vec<T> totals[4][sizeof...(at)] = {};
    for (int i = 0; i < count; ++i) {
      UNROLL for (int j = 0; j < 4; ++j) {
        const T* row = Shared ? rows[i] : rows[i] + group.head[j] * step;
        const T weight = ((const T*)&weights[i])[j];
        int v = 0;
        ((totals[j][v++] += weight * at(row)), ...);
      }
    }
    UNROLL for (int j = 0; j < 4; ++j) {
      if (j >= group.count) break;
      T* to = out + (group.first + j) * step;
      int v = 0;
      ((accumulate ? at.add(to, totals[j][v++]) : at.set(to, totals[j][v++])), ...);
    }
  };
  int64_t column = 0;
  for (; column + 2 * kLanes<T> <= width; column += 2 * kLanes<T>)
    columns(Whole<T>{column}, Whole<T>{column + kLanes<T>});
  each<T>(width, columns, column);
}

// Calls body(cursor, head) over a row of heads.
template <class T, class F>
INLINE void each_head(int64_t first, int64_t count, int64_t width, F&& body) {
  for (int64_t h = first; h < first + count; ++h)
    each<T>((h + 1) * width, [&](auto at) LAMBDA { body(at, h); }, h * width);
}

// out^h += weights[h] * row^h for the heads [first, first + count); weights starts at `first`.
template <class T>
INLINE void add_by_head(T* out, const T* weights, const T* row, int64_t first, int64_t count,
                        int64_t width) {
  for (int64_t j = 0; j < count; ++j)
    add_to(out + (first + j) * width, row + (first + j) * width, width, weights[j]);
}
