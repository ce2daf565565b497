// Lays all keys of a batch end to end, table by table, and finds where each key first occurs.
#pragma once

#include "../common/bags.h"
#include "key_index.cuh"

namespace densedemo {

constexpr uint32_t kNowhere = 0xFFFFFFFF;

// The places of one feature's keys start at `first`.
struct PlacedFeature {
  Feature feature;
  int64_t first;
};

// The places of one table's keys.
struct Span {
  int64_t table, first, count;
};

struct Layout {
  explicit Layout(const FeaturesByTable& batch) {
    int64_t next = 0;
    for (int t = 0; t < batch.tables(); ++t) {
      spans.push_back({t, next, batch.keys[t]});
      by_table.Add(spans.back(), Spread::Threads(batch.keys[t]));
      for (const Feature& feature : batch.features[t]) {
        by_feature.Add({feature, next}, Spread::Threads(feature.count));
        next += feature.count;
      }
    }
  }

  std::vector<Span> spans;
  JobList<Span> by_table;  // a thread for each key, like the next
  JobList<PlacedFeature> by_feature;
};

// Each table has a hash table of twice as many slots as keys. A slot ends up with the smallest place
// at which its key occurs, in whatever order the threads arrive.
DD_KERNEL NominateFirsts(Grid<Span> grid, const int64_t* keys, uint32_t* all_slots, uint32_t* firsts) {
  const auto [span, team] = grid.Mine();
  uint32_t* const slots = all_slots + 2 * span.first;
  const int64_t size = 2 * span.count;
  for (int64_t i = team.first; i < span.count; i += team.stride) {
    const uint32_t place = uint32_t(span.first + i);
    if (firsts[place] == kNowhere) continue;
    const int64_t key = keys[place];
    int64_t at = HomeOf(HashOf(key), size);
    for (;; at = at + 1 == size ? 0 : at + 1) {
      uint32_t held = LoadRelaxed(slots + at);
      if (held == kNowhere) held = atomicCAS(slots + at, kNowhere, place);
      if (held == kNowhere) break;
      if (keys[held] != key) continue;
      if (place < held) atomicMin(slots + at, place);  // few of a hot key's threads get this far
      break;
    }
    firsts[place] = uint32_t(at);
  }
}

DD_KERNEL ReadFirsts(Grid<Span> grid, const uint32_t* all_slots, uint32_t* firsts, uint32_t* is_first) {
  const auto [span, team] = grid.Mine();
  for (int64_t place = span.first + team.first; place < span.first + span.count; place += team.stride) {
    if (firsts[place] != kNowhere) firsts[place] = all_slots[2 * span.first + firsts[place]];
    if (is_first) is_first[place] = firsts[place] == place;
  }
}

// A place whose entry in `firsts` is kNowhere is left out. Every other entry becomes the first place of
// the same key in the same table. `is_first`, unless null, gets 1 for those places and 0 for the rest.
inline void FindFirsts(Stream& stream, Grid<Span> by_table, int64_t count, const int64_t* keys, uint32_t* firsts,
                       uint32_t* is_first) {
  uint32_t* const slots = stream.FillBytes(stream.Scratch<uint32_t>(2 * count), 0xFF, 2 * count);
  stream.Launch(NominateFirsts, by_table, keys, slots, firsts);
  stream.Launch(ReadFirsts, by_table, slots, firsts, is_first);
}

}  // namespace densedemo
