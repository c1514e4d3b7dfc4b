// Portable vectors, in the compiler's vector extension, as wide as this build's instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(VECTOR_BYTES)  // lets a test try any width on any processor
#elif defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
constexpr int kLanes = VECTOR_BYTES / sizeof(T);
template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;
template <class T>
using Quad = typename VectorOf<T, 4>::type;  // one value for each of four heads
template <class V>
using Scalar = std::decay_t<decltype(V{}[0])>;

template <class V, class T>
INLINE V splat(T value) {
  return Scalar<V>(value) - V{};
}
template <class V, class T>
INLINE V load(const T* from) {
  V value;
  std::memcpy(&value, from, sizeof(V));
  return value;
}
template <class V, class T>
INLINE void store(T* to, V value) {
  std::memcpy(to, &value, sizeof(V));
}

// Cursors at one column of any row: at(row) loads, at.set(row, v) stores, at.add(row, v) adds.
template <class T, class V = Vec<T>>
struct Whole {
  int64_t column;
  INLINE V operator()(const T* row) const { return load<V>(row + column); }
  INLINE void set(T* row, V value) const { store(row + column, value); }
  INLINE void add(T* row, V value) const { set(row, (*this)(row) + value); }
  INLINE V only(V value) const { return value; }
};

// The last `count` columns, fewer than a vector. Missing lanes load as 0.
template <class T>
struct Tail {
  int64_t column;
  int count;

  INLINE auto mask() const {
    Vec<T> lane;
    UNROLL for (int i = 0; i < kLanes<T>; ++i) lane[i] = i;
    return lane < T(count);
  }
  INLINE Vec<T> only(Vec<T> value) const { return mask() ? value : Vec<T>{}; }

  INLINE Vec<T> operator()(const T* row) const {
#if defined(__AVX512F__) && VECTOR_BYTES == 64
    if constexpr (sizeof(T) == 4)
      return _mm512_maskz_loadu_ps((1u << count) - 1, row + column);
    else
      return _mm512_maskz_loadu_pd((1u << count) - 1, row + column);
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    if constexpr (sizeof(T) == 4)
      return _mm256_maskload_ps(row + column, (__m256i)mask());
    else
      return _mm256_maskload_pd(row + column, (__m256i)mask());
#else
    Vec<T> value{};
    UNROLL for (int i = 0; i < kLanes<T> - 1; ++i) value[i] = i < count ? row[column + i] : 0;
    return value;
#endif
  }

  // By halves: AVX2's masked store is slow on AMD.
  template <int Lanes>
  INLINE void set_part(T* to, typename VectorOf<T, 2 * Lanes>::type value) const {
    if constexpr (Lanes == 1) {
      if (count & 1) *to = value[0];
    } else {
      using Half = typename VectorOf<T, Lanes>::type;
      const Half low = load<Half>((const T*)&value), high = load<Half>((const T*)&value + Lanes);
      if (!(count & Lanes)) return set_part<Lanes / 2>(to, low);
      store(to, low);
      set_part<Lanes / 2>(to + Lanes, high);
    }
  }
  INLINE void set(T* row, Vec<T> value) const { set_part<kLanes<T> / 2>(row + column, value); }
  INLINE void add(T* row, Vec<T> value) const { set(row, (*this)(row) + value); }
};

// Calls body(cursor) for each vector of columns in [begin, size).
template <class T, class F>
INLINE void each(int64_t size, F&& body, int64_t begin = 0) {
  for (; begin + kLanes<T> <= size; begin += kLanes<T>) body(Whole<T>{begin});
  if (begin < size) body(Tail<T>{begin, int(size - begin)});
}

template <class T>
INLINE void add_to(T* to, const T* from, int64_t size, T weight = 1) {
  each<T>(size, [&](auto at) LAMBDA { at.add(to, weight * at(from)); });
}

template <class T>
INLINE void prefetch(const T* row, int64_t size) {
  for (int64_t i = 0; i < size; i += 64 / sizeof(T)) __builtin_prefetch(row + i);
}

