// Groups each table's keys by owner, in the smaller of the two forms of common/segments.h. All counts stay
// on the device.
#pragma once

#include "distinct.cuh"
#include "gather.cuh"

namespace densedemo {

// Arrays with an element for each place of the Layout.
struct Places {
  int64_t* keys;
  uint32_t* firsts;     // the place whose position this one takes
  uint32_t* bags;       // tells a table's bags apart; null if no table may be pooled
  uint32_t* positions;  // of those that are firsts
};

DD_KERNEL CollectKeys(Grid<PlacedFeature> grid, const TableSpec* tables, Places places, int64_t* bounds) {
  const auto [job, team] = grid.Mine();
  const TableSpec table = tables[job.feature.table];
  for (int64_t i = team.first; i < job.feature.count; i += team.stride) {
    const int64_t key = places.keys[job.first + i] = job.feature.keys[i];
    places.firsts[job.first + i] = 0;
    CheckKey(table, key, bounds + 2 * job.feature.table);
    if (table.vector_bytes)
      places.bags[job.first + i] = uint32_t(job.first + BagAt(job.feature, BagOfKey(job.feature, i)).begin);
  }
}

// Places are in the order of their tables, so one stable sort by owner gives the exchange's order.
// Repeated keys go to an owner beyond the last, unless their table may be pooled.
DD_KERNEL PairWithOwners(Grid<Span> grid, const TableSpec* tables, Places places, Pairs out) {
  const auto [span, team] = grid.Mine();
  const TableSpec table = tables[span.table];
  for (int64_t place = span.first + team.first; place < span.first + span.count; place += team.stride) {
    const bool counts = table.vector_bytes || places.firsts[place] == place;
    out.keys[place] = uint32_t(counts ? OwnerOf(table, places.keys[place]) : table.workers);
    out.values[place] = uint64_t(span.table) << 32 | uint64_t(place);
  }
}

// The sorted pairs, as the segments of an exchanged buffer.
struct RoutedKeys {
  DD_DEVICE uint32_t PlaceAt(int64_t i) const { return uint32_t(pairs.values[i]); }
  DD_DEVICE int64_t TableAt(int64_t i) const { return int64_t(pairs.values[i] >> 32); }
  DD_DEVICE int64_t SegmentAt(int64_t i) const { return int64_t{pairs.keys[i]} * table_count + TableAt(i); }
  DD_DEVICE int StartOf(int64_t segment) const {
    return PartitionPoint(count, [&](int i) { return SegmentAt(i) < segment; });
  }
  DD_DEVICE int64_t DistinctIn(int64_t begin, int64_t end) const {
    return distinct_ends ? SumBefore(distinct_ends, end) - SumBefore(distinct_ends, begin) : end - begin;
  }
  DD_DEVICE int64_t BagsIn(int64_t begin, int64_t end) const {
    return SumBefore(bag_ends, end) - SumBefore(bag_ends, begin);
  }

