// Tasks on torch's own thread pool, and sums over tasks in a fixed order.
#pragma once

#include <algorithm>
#include <cstring>
#include <exception>
#include <memory>
#include <new>
#include <vector>

#include "args.h"

using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*),
                                void*);
inline ParallelFor torch_parallel_for = nullptr;
inline thread_local int num_threads = 1;

// `work` counts touched elements. Results depend on the number of tasks, never on their timing.
inline int tasks_for(int64_t work) { return std::clamp<int64_t>(work / 16384, 1, num_threads); }

template <class F>
void run_tasks(int tasks, F&& body) {
  if (tasks == 1) return body(0);
  std::vector<std::exception_ptr> errors(tasks);
  auto guarded = [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      try {
        body(int(task));
      } catch (...) {
        errors[task] = std::current_exception();
      }
    }
  };
  auto call = [](int64_t begin, int64_t end, void* f) { (*(decltype(guarded)*)f)(begin, end); };
  if (torch_parallel_for(0, tasks, 1, call, &guarded)) throw std::runtime_error("threads failed");
  for (auto& error : errors)
    if (error) std::rethrow_exception(error);
}

// body(task, begin, end) over equal shares of [0, size).
template <class F>
void run_ranges(int tasks, int64_t size, F&& body) {
  run_tasks(tasks, [&](int task) { body(task, size * task / tasks, size * (task + 1) / tasks); });
}

template <class T>
void zero(T* data, int64_t size) {
  if (size > 0) std::memset(data, 0, size * sizeof(T));
}

template <class T>
void copy(T* to, const T* from, int64_t size) {
  if (size > 0) std::memcpy(to, from, size * sizeof(T));
}

// For scratch that is written before it is read: only each row's last cache line is zeroed.
constexpr bool kUnset = false;

// Zeroed rows that start on cache lines. Whole vectors may be read past a row's end, and the
// stride is an odd number of lines, so that a column does not crowd a few cache sets.
template <class T>
class Scratch {
 public:
  Scratch(int64_t rows, int64_t cols, bool zeroed = true)
      : stride((((cols * sizeof(T) + 63) / 64) | 1) * 64 / sizeof(T)) {
    const int64_t size = rows * stride + 64 / sizeof(T);
    data_.reset(static_cast<T*>(::operator new(size * sizeof(T), std::align_val_t(64))));
    if (zeroed) zero(data_.get(), size);
    constexpr int64_t line = 64 / sizeof(T);
    for (int64_t row = 0; !zeroed && row < rows; ++row)
      zero((*this)[row] + cols / line * line, line);
  }
  T* operator[](int64_t row) const { return data_.get() + row * stride; }
  int64_t stride;

 private:
  struct Free {
    void operator()(T* data) const { ::operator delete(data, std::align_val_t(64)); }
  };
  std::unique_ptr<T, Free> data_;
};
