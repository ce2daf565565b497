// The weights of a small layer that is applied to every item, laid out for `Multiply`, with their gradient.
#pragma once

#include "parts.h"
#include "product.h"

namespace densedemo::layers {

// A kernel or a bias. Its columns may form several gates, each of which is padded to whole registers.
class Weights {
 public:
  Weights(const Operand& stored, int parts, int gates = 1)
      : inputs(stored.rows()),
        units(stored.columns() / gates),
        width(gates * Padded(units)),
        kernel(inputs, width),
        transposed(width, inputs),
        stored_(stored),
        gates_(gates),
        sums_(parts, inputs, width) {
    RequireFit(inputs > 0 && units > 0 && units * gates == stored.columns());
    for (int g = 0; g < gates; ++g)
      CopyRows(kernel.From(0, g * Padded(units)), stored.From(0, g * units), inputs, units);
    CopyTransposed(transposed, kernel, inputs, width);
  }

  Rows AsBias() const { return {kernel.values, 0}; }

  // Sets out = start + x * kernel.
  void Forward(int64_t rows, Rows x, Rows out, Rows start = {}) const {
    Multiply({rows, width, inputs}, x, kernel, out, start);
  }

  // Sets out to `start` plus the inputs' gradient. `slopes` is the gradient of what Forward gave.
  void Backward(int64_t rows, Rows slopes, Rows out, Rows start = {}) const {
    Multiply({rows, inputs, width - Padded(units) + units}, slopes, transposed, out, start);
  }

  void AddKernelGradient(int part, int64_t rows, Rows x, Rows slopes) {
    Multiply({inputs, width, rows}, Transposed(x), slopes, Sums(part), Sums(part));
  }

  void AddBiasGradient(int part, int64_t rows, Rows slopes) {
    float* const sums = Sums(part).values;
    for (int64_t j = 0; j < width; j += kLanes) {
      Lanes sum = {};
      for (int64_t i = 0; i < rows; ++i) sum += LoadLanes(slopes[i] + j);
      AddLanes(sums + j, sum);
    }
  }

  Rows Sums(int part) { return sums_.Of(part); }

  // Gives the gradient as the call's next result.
  void WriteGradient(const Arguments& in) const {
    const Rows out = in.ResultLike(stored_);
    const Matrix total = sums_.Total();
    for (int g = 0; g < gates_; ++g) CopyRows(out.From(0, g * units), total.From(0, g * Padded(units)), inputs, units);
  }

  const int64_t inputs, units, width;
  Matrix kernel, transposed;

 private:
  Operand stored_;
  int gates_;
  PartialSums sums_;
};

// Returns the number of floats in so many operands from the next one on, and takes none of them.
inline int64_t FloatsOfNext(Arguments in, int64_t count) {
  int64_t floats = 0;
  while (count--) {
    const Operand operand = in.Next();
    floats += operand.rows() * operand.columns();
  }
  return floats;
}

}  // namespace densedemo::layers