  Pairs pairs;
  int count, table_count;
  int64_t segments;
  // By segment. The last two hold each one's size, and then the running sums.
  uint32_t *starts, *word_ends, *float_ends;
  // By pair: the running counts of distinct keys and of bags. These two and `word_ends` are null if no table may be
  // pooled.
  uint32_t *distinct_ends, *bag_ends;
};

DD_KERNEL MarkKeysAndBags(int64_t count, RoutedKeys routed, const TableSpec* tables, Places places) {
  const Team team = Team::OfOne();
  for (int64_t i = team.first; i < count; i += team.stride) {
    const uint32_t place = routed.PlaceAt(i);
    const bool goes_on = tables[routed.TableAt(i)].vector_bytes && i &&
                         routed.SegmentAt(i - 1) == routed.SegmentAt(i) &&
                         places.bags[routed.PlaceAt(i - 1)] == places.bags[place];
    routed.distinct_ends[i] = places.firsts[place] == place;
    routed.bag_ends[i] = !goes_on;
  }
}

DD_KERNEL MeasureSegments(int64_t segments, RoutedKeys routed, const TableSpec* tables, int64_t* counts) {
  const Team team = Team::OfOne();
  for (int64_t segment = team.first; segment < segments; segment += team.stride) {
    const int64_t owner = segment / routed.table_count, t = segment % routed.table_count;
    const int start = routed.StartOf(segment), end = routed.StartOf(segment + 1);
    const int64_t distinct = routed.DistinctIn(start, end);
    const SegmentSize size = tables[t].vector_bytes
                                 ? SmallerForm(tables[t], distinct, end - start, routed.BagsIn(start, end))
                                 : SegmentSize{distinct, distinct};
    WriteCount(counts, routed.table_count, owner, t, size);
    routed.starts[segment] = start;
    routed.float_ends[segment] = uint32_t(size.vectors * tables[t].width);
    if (routed.word_ends) routed.word_ends[segment] = uint32_t(size.words);
  }
}

DD_KERNEL WriteWords(int64_t count, RoutedKeys routed, const TableSpec* tables, const int64_t* counts, Places places,
                     int64_t* all_words) {
  const Team team = Team::OfOne();
  for (int64_t i = team.first; i < count && routed.SegmentAt(i) < routed.segments; i += team.stride) {
    const int64_t segment = routed.SegmentAt(i), t = routed.TableAt(i), start = routed.starts[segment];
    const SegmentSize size = ReadCount(counts, routed.table_count, routed.pairs.keys[i], t);
    int64_t* const words = all_words + (routed.word_ends ? SumBefore(routed.word_ends, segment) : start);
    const uint32_t place = routed.PlaceAt(i), first_float = SumBefore(routed.float_ends, segment);
    if (size.is_pooled()) {
      const int64_t bag = routed.BagsIn(start, i);
      const bool begins = routed.BagsIn(i, i + 1);
      words[i - start] = places.keys[place];
      if (begins) words[size.keys() + bag] = i - start;
      if (i == start) words[size.words - 1] = size.keys();
      places.firsts[place] = place;
      places.positions[place] = begins ? first_float + uint32_t(bag * tables[t].width) : uint32_t(kInSum);
    } else if (places.firsts[place] == place) {
      const int64_t number = routed.DistinctIn(start, i);
      words[number] = places.keys[place];
      places.positions[place] = first_float + uint32_t(number * tables[t].width);
    }
  }
}

DD_KERNEL WritePositions(Grid<PlacedFeature> grid, Places places) {
  const auto [job, team] = grid.Mine();
  for (int64_t i = team.first; i < job.feature.count; i += team.stride) {
    job.feature.positions[i] = int32_t(places.positions[places.firsts[job.first + i]]);
  }
}

// Positions wrap round where the reply has 2^31 floats. dd_expand then refuses it.
inline void Route(Stream& stream, const TableSpec* given, const FeaturesByTable& batch, int64_t* words, int64_t* counts,
                  int64_t* bounds) {
  const int64_t count = batch.total_keys, workers = given[0].workers, segments = workers * batch.tables();
  std::vector<TableSpec> specs(given, given + batch.tables());
  bool pools = false;
  for (int t = 0; t < batch.tables(); ++t) {
    if (!MayPool(specs[t], batch.features[t])) specs[t].vector_bytes = 0;
    pools |= specs[t].vector_bytes > 0;
  }
  const auto scratch = [&](int64_t size, bool needed = true) {
    return needed ? stream.Scratch<uint32_t>(size) : nullptr;
  };
  const TableSpec* tables = stream.Upload(specs);
  const Layout layout(batch);
  const Grid<PlacedFeature> by_feature = stream.Upload(layout.by_feature);
  const Grid<Span> by_table = stream.Upload(layout.by_table);
  const Places places{stream.Scratch<int64_t>(count), scratch(count), scratch(count, pools), scratch(count)};

  stream.LaunchOver(ResetBounds, batch.tables(), bounds);
  stream.Launch(CollectKeys, by_feature, tables, places, bounds);
  FindFirsts(stream, by_table, count, places.keys, places.firsts, nullptr);

  const Sorter sorter(stream, count, workers + 1);
  stream.Launch(PairWithOwners, by_table, tables, places, sorter.input());
  const RoutedKeys routed{sorter.Sort(),        int(count),
                          batch.tables(),       segments,
                          scratch(segments),    scratch(segments, pools),
                          scratch(segments),    scratch(count, pools),
                          scratch(count, pools)};
  if (pools) {
    stream.LaunchOver(MarkKeysAndBags, count, routed, tables, places);
    stream.InclusiveSum(routed.distinct_ends, count);
    stream.InclusiveSum(routed.bag_ends, count);
  }
  stream.LaunchOver(MeasureSegments, segments, routed, tables, counts);
  stream.InclusiveSum(routed.float_ends, segments);
  if (pools) stream.InclusiveSum(routed.word_ends, segments);

  stream.LaunchOver(WriteWords, count, routed, tables, counts, places, words);
  stream.Launch(WritePositions, by_feature, places);
}

}  // namespace densedemo
