// GAT's logits <x^h, vector^h>, for one vector or two.
#include "heads.h"
#include "segments.h"

namespace {

constexpr const char* kVectors[] = {"first", "second"};
constexpr const char* kLogits[] = {"first_logits", "second_logits"};

template <class T>
void forward(const Args& args) {
  const auto x = args.matrix<const T>("x");
  const int64_t heads = args.integer("heads"), width = x.cols / heads;
  const T* vectors[] = {args.pointer<const T>(kVectors[0]), args.pointer<const T>(kVectors[1])};
  const Matrix<T> outs[] = {args.matrix<T>(kLogits[0]), args.matrix<T>(kLogits[1])};
  run_ranges(tasks_for(x.rows * x.cols), x.rows, [&](int, int64_t line, int64_t end) {
    for (; line < end; ++line) {
      for (int64_t index = 0; 4 * index < heads; ++index) {
        const HeadGroup group(index, heads);
        for (int k = 0; k < 2 && vectors[k]; ++k) {
          Vec<T> totals[4] = {};
          add_products<false>(totals, group, x[line], width, vectors[k], width);
          const Quad<T> logits = sums<T>(totals);
          for (int j = 0; j < group.count; ++j) outs[k][line][group.first + j] = logits[j];
        }
      }
    }
  });
}

// d_x^h = sum of d_logit^h vector^h, and d_vector^h = sum over lines of d_logit^h x^h.
template <class T>
void backward(const Args& args) {
  const auto x = args.matrix<const T>("x");
  const auto d_x = args.into<T>("x");
  const int64_t heads = args.integer("heads"), width = x.cols / heads;
  const int tasks = tasks_for(x.rows * x.cols);
  const T* vectors[] = {args.pointer<const T>(kVectors[0]), args.pointer<const T>(kVectors[1])};
  const Matrix<const T> grads[] = {args.matrix<const T>(kLogits[0]),
                                   args.matrix<const T>(kLogits[1])};
  SharedSum<T> d_vectors[] = {{args.into<T>(kVectors[0]), tasks},
                              {args.into<T>(kVectors[1]), tasks}};
  run_ranges(tasks, x.rows, [&](int task, int64_t line, int64_t end) {
    for (; line < end; ++line) {
      if (d_x) zero(d_x[line], x.cols);
      for (int k = 0; k < 2 && vectors[k]; ++k) {
        if (d_x) add_by_head(d_x[line], grads[k][line], vectors[k], 0, heads, width);
        if (d_vectors[k])
          add_by_head(d_vectors[k].part(task)[0], grads[k][line], x[line], 0, heads, width);
      }
    }
  });
  d_vectors[0].merge(), d_vectors[1].merge();
}

const Export exports[] = {{"head_logits_forward", forward<float>, forward<double>},
                          {"head_logits_backward", backward<float>, backward<double>}};

}  // namespace
