// The hash of resrgat_fast/reference/dropout.py.
#pragma once

#include <cmath>

#include "args.h"
#include "simd.h"

enum Stream { kInputStream, kMessageStream, kAttentionStream, kGateStream, kUpdateStream };

template <class T>
class Dropout {
 public:
  Dropout(const Args& args, std::string_view name, uint32_t stream) {
    const double probability = args.real(name);
    active_ = probability > 0;
    if (!active_) return;
    if (!args["seed"].present) throw std::invalid_argument("dropout needs a seed");
    const uint64_t seed = *args.pointer<const int64_t>("seed");
    low_ = seed, high_ = uint32_t(seed >> 32) + stream * 0x3C6EF372u;
    threshold_ = std::nearbyint(probability * 0x1p24);
    gain_ = probability < 1 ? 1 / (1 - probability) : 0;
  }
  explicit operator bool() const { return active_; }

  INLINE uint32_t line_key(int64_t line) const { return mix(mix(uint32_t(line) ^ low_) + high_); }

  // 0 or 1 / (1 - p), for the columns from `column` on.
  template <class V = Vec<T>>
  INLINE V mask(uint32_t key, int64_t column) const {
    constexpr int lanes = sizeof(V) / sizeof(T);
    typename VectorOf<uint32_t, lanes>::type steps;
    UNROLL for (int i = 0; i < lanes; ++i) steps[i] = i * kStep;
    using Signed = typename VectorOf<int32_t, lanes>::type;
    const Signed bits = (Signed)(mix(steps + (key + uint32_t(column) * kStep)) >> 8);
    return __builtin_convertvector(bits, V) >= threshold_ ? splat<V>(gain_) : V{};
  }

  // to = from, masked if there is a mask. Its first column is `first`. It stores whole vectors.
  INLINE void apply(T* to, const T* from, int64_t size, uint32_t key, int64_t first) const {
    const Dropout own = *this;  // which no store can change
    each<T>(size, [&](auto at) LAMBDA {
      store(to + at.column, own ? at(from) * own.mask(key, first + at.column) : at(from));
    });
  }

 private:
  static constexpr uint32_t kStep = 0x61C88647;
  template <class Bits>
  static INLINE Bits mix(Bits bits) {
    bits = (bits ^ (bits >> 16)) * 0x21F0AAADu;
    bits = (bits ^ (bits >> 15)) * 0x735A2D97u;
    return bits ^ (bits >> 15);
  }
  bool active_;
  uint32_t low_ = 0, high_ = 0;
  T threshold_ = 0, gain_ = 1;
};
