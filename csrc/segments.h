// Shares segments out among tasks, cutting through hubs, and puts the parts together again.
#pragma once

#include "parallel.h"
#include "simd.h"

// Sums run in chunks of this many terms, which bounds both scratch space and rounding error.
constexpr int kChunk = 256;

// The members [begin, end) of one segment. One piece `starts` each segment.
struct Piece {
  int64_t segment, begin, end;
  bool starts, whole;
};

class Split {
 public:
  // Segments beyond `stored` are empty. A segment costs as much as `overhead` members, and a
  // member touches `width` elements.
  Split(const int32_t* ptr, int64_t stored, int64_t segments, int64_t overhead, int64_t width)
      : ptr_(ptr), stored_(stored) {
    const int64_t total = start(segments) + overhead * segments;
    tasks = tasks_for(total * width);
    for (int task = 0; task < tasks; ++task) {
      const int64_t share = total * task / tasks;
      int64_t low = 0, high = segments;
      while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        (start(middle) + overhead * middle <= share ? low : high) = middle;
      }
      int64_t position = start(low);
      if (start(low + 1) - position > 2 * kChunk)
        position = std::clamp(share - overhead * low, position, start(low + 1) - 1);
      bounds_.push_back({low, position});
    }
    bounds_.push_back({segments, start(segments)});
  }

  int64_t first(int task) const { return bounds_[task].segment; }
  int64_t last(int task) const { return bounds_[task + 1].segment + cut(task + 1); }  // exclusive
  bool cut(int task) const { return bounds_[task].position > start(first(task)); }
  bool cuts() const {
    for (int task = 1; task < tasks; ++task)
      if (cut(task)) return true;
    return false;
  }
  int64_t position(int task) const { return bounds_[task].position; }

  Piece piece(int task, int64_t segment) const {
    const int64_t from = start(segment), to = start(segment + 1);
    const int64_t begin = std::max(from, position(task)), end = std::min(to, position(task + 1));
    return {segment, begin, end, begin == from, begin == from && end == to};
  }

  // body(piece) for each piece of a task, in order.
  template <class F>
  void pieces(int task, F&& body) const {
    for (int64_t s = first(task), end = last(task); s < end; ++s) body(piece(task, s));
  }

  // body(piece) for the parts of hubs: at most the task's first piece and its last.
  template <class F>
  void cut_pieces(int task, F&& body) const {
    const int64_t begin = first(task), end = last(task);
    for (int64_t s = begin; s < end; s = std::max(s + 1, end - 1))
      if (const Piece part = piece(task, s); !part.whole) body(part);
  }

  int tasks;

 private:
  int64_t start(int64_t segment) const { return ptr_[std::min(segment, stored_)]; }
  struct Bound {
    int64_t segment, position;
  };
  const int32_t* ptr_;
  int64_t stored_;
  std::vector<Bound> bounds_;
};

// Output rows that are sums over members. A task that continues a row which an earlier task began
// gets a spare one, and `merge` adds those in order.
template <class T>
class SplitRows {
 public:
  SplitRows(Matrix<T> out, int tasks) : out_(out), spare_(tasks, out.cols), shared_(tasks, -1) {}
  SplitRows(Matrix<T> out, const Split& split) : SplitRows(out, split.tasks) {
    for (int task = 0; task < split.tasks; ++task)
      if (split.cut(task)) continues(task, split.first(task));
  }
  void continues(int task, int64_t row) { shared_[task] = row; }
  T* operator()(int task, int64_t row) const {
    return row == shared_[task] ? spare_[task] : out_[row];
  }
  void merge() const {
    for (size_t task = 0; out_ && task < shared_.size(); ++task)
      if (shared_[task] >= 0) add_to(out_[shared_[task]], spare_[task], out_.cols);
  }
  explicit operator bool() const { return out_.present; }
  int64_t cols() const { return out_.cols; }

 private:
  Matrix<T> out_;
  Scratch<T> spare_;
  std::vector<int64_t> shared_;
};

// Sums runs of terms into the rows of a SplitRows. Each row is one run.
template <class T>
class RunSum {
 public:
  RunSum(const SplitRows<T>& rows, int task) : rows_(rows), task_(task), chunk_(1, rows.cols()) {}
  RunSum(const RunSum&) = delete;
  ~RunSum() { flush(); }

  // Where to add the next term of `row`, which is zeroed when it first comes up.
  INLINE T* operator[](int64_t row) {
    if (row != row_) {
      flush();
      row_ = row, terms_ = 0, to_ = rows_(task_, row);
      zero(to_, rows_.cols());
    } else if (++terms_ % kChunk == 0) {
      flush();
      to_ = chunk_[0];
    }
    return to_;
  }

 private:
  void flush() {
    if (to_ != chunk_[0]) return;
    add_to(rows_(task_, row_), to_, rows_.cols());
    zero(to_, rows_.cols());
  }
  const SplitRows<T>& rows_;
  int task_;
  Scratch<T> chunk_;
  int64_t row_ = -1, terms_ = 0;
  T* to_ = nullptr;
};

// An output that every task adds to, such as a weight's gradient. Rows before `first_shared` have
// one writer each, and need no copy per task.
template <class T>
class SharedSum {
 public:
  SharedSum(Matrix<T> out, int tasks, int64_t first_shared = 0)
      : out_(out), first_(first_shared), rows_(out ? out.rows - first_shared : 0), parts_(tasks) {}

  class alignas(64) Part {
   public:
    explicit Part(const SharedSum& sum) : sum_(sum), recent(sum.rows_, sum.out_.cols) {}

    // Where to add the next term of `row`. Earlier pointers stay valid.
    INLINE T* operator[](int64_t row) {
      if (row < sum_.first_) {
        zero(sum_.out_[row], sum_.out_.cols);
        return sum_.out_[row];
      }
      if (++terms_ > 4 * kChunk + 16 * sum_.rows_) flush();
      return recent[row - sum_.first_];
    }

   private:
    friend SharedSum;
    void flush() {
      if (!older_) older_ = std::make_unique<Scratch<T>>(sum_.rows_, sum_.out_.cols);
      add_to((*older_)[0], recent[0], sum_.rows_ * recent.stride);
      zero(recent[0], sum_.rows_ * recent.stride);
      terms_ = 0;
    }
    const SharedSum& sum_;
    std::unique_ptr<Scratch<T>> older_;
    int64_t terms_ = 0;

   public:
    Scratch<T> recent;  // for terms that are sums themselves
  };

  Part& part(int task) {
    if (!parts_[task]) parts_[task] = std::make_unique<Part>(*this);
    return *parts_[task];
  }

  void merge() const {
    const int tasks = tasks_for(rows_ * out_.cols * parts_.size() / 4);
    run_ranges(tasks, rows_, [&](int, int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        T* total = out_[first_ + row];
        zero(total, out_.cols);
        for (const auto& part : parts_) {
          if (part) add_to(total, part->recent[row], out_.cols);
          if (part && part->older_) add_to(total, (*part->older_)[row], out_.cols);
        }
      }
    });
  }
  explicit operator bool() const { return out_.present; }

 private:
  Matrix<T> out_;
  int64_t first_, rows_;
  std::vector<std::unique_ptr<Part>> parts_;
};
