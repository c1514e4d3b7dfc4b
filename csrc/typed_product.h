// Products with one block-diagonal weight for each type. Lines come in batches of one type, and a
// kernel says how each line is read and where its result goes.
#pragma once

#include "product.h"

constexpr int kBatch = 96;

// Up to kBatch lines from `first` on, and how many lines of other tensors they read and write.
struct Batch {
  int64_t type, first, count, links;
};

// An output that every task adds to. The first adds in place, and each other to a copy.
template <class T>
class Copies {
 public:
  Copies(Matrix<T> out, int tasks) : out_(out), copies_(tasks) {}

  // Each task calls it once.
  Matrix<T> open(int task, bool adds) {
    Matrix<T> own = out_;
    const int64_t size = own.rows * own.cols;
    if (task) {
      copies_[task].reset(own.data = new T[size]);
      advise_huge_pages(own.data, size * sizeof(T));
    }
    if (task || !adds) zero(own.data, size);
    return own;
  }
  void merge() const {
    const int64_t size = out_.rows * out_.cols;
    run_ranges(tasks_for(size * (copies_.size() - 1) / 4), size, [&](int, int64_t at, int64_t end) {
      for (const auto& own : copies_)
        if (own) add_to(out_.data + at, own.get() + at, end - at);
    });
  }

 private:
  Matrix<T> out_;
  std::vector<std::unique_ptr<T[]>> copies_;
};

template <class T>
class TypedProduct {
 public:
  // `batches` are in the order of their types. Each task keeps a copy of `copied` lines, so there
  // are only as many tasks as keep those in proportion to the work.
  TypedProduct(const Args& args, std::vector<Batch> batches, int64_t depth, int64_t width,
               int64_t copied)
      : batches_(std::move(batches)),
        weight_(args.pointer<const T>("weight")),
        blocks_(args.integer("blocks")),
        depth_(depth),
        width_(width),
        inputs_(depth / blocks_),
        outputs_(width / blocks_) {
    std::vector<int64_t> ends;
    int64_t cost = 0, links = 0, previous = -1;
    for (const Batch& batch : batches_) {
      const int64_t lines = batch.count + (batch.type != previous ? 16 : 0);  // a new weight
      cost += lines * depth * (outputs_ + 8) / 32 + batch.links * (depth + width) / 2;
      ends.push_back(cost), links += batch.links, previous = batch.type;
    }
    tasks = std::min<int64_t>(tasks_for(cost / 4), 2 + 2 * links / (copied + 1));
    for (int task = 0; task < tasks; ++task)
      bounds_.push_back(std::lower_bound(ends.begin(), ends.end(), cost * task / tasks) -
                        ends.begin());
    bounds_.push_back(batches_.size());
  }

  // read(batch, lines) fills the lines, and write(batch, lines) takes their products.
  template <class Read, class Write>
  void forward(int task, Read&& read, Write&& write) const {
    const Scratch<T> in(kBatch, depth_, kUnset), out(kBatch, width_, kUnset);
    const Scratch<T> weight(depth_, outputs_, kUnset);
    each_batch(task, [&](const Batch& batch, bool begins) {
      const T* from = weight_ + batch.type * depth_ * outputs_;
      for (int64_t k = 0; begins && k < depth_; ++k)
        each<T>(outputs_, [&](auto at) LAMBDA { at.set(weight[k], at(from + k * outputs_)); });
      read(batch, in);
      multiply(in, weight, out, batch.count, inputs_, outputs_);
      write(batch, out);
    });
  }

