// The store behind a cache, which has a record for each row that the cache has written back.
#pragma once

#include <vector>

#include "../common/block_allocator.h"
#include "../common/errors.h"

namespace densedemo {

// A cached table's rows go by ids, which unlike their row numbers never change.
using RowId = int32_t;
using RowIds = std::vector<RowId>;
constexpr RowId kNoId = -1;

// A list that may have an entry for each row. A short one would leave much of a huge page unused.
template <typename T>
struct LongList : std::vector<T, BlockAllocator<T>> {
  LongList() : std::vector<T, BlockAllocator<T>>(BlockAllocator<T>{true, 16 << 20}) {}
};

// A record is a row's values and its optimizer state, end to end.
struct Records {
  std::vector<float*> read, written;
};

class Backing {
 public:
  virtual ~Backing() = default;

  // Returns where the records of these distinct ids are to be read and written, until Commit. The caller writes before
  // it reads, so an id may be in both lists. A cache that is itself a backing grows only `for_lookup`.
  virtual Records Exchange(const RowIds& read, const RowIds& written, bool for_lookup) = 0;
  virtual void Commit() {}
  // Says that these records will soon be read.
  virtual void Prefetch(const RowIds&) {}
  virtual void Forget(RowId) {}
  // Records are read fastest in the order of these numbers.
  virtual uint32_t PlaceOf(RowId id) const { return uint32_t(id); }
};

}  // namespace densedemo
