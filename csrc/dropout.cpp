#include "dropout.h"

#include "parallel.h"

namespace {

template <class T>
void dropout(const Args& args) {
  const auto src = args.matrix<const T>("src");
  const auto out = args.matrix<T>("out");
  const Dropout<T> drop(args, "dropout", args.integer("stream"));
  run_ranges(tasks_for(src.rows * src.cols), src.rows, [&](int, int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const uint32_t key = drop.line_key(line);
      const T* from = src[line];
      T* to = out[line];
      each<T>(src.cols, [&](auto at) LAMBDA { at.set(to, at(from) * drop.mask(key, at.column)); });
    }
  });
}

const Export exported{"dropout_forward", dropout<float>, dropout<double>};

}  // namespace
