// The memory of a shard: values, optimizer state, keys and access stats, by row number, in chunks that never move.
#pragma once

#include <numeric>

#include "../common/access_stats.h"
#include "../common/placement.h"
#include "../common/rules.h"
#include "../common/wire.h"
#include "runtime/quad.cuh"
#include "runtime/stream.cuh"

namespace densedemo {

// Chunks start at 256 rows and double in size after every eight, so at most a ninth of a large
// store is spare, and a short list of chunks reaches 2^31 rows.
struct Chunks {
  static constexpr int kFirstBits = 8, kStepBits = 3;
  static constexpr int kMax = (31 - kFirstBits - kStepBits + 1) << kStepBits;

  // The chunk of this row has 2^SizeBits(row) rows.
  DD_INLINE static int SizeBits(uint32_t row) {
    row |= 1u << (kFirstBits + kStepBits);
#ifdef __CUDA_ARCH__
    return 31 - __clz(row) - kStepBits;
#else
    return 31 - __builtin_clz(row) - kStepBits;
#endif
  }
  DD_INLINE static int NumberOf(uint32_t row, int size_bits) {
    return ((size_bits - kFirstBits) << kStepBits) + int(row >> size_bits);
  }
};

// An array of rows, as a kernel sees it.
struct ArrayView {
  template <typename T = float>
  DD_DEVICE T* Row(int64_t row) const {
    if (!chunks) return reinterpret_cast<T*>(whole + row * row_bytes);
    const int bits = Chunks::SizeBits(uint32_t(row));
    const int64_t within = row & ((1 << bits) - 1);
    return reinterpret_cast<T*>(chunks[Chunks::NumberOf(uint32_t(row), bits)] + within * row_bytes);
  }
  DD_INLINE int width() const { return int(row_bytes / sizeof(float)); }

  char* whole;          // of an array in one piece
  char* const* chunks;  // of any other
  int64_t row_bytes;    // 0 if there is no such array
};

// An entry for a list of chunks on the device.
struct ChunkEntry {
  char** place;
  char* chunk;
};

DD_KERNEL EnterChunks(int64_t count, const ChunkEntry* entries) {
  const Team team = Team::OfOne();
  for (int64_t i = team.first; i < count; i += team.stride) *entries[i].place = entries[i].chunk;
}

class RowStore {
 public:
  RowStore(Stream& stream, const TableSpec& spec) : spec_(spec) {
    arrays_.push_back(NewArray(stream, WordsOf(spec) * sizeof(float)));
    if (Grows(spec)) arrays_.push_back(NewArray(stream, sizeof(int64_t)));
    first_state_ = arrays_.size();
    if (!Grows(spec) && InChunks() && !TryReserve(stream, spec.fixed_rows)) {
      throw Error(Status::kOutOfMemory, "the GPU has no room for a table");
    }
  }

  ArrayView values() const { return ViewOf(0); }
  ArrayView keys() const { return Grows(spec_) ? ViewOf(1) : ArrayView{}; }
  ArrayView state(size_t number) const { return ViewOf(first_state_ + number); }

  ArrayView stats() const { return has_stats_ ? ViewOf(first_state_ - 1) : ArrayView{}; }

  // The number of rows that the chunks hold.
  int64_t capacity() const { return std::accumulate(chunk_rows_.begin(), chunk_rows_.end(), int64_t{0}); }

  // Adds the chunks for all these rows, or none. Kernels can use them once ListNewChunks's entries are
  // on the device.
  bool TryReserve(Stream& stream, int64_t rows) {
    const int64_t most = Grows(spec_) ? spec_.max_rows : spec_.fixed_rows;
    for (int64_t held = capacity(); held < rows; held += chunk_rows_.back()) {
      chunk_rows_.push_back(Min(int64_t{1} << Chunks::SizeBits(uint32_t(held)), most - held));
      for (Array& array : arrays_) {
        if (array.chunks.emplace_back(stream.TryAllocate(chunk_rows_.back() * array.row_bytes))) continue;
        DropNewChunks();
        return false;
      }
    }
    return true;
  }

  void DropNewChunks() {
    chunk_rows_.resize(arrays_[0].entered);
    for (Array& array : arrays_) array.chunks.resize(chunk_rows_.size());
  }

  // Frees the chunks after these rows.
  void Trim(int64_t rows) {
    for (int64_t held = capacity(); held && (held -= chunk_rows_.back()) >= rows;) chunk_rows_.pop_back();
    for (Array& array : arrays_) array.chunks.resize(array.entered = chunk_rows_.size());
  }

  void ListNewChunks(std::vector<ChunkEntry>& entries) const {
    for (const Array& array : arrays_) {
      char** const list = reinterpret_cast<char**>(array.memory.get());
      for (size_t i = array.entered; i < array.chunks.size(); ++i) entries.push_back({list + i, array.chunks[i].get()});
    }
  }

  void MarkChunksEntered() {
    for (Array& array : arrays_) array.entered = array.chunks.size();
  }

  void DropState() { arrays_.erase(arrays_.begin() + first_state_, arrays_.end()); }

  // The new stats are not yet filled, nor their chunks entered.
  void AddStats(Stream& stream) {
    arrays_.insert(arrays_.begin() + first_state_, NewArray(stream, sizeof(AccessStats)));
    ++first_state_, has_stats_ = true;
  }

  // The new matrix is not yet filled, nor its chunks entered.
  void AddState(Stream& stream, int64_t width) { arrays_.push_back(NewArray(stream, width * sizeof(float))); }

 private:
  struct Array {
    int64_t row_bytes;
    Buffer memory;  // the rows, or the list of chunks
    std::vector<Buffer> chunks;
    size_t entered;
  };

  // A large fixed shard is in chunks too. An allocator that takes the GPU's memory region by region, as
  // TensorFlow's does, may have the room for it but no such block.
  bool InChunks() const {
    constexpr int64_t kMaxFloatsInOnePiece = 1 << 28;
    return Grows(spec_) || (spec_.fixed_rows * spec_.width > kMaxFloatsInOnePiece && spec_.fixed_rows <= INT32_MAX);
  }

  Array NewArray(Stream& stream, int64_t row_bytes) const {
    Array array{
        row_bytes, stream.Allocate(InChunks() ? Chunks::kMax * sizeof(char*) : spec_.fixed_rows * row_bytes), {}, 0};
    for (int64_t rows : chunk_rows_) array.chunks.push_back(stream.Allocate(rows * row_bytes));
    return array;
  }

  ArrayView ViewOf(size_t number) const {
    if (number >= arrays_.size()) return {};
    const Array& array = arrays_[number];
    if (InChunks()) return {nullptr, reinterpret_cast<char* const*>(array.memory.get()), array.row_bytes};
    return {array.memory.get(), nullptr, array.row_bytes};
  }

  const TableSpec spec_;
  std::vector<Array> arrays_;
  size_t first_state_;
  bool has_stats_ = false;
  std::vector<int64_t> chunk_rows_;
};

}  // namespace densedemo
