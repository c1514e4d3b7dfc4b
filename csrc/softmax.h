// The running state of an online softmax, in each lane of a vector.
#pragma once

#include <vector>

#include "simd.h"

template <class V>
struct Running {
  static constexpr Scalar<V> kLowest = -std::numeric_limits<Scalar<V>>::infinity();

  V peak = splat<V>(kLowest);
  V total{};  // the sum of weight(score)
  V dot{};    // in backward, the sum of weight(score) * d_alpha

  INLINE V shift() const { return peak == kLowest ? V{} : peak; }
  INLINE V weight(V score) const { return vexp(score - shift()); }
  INLINE V inverse() const { return total == 0 ? V{} : 1 / total; }

  // Takes in a higher peak. Returns what earlier sums must be multiplied by.
  INLINE V raise(V other) {
    const V previous = peak;
    peak = larger(peak, other);
    const V factor = weight(previous);
    total *= factor, dot *= factor;
    return factor;
  }

  void merge(const Running& other) {
    raise(other.peak);
    const V factor = weight(other.peak);
    total += factor * other.total, dot += factor * other.dot;
  }
};

// The states of one piece of a hub.
template <class V>
struct HubPart {
  int64_t segment;
  std::vector<Running<V>> states;
};

// The states of a whole hub, from every task's parts.
template <class V, class Parts>
std::vector<Running<V>> merge_hub(const Parts& by_task, int64_t segment) {
  std::vector<Running<V>> states;
  for (const auto& parts : by_task) {
    for (const HubPart<V>& part : parts) {
      if (part.segment != segment) continue;
      states.resize(part.states.size());
      for (size_t i = 0; i < states.size(); ++i) states[i].merge(part.states[i]);
    }
  }
  return states;
}
