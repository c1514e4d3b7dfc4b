// The named arguments of one kernel call, as resrgat_fast/cpu/launch.py passes them.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

// A contiguous tensor, seen as [rows, cols]. A vector is one row. It is false where None was
// passed.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t rows = 0, cols = 0;
  bool present = false;

  T* operator[](int64_t row) const { return data + row * cols; }
  explicit operator bool() const { return present; }
};

// Faulting a large tensor in by 4 KB pages can cost more than computing it.
void advise_huge_pages(void* data, size_t bytes);

class Args {
 public:
  struct Value {
    std::string_view name;
    bool present = false;
    double real = 0;
    std::array<int64_t, 12> integers{};  // one integer, a tensor's (address, rows, cols), or a View
  };
  std::vector<Value> values, gradients;

  const Value& operator[](std::string_view name) const {
    for (const Value& value : values)
      if (value.name == name) return value;
    throw std::invalid_argument("missing kernel argument " + std::string(name));
  }
  int64_t integer(std::string_view name) const { return (*this)[name].integers[0]; }
  double real(std::string_view name) const { return (*this)[name].real; }

  template <class T>
  Matrix<T> matrix(std::string_view name) const {
    return view<T>((*this)[name]);
  }
  // Where the gradient of an input goes. It is false if none is wanted.
  template <class T>
  Matrix<T> into(std::string_view name) const {
    for (const Value& value : gradients)
      if (value.name == name) return view<T>(value);
    return {};
  }
  template <class T>
  T* pointer(std::string_view name) const {
    return view<T>((*this)[name]).data;
  }

 private:
  template <class T>
  static Matrix<T> view(const Value& value) {
    const auto& facts = value.integers;
    const Matrix<T> out{reinterpret_cast<T*>(facts[0]), facts[1], facts[2], value.present};
    if constexpr (!std::is_const_v<T>) advise_huge_pages(out.data, out.rows * out.cols * sizeof(T));
    return out;
  }
};

// Makes a kernel callable from Python. It runs without the GIL. Define one at namespace scope.
struct Export {
  using Kernel = void (*)(const Args&);
  Export(const char* name, Kernel for_float, Kernel for_double);
  Export(const char* name, Kernel kernel) : Export(name, kernel, kernel) {}
};