  // Fills the gradients that are wanted. read_grad(batch, lines) gives those of the products, and
  // pass(batch, lines, d_x) adds those of the lines to the task's copy of d_x.
  template <class Read, class ReadGrad, class Pass>
  void backward(const Args& args, Read&& read, ReadGrad&& read_grad, Pass&& pass) const {
    const auto d_x = args.into<T>("x"), d_weight = args.into<T>("weight");
    if (!d_x && !d_weight) return;
    const int64_t size = depth_ * outputs_;
    Copies<T> sums(d_x, tasks);
    const Scratch<T> spare(d_weight ? tasks : 0, size, kUnset);  // for a type begun by another task
    run_tasks(tasks, [&](int task) {
      const Scratch<T> in(kBatch, depth_, kUnset), grad(kBatch, width_, kUnset);
      const Scratch<T> flipped(width_, inputs_, kUnset);
      const Matrix<T> own = d_x ? sums.open(task, args.integer("adds_to_x")) : d_x;
      each_batch(task, [&](const Batch& batch, bool begins) {
        read_grad(batch, grad);
        if (d_weight) {
          read(batch, in);
          T* total =
              batch.type == continued(task) ? spare[task] : d_weight.data + batch.type * size;
          for (int64_t b = 0; b < blocks_; ++b)
            product<T>({in[0] + b * inputs_, 1, in.stride},
                       Right<T>::rows(grad[0] + b * outputs_, grad.stride),
                       total + b * inputs_ * outputs_, outputs_, inputs_, batch.count, outputs_,
                       !begins);
        }
        if (!d_x) return;
        if (begins) flip(weight_ + batch.type * size, flipped);
        multiply(grad, flipped, in, batch.count, outputs_, inputs_);
        pass(batch, in, own);
      });
    });
    if (d_x) sums.merge();
    if (!d_weight) return;
    for (int task = 0; task < tasks; ++task)
      if (continued(task) >= 0) add_to(d_weight.data + continued(task) * size, spare[task], size);
    int64_t next = 0;  // types with no line
    for (const Batch& batch : batches_) {
      zero(d_weight.data + next * size, (batch.type - next) * size);
      next = batch.type + 1;
    }
    zero(d_weight.data + next * size, d_weight.cols - next * size);
  }

  int tasks;

 private:
  // body(batch, whether it is the task's first of its type)
  template <class F>
  void each_batch(int task, F&& body) const {
    for (int64_t i = bounds_[task]; i < bounds_[task + 1]; ++i)
      body(batches_[i], i == bounds_[task] || batches_[i].type != batches_[i - 1].type);
  }

  // The type that a task takes over from the one before, or -1.
  int64_t continued(int task) const {
    const int64_t i = bounds_[task];
    const bool same = i > 0 && i < bounds_[task + 1] && batches_[i].type == batches_[i - 1].type;
    return same ? batches_[i].type : -1;
  }

  void multiply(const Scratch<T>& in, const Scratch<T>& weight, const Scratch<T>& out,
                int64_t count, int64_t depth, int64_t cols) const {
    for (int64_t b = 0; b < blocks_; ++b)
      product<T>({in[0] + b * depth, in.stride, 1},
                 Right<T>::rows(weight[b * depth], weight.stride), out[0] + b * cols, out.stride,
                 count, depth, cols, false);
  }

  // Transposes each block.
  void flip(const T* from, const Scratch<T>& to) const {
    for (int64_t b = 0; b < blocks_; ++b, from += inputs_ * outputs_) {
      int64_t k = 0;
      for (; k + 4 <= inputs_; k += 4) {
        const T* a = from + k * outputs_;
        for (int64_t j = 0; j < outputs_; ++j, ++a)
          store(to[b * outputs_ + j] + k,
                Quad<T>{*a, a[outputs_], a[2 * outputs_], a[3 * outputs_]});
      }
      for (; k < inputs_; ++k)
        for (int64_t j = 0; j < outputs_; ++j) to[b * outputs_ + j][k] = from[k * outputs_ + j];
    }
  }

  std::vector<Batch> batches_;
  std::vector<int64_t> bounds_;
  const T* weight_;
  int64_t blocks_, depth_, width_, inputs_, outputs_;
};

// Copies a line, with no call.
template <class T>
INLINE void set_line(T* to, const T* from, int64_t size) {
  each<T>(size, [&](auto at) LAMBDA { at.set(to, at(from)); });
}
