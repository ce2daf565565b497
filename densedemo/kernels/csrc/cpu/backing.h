// What stands behind a cache of the native core, whose own rows are in host memory already.
#pragma once

#include "../cache/cached_rows.h"

namespace densedemo {

std::unique_ptr<Backing> NewBacking(Pool& pool, int64_t words, Traffic& traffic) {
  Require(bool(pool.disk), "a cache in host memory needs a disk behind it");
  return std::make_unique<RowLog>(*pool.disk, words, traffic);
}

}  // namespace densedemo
