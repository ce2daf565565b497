// Groups each table's keys by owner, in the smaller of the two forms of common/segments.h.
#pragma once

#include <utility>

#include "distinct.h"
#include "gather.h"

namespace densedemo {

class TableRoute {
 public:
  TableRoute(const TableSpec& table, const std::vector<Feature>& features) : table_(table), features_(features) {}

  // Returns the size of each owner's segment.
  std::vector<SegmentSize> Measure(const Threads& threads) {
    for (const Feature& feature : features_) distinct.Add({feature.keys, feature.positions, feature.count});
    distinct.Find(threads);
    const TableSpec table = table_;
    std::vector<SegmentSize> sizes(table.workers);
    for (int64_t key : distinct.keys) ++sizes[OwnerOf(table, key)].words;
    for (SegmentSize& size : sizes) size.vectors = size.words;
    if (!MayPool(table, features_)) return sizes;
    std::vector<int64_t> keys(table.workers), bags(table.workers);
    ForKeysInBags([&](const Feature&, int64_t, int owner, bool begins) { ++keys[owner], bags[owner] += begins; });
    for (int owner = 0; owner < table.workers; ++owner) {
      sizes[owner] = SmallerForm(table, sizes[owner].words, keys[owner], bags[owner]);
    }
    return sizes;
  }

  // Writes the words and the positions. `segments` has one for each owner.
  void Write(const Threads& threads, const std::vector<Segment>& segments, int64_t* words) {
    const auto has_rows = [](const Segment& segment) { return segment.size.words && !segment.size.is_pooled(); };
    const auto is_pooled = [](const Segment& segment) { return segment.size.is_pooled(); };
    if (std::any_of(segments.begin(), segments.end(), has_rows)) WriteDistinct(threads, segments, words);
    if (std::any_of(segments.begin(), segments.end(), is_pooled)) WriteBags(segments, words);
  }

  DistinctKeys distinct;

 private:
  // Calls body(feature, key's number, its owner, whether it is that owner's first key of its bag).
  template <typename Body>
  void ForKeysInBags(Body body) const {
    const TableSpec table = table_;
    std::vector<int64_t> latest(table.workers);
    for (const Feature& each : features_) {
      const Feature feature = each;  // in registers
      std::fill(latest.begin(), latest.end(), -1);
      ForEachKey(feature, [&](int64_t i, int64_t bag, float) {
        const int owner = OwnerOf(table, feature.keys[i]);
        body(feature, i, owner, std::exchange(latest[owner], bag) != bag);
      });
    }
  }

  void WriteDistinct(const Threads& threads, std::vector<Segment> next, int64_t* words) {
    const TableSpec table = table_;
    for (size_t i = 0; i < distinct.keys.size(); ++i) {
      Segment& segment = next[OwnerOf(table, distinct.keys[i])];
      if (segment.size.is_pooled()) continue;
      words[segment.first_word++] = distinct.keys[i];
      distinct.Place(i, int32_t(segment.first_float));
      segment.first_float += table.width;
    }
    distinct.WritePositions(threads);
  }

  void WriteBags(const std::vector<Segment>& segments, int64_t* words) const {
    struct Cursor {
      int64_t *keys, *next_split;  // null unless the segment is pooled
      int64_t count, next_float;
    };
    std::vector<Cursor> cursors;
    for (const Segment& segment : segments) {
      int64_t* const keys = words + segment.first_word;
      cursors.push_back(segment.size.is_pooled() ? Cursor{keys, keys + segment.size.keys(), 0, segment.first_float}
                                                 : Cursor{});
    }
    ForKeysInBags([&, width = table_.width](const Feature& feature, int64_t i, int owner, bool begins) {
      Cursor& at = cursors[owner];
      if (!at.keys) return;
      *at.next_split = at.count;
      at.next_split += begins;
      at.keys[at.count++] = feature.keys[i];
      feature.positions[i] = begins ? int32_t(at.next_float) : kInSum;
      at.next_float += begins * width;
    });
    for (const Cursor& at : cursors) {
      if (at.keys) *at.next_split = at.count;
    }
  }

  const TableSpec& table_;
  const std::vector<Feature>& features_;
};

inline void Route(const Threads& all, const TableSpec* tables, const FeaturesByTable& batch, int64_t* words,
                  int64_t* counts, int64_t* bounds) {
  const int table_count = batch.tables();
  const int64_t workers = tables[0].workers;
  std::vector<TableRoute> routes;
  std::vector<int64_t> work;
  for (int t = 0; t < table_count; ++t)
    routes.emplace_back(tables[t], batch.features[t]), work.push_back(4 * batch.keys[t]);

  all.Tasks(work, [&](int t, const Threads& threads) {
    const std::vector<SegmentSize> sizes = routes[t].Measure(threads);
    for (int64_t owner = 0; owner < workers; ++owner) WriteCount(counts, table_count, owner, t, sizes[owner]);
    bounds[2 * t] = routes[t].distinct.low;
    bounds[2 * t + 1] = routes[t].distinct.high;
  });

  const Segments segments(counts, tables, table_count);
  RequireInt32(segments.floats);
  all.Tasks(work, [&](int t, const Threads& threads) {
    std::vector<Segment> own;
    for (int64_t owner = 0; owner < workers; ++owner) own.push_back(segments.all[owner * table_count + t]);
    routes[t].Write(threads, own, words);
  });
}

}  // namespace densedemo
