// Hands a layer its operands in order, checks their shapes, and allocates its results.
#pragma once

#include "../../common/layers.h"
#include "matrix.h"

namespace densedemo::layers {

struct Operand : Rows {
  int64_t rows() const { return height; }
  int64_t columns() const { return pitch; }

  int64_t height, number;
};

constexpr int64_t kAnySize = -1;

inline const Operand& Shaped(const Operand& operand, int64_t rows, int64_t columns) {
  RequireFit((rows == kAnySize || rows == operand.rows()) && (columns == kAnySize || columns == operand.columns()));
  return operand;
}

class Arguments {
 public:
  explicit Arguments(const LayerCall& call) : call(call) {}

  int64_t remaining() const { return call.count - next_; }

  Operand Next(int64_t rows = kAnySize, int64_t columns = kAnySize) {
    RequireFit(remaining());
    const LayerTensor& tensor = call.operands[next_];
    return Shaped({{tensor.values, tensor.columns}, tensor.rows, next_++}, rows, columns);
  }

  // Returns the call's integers, of which it must have so many, or null if that is none.
  const int64_t* Integers(int64_t count) const {
    RequireFit(call.integer_count == count);
    return count ? call.integers : nullptr;
  }

  // Results come in the order of these calls, and start with any numbers.
  Rows Result(int64_t rows, int64_t columns) const { return Allocate(-1, rows, columns); }
  Rows ResultLike(const Operand& like) const { return Allocate(like.number, like.rows(), like.columns()); }

  const LayerCall& call;

 private:
  Rows Allocate(int64_t like, int64_t rows, int64_t columns) const {
    LayerTensor result{nullptr, rows, columns};
    if (!call.allocate(call.context, like, &result)) throw std::bad_alloc();
    return {result.values, columns};
  }

  int64_t next_ = 0;
};

}  // namespace densedemo::layers
