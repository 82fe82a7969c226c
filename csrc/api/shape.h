// A tensor's sizes or strides, held in place so that checking an argument allocates nothing.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <span>
#include <string>

namespace ebbtide {

// Callers keep within kMaxRank: a tensor's rank is checked before a shape is made from it.
class Shape {
 public:
  static constexpr int64_t kAny = -1;
  static constexpr int kMaxRank = 16;

  Shape() = default;
  explicit Shape(std::span<const int64_t> values) : rank_(values.size()) {
    std::ranges::copy(values, values_);
  }
  Shape(std::initializer_list<int64_t> values) : Shape(std::span(values.begin(), values.size())) {}

  static Shape any(int rank) {
    Shape shape;
    while (shape.rank_ < rank) shape.values_[shape.rank_++] = kAny;
    return shape;
  }

  int size() const { return rank_; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + rank_; }
  int64_t back() const { return values_[rank_ - 1]; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }

  Shape followed_by(int64_t value) const {
    Shape longer = *this;
    longer.values_[longer.rank_++] = value;
    return longer;
  }

  Shape replacing(int axis, const Shape& axes) const {
    Shape result = *this;
    std::copy(begin() + axis + 1, end(), std::ranges::copy(axes, result.values_ + axis).out);
    result.rank_ += axes.rank_ - 1;
    return result;
  }

  friend std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
    stream << "[";
    for (int axis = 0; axis < shape.size(); ++axis) {
      stream << (axis ? ", " : "") << (shape[axis] == kAny ? "*" : std::to_string(shape[axis]));
    }
    return stream << "]";
  }

 private:
  int rank_ = 0;
  int64_t values_[kMaxRank] = {};
};

}  // namespace ebbtide
