// Which worker owns a key, and where the key lies in a fixed shard. kernels/placement.py has the same rules.
#pragma once

#include "hashing.h"

namespace densedemo {

constexpr int64_t kNoRow = -1;
constexpr int64_t kUnwanted = -2;  // in `found`, for a key that InsertMissing must give no row

DD_INLINE bool Grows(const TableSpec& table) { return table.fixed_rows < 0; }

DD_INLINE bool IsValidKey(const TableSpec& table, int64_t key) {
  return table.lowest_key <= key && key <= table.highest_key;
}

DD_INLINE int Log2(int64_t power_of_two) {
#ifdef __CUDA_ARCH__
  return __ffsll(power_of_two) - 1;
#else
  return __builtin_ctzll(power_of_two);
#endif
}

// A block is `owners` consecutive keys, one for each owner.
struct PlaceInBlock {
  int64_t block, offset;
};

DD_INLINE PlaceInBlock BlockOf(int64_t key, int64_t owners) {
  if (!(owners & (owners - 1))) return {key >> Log2(owners), key & (owners - 1)};
  const int64_t block = key / owners, offset = key % owners;
  return offset < 0 ? PlaceInBlock{block - 1, offset + owners} : PlaceInBlock{block, offset};
}

// How far a hashed table turns a block's keys round the owners. It is unrelated to the key indexes' hash.
DD_INLINE int64_t RotationOf(int64_t block, int64_t owners) {
  uint64_t x = uint64_t(block) * kGolden;
  x = (x ^ uint64_t(int64_t(x) >> 32)) * kMix1;
  x = (x ^ uint64_t(int64_t(x) >> 29)) * kMix2;
  return int64_t((x >> 32) * uint64_t(owners) >> 32);
}

DD_INLINE int OwnerOf(const TableSpec& table, int64_t key) {
  auto [block, offset] = BlockOf(key, table.owners);
  if (table.placement == Placement::kHashed) offset += RotationOf(block, table.owners);
  return int(table.first_owner + (offset < table.owners ? offset : offset - table.owners));
}

// Returns the row of a key that this worker owns, or kNoRow if the key lies outside the table.
DD_INLINE int64_t FixedRowOf(const TableSpec& table, int64_t key) {
  uint64_t row = uint64_t(key) - uint64_t(table.first_key);
  if (table.owners > 1) row /= uint64_t(table.owners);
  return row < uint64_t(table.fixed_rows) ? int64_t(row) : kNoRow;
}

DD_INLINE int64_t FixedKeyOf(const TableSpec& table, int64_t row) {
  const int64_t owners = table.owners, start = table.first_key + row * owners;
  if (table.placement != Placement::kHashed) return start;
  return start + (table.worker - table.first_owner + owners - RotationOf(start / owners, owners)) % owners;
}

}  // namespace densedemo
