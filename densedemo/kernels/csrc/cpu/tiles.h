// The order in which a pass goes through features.
//
// Packed features have their vectors side by side. Taken one after another, each would touch a new page with
// every bag, so they take turns: all of them do a tile of bags, and then the next.
#pragma once

#include <algorithm>

#include "../common/bags.h"

namespace densedemo {

constexpr int64_t kTile = 1024;

inline int64_t TileOf(const Feature& feature, int64_t width) { return feature.pitch > width ? kTile : INT32_MAX; }

// Calls body(item, first bag, end) for the bags from `begin` to `end`. An item has `feature` and `width`.
template <typename Items, typename Body>
inline void ForTiles(Items& items, int64_t begin, int64_t end, Body body) {
  bool goes_on = true;
  for (int64_t turn = 0; goes_on; ++turn) {
    goes_on = false;
    for (auto& item : items) {
      const int64_t tile = TileOf(*item.feature, item.width), last = std::min(end, item.feature->bags);
      const int64_t first = begin + turn * tile;
      if (first < last) body(item, first, std::min(first + tile, last));
      goes_on |= first + tile < last;
    }
  }
}

}  // namespace densedemo
