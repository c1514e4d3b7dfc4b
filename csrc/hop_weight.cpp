// weight[r, k] = clamp(clamp(reach[r], 1, K) - k, 0, 1). reference/hop_weight.py has the slopes.
#include <algorithm>

#include "args.h"

namespace {

template <class T>
void forward(const Args& args) {
  const T* reach = args.pointer<const T>("reach");
  const auto out = args.matrix<T>("out");
  for (int64_t type = 0; type < out.rows; ++type)
    for (int64_t k = 0; k < out.cols; ++k)
      out[type][k] = std::clamp<T>(std::clamp<T>(reach[type], 1, out.cols) - k, 0, 1);
}

template <class T>
void backward(const Args& args) {
  const T* reach = args.pointer<const T>("reach");
  const auto grad = args.matrix<const T>("grad");
  T* d_reach = args.into<T>("reach").data;
  for (int64_t type = 0; type < grad.rows; ++type) {
    const T hops = std::clamp<T>(reach[type], 1, grad.cols);
    T total = 0;
    for (int64_t k = 0; k < grad.cols; ++k) {
      const T left = hops - k;
      if (!(left < 0 || left > 1))
        total += left == 0 || left == 1 ? grad[type][k] / 2 : grad[type][k];
    }
    const bool leads_away = reach[type] > hops ? total < 0 : reach[type] < hops && total > 0;
    d_reach[type] = leads_away ? 0 : total;
  }
}

const Export exports[] = {{"hop_weight_forward", forward<float>, forward<double>},
                          {"hop_weight_backward", backward<float>, backward<double>}};

}  // namespace
