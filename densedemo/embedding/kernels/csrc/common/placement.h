// Who owns a key, and where it lies in a fixed shard. No other kernel knows. embedding/placement has the same rules.
#pragma once

#include "hashing.h"

namespace densedemo {

constexpr int64_t kNoRow = -1;

DD_INLINE bool Grows(const TableSpec& table) { return table.fixed_rows < 0; }

DD_INLINE bool IsValidKey(const TableSpec& table, int64_t key) {
  return table.lowest_key <= key && key <= table.highest_key;
}

DD_INLINE bool IsDivided(const TableSpec& table) {
  return table.placement == Placement::kRows || table.placement == Placement::kHashed;
}

DD_INLINE int Log2(int64_t power_of_two) {
#ifdef __CUDA_ARCH__
  return __ffsll(power_of_two) - 1;
#else
  return __builtin_ctzll(power_of_two);
#endif
}

// A block is `workers` consecutive keys, of which each worker owns one.
struct PlaceInBlock {
  int64_t block, offset;
};

DD_INLINE PlaceInBlock BlockOf(int64_t key, int64_t workers) {
  if (!(workers & (workers - 1))) return {key >> Log2(workers), key & (workers - 1)};
  const int64_t block = key / workers, offset = key % workers;
  return offset < 0 ? PlaceInBlock{block - 1, offset + workers} : PlaceInBlock{block, offset};
}

// How far a hashed table turns a block's keys round the workers. It is unrelated to the key indexes' hash.
DD_INLINE int64_t RotationOf(int64_t block, int64_t workers) {
  uint64_t x = uint64_t(block) * kGolden;
  x = (x ^ uint64_t(int64_t(x) >> 32)) * kMix1;
  x = (x ^ uint64_t(int64_t(x) >> 29)) * kMix2;
  return int64_t((x >> 32) * uint64_t(workers) >> 32);
}

DD_INLINE int OwnerOf(const TableSpec& table, int64_t key) {
  if (!IsDivided(table)) return int(table.owner);
  const auto [block, offset] = BlockOf(key, table.workers);
  if (table.placement == Placement::kRows) return int(offset);
  const int64_t turned = offset + RotationOf(block, table.workers);
  return int(turned < table.workers ? turned : turned - table.workers);
}

// For a key that this worker owns.
DD_INLINE int64_t FixedRowOf(const TableSpec& table, int64_t key) {
  uint64_t row = uint64_t(key) - uint64_t(table.first_key);
  if (table.workers > 1 && IsDivided(table)) row /= uint64_t(table.workers);
  return row < uint64_t(table.fixed_rows) ? int64_t(row) : kNoRow;
}

DD_INLINE int64_t FixedKeyOf(const TableSpec& table, int64_t row) {
  if (!IsDivided(table)) return table.first_key + row;
  const int64_t workers = table.workers, start = table.first_key + row * workers;
  if (table.placement == Placement::kRows) return start;
  return start + (table.owner + workers - RotationOf(start / workers, workers)) % workers;
}

}  // namespace densedemo
