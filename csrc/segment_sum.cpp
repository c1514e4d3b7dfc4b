// out[s] = the sum of src[m] over the members m of segment s.
#include "segments.h"

namespace {

template <class T>
void segment_sum(const Args& args) {
  const auto src = args.matrix<const T>("src");
  const auto out = args.matrix<T>("out");
  const int32_t* members = args.pointer<const int32_t>("members");
  const auto ptr = args.matrix<const int32_t>("ptr");
  const Split split(ptr.data, ptr.cols - 1, out.rows, 1, src.cols);
  const SplitRows<T> rows(out, split);
  run_tasks(split.tasks, [&](int task) {
    RunSum<T> total(rows, task);
    const int64_t end = split.position(task + 1);
    split.pieces(task, [&](const Piece& piece) {
      total[piece.segment];
      for (int64_t i = piece.begin; i < piece.end; ++i) {
        if (members && i + 8 < end) prefetch(src[members[i + 8]], src.cols);
        add_to(total[piece.segment], src[members ? members[i] : i], src.cols);
      }
    });
  });
  rows.merge();
}

const Export exported{"segment_sum_forward", segment_sum<float>, segment_sum<double>};

}  // namespace
