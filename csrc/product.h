// Matrix products on blocks that stay in cache, so that a kernel can fuse what comes around them.
#pragma once

#include "parallel.h"
#include "simd.h"

// A panel is as many columns as one tile keeps in registers.
constexpr int kPanelVectors = VECTOR_BYTES == 64 ? 4 : 2;
template <class T>
constexpr int kPanel = kPanelVectors* kLanes<T>;

// The left factor: element (i, k) is data[i * row_step + k * depth_step].
template <class T>
struct Left {
  const T* data;
  int64_t row_step, depth_step;
};

// The right factor, in panels. Whole vectors may be read past its last column.
template <class T>
struct Right {
  const T* data;
  int64_t depth_step, panel_step;

  static Right rows(const T* data, int64_t stride) { return {data, stride, kPanel<T>}; }
};

// `count` weight matrices of [depth, cols], copied so that each panel is contiguous.
template <class T>
class Packed {
 public:
  // Element (k, j) of matrix m is from[m * matrix_step + k * depth_step + j * col_step].
  Packed(const T* from, int64_t count, int64_t matrix_step, int64_t depth, int64_t depth_step,
         int64_t cols, int64_t col_step)
      : panels_((cols + kPanel<T> - 1) / kPanel<T>),
        data_(count * panels_, depth * kPanel<T>, kUnset) {
    for (int64_t panel = 0; panel < count * panels_; ++panel) {
      const int64_t first = panel % panels_ * kPanel<T>;
      const int64_t width = std::min<int64_t>(kPanel<T>, cols - first);
      const T* in = from + panel / panels_ * matrix_step + first * col_step;
      T* to = data_[panel];
      if (width < kPanel<T>) zero(to, depth * kPanel<T>);
      for (int64_t k = 0; k < depth; ++k, in += depth_step, to += kPanel<T>) {
        if (width < kPanel<T>) {
          for (int64_t j = 0; j < width; ++j) to[j] = in[j * col_step];
        } else if (col_step == 1) {
          std::memcpy(to, in, sizeof(T) * kPanel<T>);
        } else {
          UNROLL for (int j = 0; j < kPanel<T>; ++j) to[j] = in[j * col_step];
        }
      }
    }
  }
  Right<T> operator[](int64_t matrix) const {
    return {data_[matrix * panels_], kPanel<T>, data_.stride};
  }

 private:
  int64_t panels_;
  Scratch<T> data_;
};

// out[rows, cols] = left[rows, depth] right[depth, cols], plus out itself if `accumulate`.
template <class T>
void product(Left<T> left, Right<T> right, T* out, int64_t out_stride, int64_t rows, int64_t depth,
             int64_t cols, bool accumulate);