template <class V>
INLINE Scalar<V> sum(V value) {
  using T = Scalar<V>;
  constexpr int half = sizeof(V) / sizeof(T) / 2;
  if constexpr (half == 1) {
    return value[0] + value[1];
  } else {
    using Half = typename VectorOf<T, half>::type;
    return sum(load<Half>((const T*)&value) + load<Half>((const T*)&value + half));
  }
}

template <class T>
INLINE T dot(const T* a, const T* b, int64_t size) {
  Vec<T> even{}, odd{};
  int64_t column = 0;
  for (; column + 2 * kLanes<T> <= size; column += 2 * kLanes<T>) {
    const Whole<T> first{column}, second{column + kLanes<T>};
    even += first(a) * first(b), odd += second(a) * second(b);
  }
  each<T>(
      size, [&](auto at) LAMBDA { even += at(a) * at(b); }, column);
  return sum(even + odd);
}

template <class T>
INLINE Quad<T> sums(const Vec<T> (&values)[4]) {
#if defined(__AVX2__) && VECTOR_BYTES >= 32
  if constexpr (sizeof(T) == 4) {
    __m256 v[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      v[i] = load<__m256>((const T*)&values[i]);
      if constexpr (kLanes<T> == 16) v[i] += load<__m256>((const T*)&values[i] + 8);
    }
    const __m256 both = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    return _mm256_castps256_ps128(both) + _mm256_extractf128_ps(both, 1);
  }
#endif
  return Quad<T>{sum(values[0]), sum(values[1]), sum(values[2]), sum(values[3])};
}

// Keeps `a` where either is NaN.
template <class V>
INLINE V larger(V a, V b) {
  return b > a ? b : a;
}

// exp(x) = scale * (1 + rest), with x limited to where scale is a normal number.
template <class V>
INLINE void split_exp(V x, V& scale, V& rest) {
  using T = Scalar<V>;
  constexpr bool single = sizeof(T) == 4;
  using Bits = std::conditional_t<single, uint32_t, uint64_t>;
  using BitVector = typename VectorOf<Bits, sizeof(V) / sizeof(T)>::type;
  const V limit = splat<V>(single ? 87 : 708);
  x = larger(x, -limit);
  x = limit < x ? limit : x;
  // Adding `magic` rounds to a whole number, and leaves its biased exponent in the low bits.
  const T magic = single ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  const V shifted = x * T(1.4426950408889634) + magic, whole = shifted - magic;
  const V r = x - whole * T(0.693145751953125) - whole * T(1.4286068203094172e-6);
  scale = (V)((BitVector)shifted << (single ? 23 : 52));
  constexpr int degree = single ? 7 : 13;  // Taylor's series, on |r| <= ln(2) / 2
  double coefficient = single ? 1 / 5040. : 1 / 6227020800.;
  V series = splat<V>(coefficient);
  UNROLL for (int k = degree; k > 2; --k) series = series * r + T(coefficient *= k);
  rest = series * (r * r) + r;
}

template <class V>
INLINE V vexp(V x) {
  V scale, rest;
  split_exp(x, scale, rest);
  return x < Scalar<V>(sizeof(x[0]) == 4 ? -87 : -708) ? V{} : scale * rest + scale;
}

template <class V>
INLINE V vexpm1(V x) {
  V scale, rest;
  split_exp(x, scale, rest);
  return scale * rest + (scale - 1);
}

template <class V>
INLINE V vsigmoid(V x) {
  return 1 / (1 + vexp(-x));
}

template <class V>
INLINE V vtanh(V x) {
  const V e = vexpm1(x + x);
  return e / (e + 2);
}

template <class T>
struct Moments {
  T mean, variance;
};

template <class T>
INLINE Moments<T> moments(const T* row, int64_t size) {
  Vec<T> total{}, squares{};
  each<T>(size, [&](auto at) LAMBDA { total += at(row); });
  const T mean = sum(total) / size;
  each<T>(size, [&](auto at) LAMBDA {
    const Vec<T> centred = at.only(at(row) - mean);
    squares += centred * centred;
  });
  return {mean, sum(squares) / size};
}

constexpr double kNormEps = 1e-5;
