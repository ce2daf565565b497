// Reads the ids of a shard that has a cache.
//
// Such a shard is only a directory. It has the keys, their stats and their row numbers, like any other, so admission,
// expiry and deltas work as they do without a cache. But in place of its values each row has one word, with its id.
//
// Whatever gives a row its initial values leaves a zero in that word. The row is then *fresh*: it has no id, no slot
// and no record until it is next used. So a new table of any size is ready at once.
#pragma once

#include "../common/lifetime.h"
#include "../common/wire.h"
#include "backing.h"

namespace densedemo {

DD_DEVICE uint32_t* IdWord(const ShardView& directory, int64_t row) {
  return reinterpret_cast<uint32_t*>(directory.Words(0, row));
}

DD_DEVICE void PrefetchIdWord(const ShardView& directory, const int64_t* rows, int64_t i, int64_t count) {
  if (kOnCpu && rows && i + 32 < count && rows[i + 32] >= 0) directory.PrefetchWords(rows[i + 32]);
}

// Returns kNoId for a fresh row, whose zero may have either sign.
DD_INLINE RowId IdIn(uint32_t word) { return RowId(word & kMagnitudeBits) - 1; }

// Tells the host about some rows. A row's code is its id, kNoRow, or below that for a fresh row, by its number.
struct ReadCodes {
  DD_DEVICE void operator()(int64_t i, CounterSums&) const {
    PrefetchIdWord(directory, rows, i, count);
    const int64_t row = rows ? rows[i] : first_row + i;
    const RowId id = row < 0 || row >= directory.RowCount() ? kNoId : IdIn(*IdWord(directory, row));
    codes[i] = row < 0 ? kNoRow : id == kNoId ? kNoRow - 1 - row : id;
    if (keys_out) keys_out[i] = keys[i];
  }

  ShardView directory;
  const int64_t* rows;  // or null for consecutive ones
  int64_t first_row, count;
  int64_t* codes;
  const int64_t* keys = nullptr;
  int64_t* keys_out = nullptr;
  Counter* counters = nullptr;
};

inline std::vector<int64_t> CodesOf(Executor& executor, const Shard& shard, const int64_t* rows, int64_t first_row,
                                    int64_t count) {
  std::vector<int64_t> codes(count);
  executor.IntoHost(codes.data(), count, [&](int64_t* out) {
    ForEach(executor, std::vector<ReadCodes>{{ViewOf(shard), rows, first_row, count, out}});
  });
  return codes;
}

// Calls use(row, code) for every row of a directory.
template <typename Use>
void ForEachCode(Executor& executor, const Shard& shard, Use use) {
  constexpr int64_t kPiece = 1 << 20;
  for (int64_t first = 0, end = RowCount(executor, shard); first < end; first += kPiece) {
    int64_t row = first;
    for (const int64_t code : CodesOf(executor, shard, nullptr, first, std::min(kPiece, end - first))) use(row++, code);
  }
}

}  // namespace densedemo
