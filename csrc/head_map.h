// A weight [heads * channels, cols], seen as one map W^h for each head.
#pragma once

#include "product.h"
#include "segments.h"

// A *line* has `channels` for each head, and a row of a *block* has `cols` for each. Without a
// weight it is false, and does nothing.
template <class T>
class HeadMap {
 public:
  HeadMap(Matrix<const T> weight, int64_t heads, bool spreads, bool gathers)
      : cols(weight ? weight.cols : 0),
        heads_(weight ? heads : 0),
        channels_(weight.rows / heads),
        out_(weight.data, heads_ * spreads, channels_ * cols, channels_, cols, cols, 1),
        back_(weight.data, heads_ * gathers, channels_ * cols, cols, 1, channels_, cols) {}

  explicit operator bool() const { return heads_; }
  Scratch<T> block(int64_t rows) const { return {heads_ ? rows : 0, heads_ * cols, kUnset}; }

  // block^h = (W^h)^T line^h, for `count` contiguous lines.
  void spread(const T* lines, int64_t count, const Scratch<T>& block) const {
    for (int64_t h = 0; h < heads_; ++h)
      product<T>({lines + h * channels_, heads_ * channels_, 1}, out_[h], block[0] + h * cols,
                 block.stride, count, channels_, cols, false);
  }

  // line^h = W^h block^h, plus itself if `accumulate`.
  void gather(const Scratch<T>& block, int64_t count, const Scratch<T>& lines,
              bool accumulate) const {
    for (int64_t h = 0; h < heads_; ++h)
      product<T>({block[0] + h * cols, block.stride, 1}, back_[h], lines[0] + h * channels_,
                 lines.stride, count, cols, channels_, accumulate);
  }

  // d_W^h += sum of line^h (block^h)^T, if that gradient is wanted.
  void add_gradient(SharedSum<T>& d_weight, int task, const T* lines, const Scratch<T>& block,
                    int64_t count) const {
    for (int64_t h = 0; d_weight && h < heads_; ++h) {
      const Scratch<T>& total = d_weight.part(task).recent;
      product<T>({lines + h * channels_, 1, heads_ * channels_},
                 Right<T>::rows(block[0] + h * cols, block.stride), total[h * channels_],
                 total.stride, channels_, count, cols, true);
    }
  }

  const int64_t cols;

 private:
  int64_t heads_, channels_;
  Packed<T> out_, back_;
};
