// The memory of a shard: values, optimizer state and access stats, by row number.
#pragma once

#include <sys/mman.h>
#include <unistd.h>
#ifdef __F16C__
#include <immintrin.h>
#endif

#include <algorithm>
#include <deque>
#include <memory>
#include <new>
#include <vector>

#include "../common/multiples.h"
#include "../common/wire.h"
#include "rows.h"

namespace densedemo {

using Half __attribute__((may_alias)) = uint16_t;

template <typename Wire>
inline void WidenHalves(float* __restrict to, const Half* __restrict from, int count) {
  int j = 0;
#ifdef __F16C__
  for (; std::is_same_v<Wire, Float16> && j + 8 <= count; j += 8) {
    _mm256_storeu_ps(to + j, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + j))));
  }
#endif
  for (; j < count; ++j) to[j] = Wire::Widen(from[j]);
}

template <typename Wire, typename Width>
inline void WidenRow(float* __restrict to, const float* __restrict words, Width width) {
  WidenHalves<Wire>(to, reinterpret_cast<const Half*>(words), int(width));
}

// Converts to float16: by Float16::Truncate, or else to the nearest.
template <bool kTruncates>
inline void ToFloat16(Half* __restrict to, const float* __restrict from, int count) {
  int j = 0;
#ifdef __F16C__
  for (constexpr int kMode = kTruncates ? _MM_FROUND_TO_ZERO : _MM_FROUND_TO_NEAREST_INT; j + 8 <= count; j += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + j), _mm256_cvtps_ph(_mm256_loadu_ps(from + j), kMode));
  }
#endif
  for (; j < count; ++j) to[j] = kTruncates ? Float16::Truncate(from[j]) : Float16::Narrow(from[j]);
}

constexpr int kColumnsAtOnce = 64;  // of a float16 row, which go through a buffer of floats

// A matrix that grows by remapping its pages, which copies nothing. It takes memory only for the rows in use.
class Matrix {
 public:
  explicit Matrix(int64_t width) : width(int(width)) {}
  Matrix(const Matrix&) = delete;
  ~Matrix() {
    if (data_) munmap(data_, bytes_);
  }

  float* Row(int64_t row) const { return data_ + row * width; }

  void Reserve(int64_t rows) {
    const size_t needed = size_t(rows) * width * sizeof(float);
    if (needed <= bytes_) return;
    size_t bytes = std::max({needed, bytes_ + bytes_ / 2, size_t{1} << 16});
    // Linux aligns a mapping to huge pages only if it is a whole number of them. Otherwise moving it splits them.
    if (bytes >= kHugeFrom) bytes = RoundUp(bytes, kHugePage);
    void* data = data_ ? Remap(bytes) : Map(bytes);
    if (data == MAP_FAILED) throw std::bad_alloc();
    if (bytes >= kHugeFrom) madvise(data, bytes, MADV_HUGEPAGE);  // rows are read at random
    data_ = static_cast<float*>(data);
    bytes_ = bytes;
  }

  // Gives back the pages after these rows.
  void Trim(int64_t rows) {
    const size_t page = getpagesize(), kept = (size_t(rows) * width * sizeof(float) + page - 1) / page * page;
    if (kept < bytes_) madvise(reinterpret_cast<char*>(data_) + kept, bytes_ - kept, MADV_DONTNEED);
  }

  const int width;

 private:
  static void* Map(size_t bytes) {
    return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }

  void* Remap(size_t bytes) const {
#ifdef __SANITIZE_THREAD__  // it does not see mremap, and takes the next user of an address for a race
    void* const data = Map(bytes);
    if (data == MAP_FAILED) return data;
    std::copy_n(data_, bytes_ / sizeof(float), static_cast<float*>(data));
    munmap(data_, bytes_);
    return data;
#else
    return mremap(data_, bytes_, bytes, MREMAP_MAYMOVE);
#endif
  }

  static constexpr size_t kHugePage = 2 << 20, kHugeFrom = 4 * kHugePage;
  float* data_ = nullptr;
  size_t bytes_ = 0;
};

class RowStore {
 public:
  explicit RowStore(const TableSpec& spec) : values(WordsOf(spec)) {}

  // 0 is the values, and the optimizer state follows.
  const Matrix& MatrixAt(int number) const { return number == kStats ? *stats : number ? state[number - 1] : values; }

  void Reserve(int64_t rows) {
    values.Reserve(rows);
    if (stats) stats->Reserve(rows);
    for (Matrix& matrix : state) matrix.Reserve(rows);
  }

  void Trim(int64_t rows) {
    values.Trim(rows);
    for (Matrix& matrix : state) matrix.Trim(rows);
  }

  // Allocates new state without filling it. If there is no room, the store is left with no state at all.
  void ReplaceState(const std::vector<int64_t>& widths, float fill, int64_t rows) {
    state.clear();
    std::deque<Matrix> fresh;
    for (int64_t width : widths) fresh.emplace_back(width).Reserve(rows);
    state.swap(fresh);
    state_fill_ = fill;
  }

  void FillState(int64_t begin, int64_t end) const {
    for (const Matrix& matrix : state) std::fill(matrix.Row(begin), matrix.Row(end), state_fill_);
  }

  void ClearStats(int64_t begin, int64_t end) const {
    if (stats) std::fill(stats->Row(begin), stats->Row(end), 0.0f);
  }

  void MoveRow(int64_t from, int64_t to) const {
    if (stats) CopyRow(stats->Row(to), stats->Row(from), stats->width);
    CopyRow(values.Row(to), values.Row(from), values.width);
    for (const Matrix& matrix : state) CopyRow(matrix.Row(to), matrix.Row(from), matrix.width);
  }

  Matrix values;  // 16-bit values lie two to a float
  std::unique_ptr<Matrix> stats;
  std::deque<Matrix> state;

 private:
  float state_fill_ = 0;
};

}  // namespace densedemo
