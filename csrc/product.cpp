#include "product.h"

namespace {

template <class T, int Rows, int Vectors>
INLINE void tile(Left<T> left, const T* right, int64_t right_step, T* out, int64_t out_stride,
                 int64_t depth, int last_lanes, bool accumulate) {
  Vec<T> total[Rows][Vectors] = {};
  const T* a = left.data;
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k) {
    Vec<T> b[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) b[v] = load<Vec<T>>(right + v * kLanes<T>);
    UNROLL for (int i = 0; i < Rows; ++i) {
      const Vec<T> factor = splat<Vec<T>>(a[i * left.row_step]);
      UNROLL for (int v = 0; v < Vectors; ++v) total[i][v] += factor * b[v];
    }
    a += left.depth_step, right += right_step;
  }
  UNROLL for (int i = 0; i < Rows; ++i) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      auto put = [&](auto at) LAMBDA {
        accumulate ? at.add(out + i * out_stride, total[i][v])
                   : at.set(out + i * out_stride, total[i][v]);
      };
      if (v + 1 < Vectors || last_lanes == kLanes<T>)
        put(Whole<T>{v * kLanes<T>});
      else
        put(Tail<T>{v * kLanes<T>, last_lanes});
    }
  }
}

template <class T, int Vectors>
void panel(Left<T> left, const T* right, int64_t right_step, T* out, int64_t out_stride,
           int64_t rows, int64_t depth, int64_t cols, bool accumulate) {
  if constexpr (Vectors > 1)
    if (cols <= (Vectors - 1) * kLanes<T>)
      return panel<T, Vectors - 1>(left, right, right_step, out, out_stride, rows, depth, cols,
                                   accumulate);
  const int last_lanes = cols - (Vectors - 1) * kLanes<T>;
  auto tiles = [&](auto height) LAMBDA {
    for (; rows >= height; rows -= height) {
      tile<T, height, Vectors>(left, right, right_step, out, out_stride, depth, last_lanes,
                               accumulate);
      left.data += height * left.row_step, out += height * out_stride;
      if (height == 6 && rows == 14) {  // 4 + 4 keeps more products in flight than 6 + 2
        rows = 8;
        break;
      }
    }
  };
  if (rows != 8) tiles(std::integral_constant<int, 6>{});
  tiles(std::integral_constant<int, 4>{});
  tiles(std::integral_constant<int, 2>{});
  tiles(std::integral_constant<int, 1>{});
}

}  // namespace

template <class T>
void product(Left<T> left, Right<T> right, T* out, int64_t out_stride, int64_t rows, int64_t depth,
             int64_t cols, bool accumulate) {
  for (int64_t first = 0; first < cols; first += kPanel<T>, right.data += right.panel_step)
    panel<T, kPanelVectors>(left, right.data, right.depth_step, out + first, out_stride, rows,
                            depth, std::min<int64_t>(kPanel<T>, cols - first), accumulate);
}

template void product(Left<float>, Right<float>, float*, int64_t, int64_t, int64_t, int64_t, bool);
template void product(Left<double>, Right<double>, double*, int64_t, int64_t, int64_t, int64_t,
                      bool);
