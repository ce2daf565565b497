// Sums and joins the items of ragged sequences.
#pragma once

#include "parts.h"

namespace densedemo::layers {

// Operands: the items. The output is each sample's sum.
class SumItems {
 public:
  static constexpr int kSaved = 0;

  explicit SumItems(Arguments& in)
      : in_(in), items_(in.Next()), width_(items_.columns()), sequences_(in, items_.rows()) {}

  void Forward(const Threads& threads) const {
    const Rows sums = in_.Result(sequences_.samples, width_);
    ForSamples(threads, [&](int64_t s, int64_t first, int64_t count) {
      std::fill_n(sums[s], width_, 0.0f);
      for (int64_t i = first; i < first + count; ++i) AddRow(sums[s], items_[i], 1.0f, width_);
    });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand*) const {
    Shaped(upstream, sequences_.samples, width_);
    const Rows out = in_.ResultLike(items_);
    ForSamples(threads, [&](int64_t s, int64_t first, int64_t count) {
      CopyRows(out.From(first), {upstream[s], 0}, count, width_);
    });
  }

 private:
  template <typename Body>
  void ForSamples(const Threads& threads, Body body) const {
    sequences_.ForParts(threads, PartsFor(items_.rows()), width_, [&](int, int64_t begin, int64_t end) {
      for (int64_t s = begin; s < end; ++s) body(s, sequences_.First(s), sequences_.Length(s));
    });
  }

  const Arguments& in_;
  const Operand items_;
  const int64_t width_;
  const Sequences sequences_;
};

// Operands: the items of each sequence. The output has them side by side, cut or padded with zeros to the first's rows.
class JoinItems {
 public:
  static constexpr int kSaved = 0;

  explicit JoinItems(Arguments& in) : in_(in) {
    do {
      width_ += lists_.emplace_back(in.Next()).columns();
    } while (in.remaining());
    rows_ = lists_[0].rows();
  }

  void Forward(const Threads& threads) const {
    const Rows out = in_.Result(rows_, width_);
    ForPieces(threads, [&](size_t list, int64_t first, int64_t count, int64_t present, int64_t column) {
      const int64_t width = lists_[list].columns();
      if (present) CopyRows(out.From(first, column), lists_[list].From(first), present, width);
      for (int64_t i = first + present; i < first + count; ++i) std::fill_n(out[i] + column, width, 0.0f);
    });
  }

  void Backward(const Threads& threads, const Operand& upstream, const Operand*) const {
    Shaped(upstream, rows_, width_);
    std::vector<Rows> outs;
    for (const Operand& list : lists_) {
      const Rows out = outs.emplace_back(in_.ResultLike(list));
      std::fill(out[std::min(rows_, list.rows())], out[list.rows()], 0.0f);
    }
    ForPieces(threads, [&](size_t list, int64_t first, int64_t, int64_t present, int64_t column) {
      if (present) CopyRows(outs[list].From(first), upstream.From(first, column), present, outs[list].pitch);
    });
  }

 private:
  // Calls body(list, first row, count, how many of these rows the list has, its first column in the output).
  template <typename Body>
  void ForPieces(const Threads& threads, Body body) const {
    ForRowBlocks(threads, rows_, width_, [&](int, int64_t first, int64_t count) {
      int64_t column = 0;
      for (size_t list = 0; list < lists_.size(); column += lists_[list++].columns()) {
        body(list, first, count, std::clamp<int64_t>(lists_[list].rows() - first, 0, count), column);
      }
    });
  }

  const Arguments& in_;
  std::vector<Operand> lists_;
  int64_t rows_, width_ = 0;
};

}  // namespace densedemo::layers
