// The parts of an exchanged buffer. A segment is what one worker asks of one owner for one table.
//
// It takes whichever of two forms sends fewer bytes:
//   rows:    each distinct key, for which the owner returns its row;
//   pooled:  all keys, bag by bag, and then the splits of those bags. The owner returns each bag's sum.
// In the pooled form a bag is cut down to this owner's keys, and left out if it has none.
#pragma once

#include <algorithm>
#include <vector>

#include "bags.h"
#include "placement.h"

namespace densedemo {

// The position of a key whose vector is part of the sum at an earlier key's position.
constexpr int32_t kInSum = -1;

struct SegmentSize {
  DD_INLINE bool is_pooled() const { return words != vectors; }
  DD_INLINE int64_t keys() const { return is_pooled() ? words - vectors - 1 : words; }

  int64_t words, vectors;
};

// Returns the size of a segment in the form that sends fewer bytes.
DD_INLINE SegmentSize SmallerForm(const TableSpec& table, int64_t distinct, int64_t keys, int64_t bags) {
  const int64_t words = keys + bags + 1, word_bytes = sizeof(int64_t);
  const bool pays = words * word_bytes + bags * table.vector_bytes < distinct * (word_bytes + table.vector_bytes);
  return pays ? SegmentSize{words, bags} : SegmentSize{distinct, distinct};
}

inline bool MayPool(const TableSpec& table, const std::vector<Feature>& features) {
  return table.vector_bytes && std::any_of(features.begin(), features.end(), IsPooled);
}

// `counts` is [workers, 2, tables].
DD_INLINE void WriteCount(int64_t* counts, int64_t tables, int64_t worker, int64_t table, SegmentSize size) {
  counts[2 * worker * tables + table] = size.words;
  counts[(2 * worker + 1) * tables + table] = size.vectors;
}

DD_INLINE SegmentSize ReadCount(const int64_t* counts, int64_t tables, int64_t worker, int64_t table) {
  return {counts[2 * worker * tables + table], counts[(2 * worker + 1) * tables + table]};
}

struct Segment {
  int64_t worker, table;
  SegmentSize size;
  int64_t first_word, first_float;
};

struct Segments {
  // `counts` is on the host.
  Segments(const int64_t* counts, int64_t workers, const std::vector<int64_t>& widths) {
    const int64_t tables = widths.size();
    for (int64_t worker = 0; worker < workers; ++worker) {
      for (int64_t table = 0; table < tables; ++table) {
        const SegmentSize size = ReadCount(counts, tables, worker, table);
        all.push_back({worker, table, size, words, floats});
        words += size.words;
        floats += size.vectors * widths[table];
      }
    }
  }
  Segments(const int64_t* counts, const TableSpec* tables, int64_t table_count)
      : Segments(counts, tables[0].workers, WidthsOf(tables, table_count)) {}

  std::vector<Segment> all;
  int64_t words = 0, floats = 0;

 private:
  static std::vector<int64_t> WidthsOf(const TableSpec* tables, int64_t count) {
    std::vector<int64_t> widths;
    for (int64_t i = 0; i < count; ++i) widths.push_back(tables[i].width);
    return widths;
  }
};

// Where dd_densify puts each replicated table.
struct DenseLayout {
  struct Part {
    DD_INLINE int64_t RowOf(int64_t key) const {
      const uint64_t row = uint64_t(key) - uint64_t(first_key);
      return row < uint64_t(rows) ? int64_t(row) : kNoRow;
    }

    int64_t first_key, rows, width, first_float, first_flag;  // the last two are places in the result
  };

  DenseLayout(const TableSpec* tables, int64_t count) {
    for (const TableSpec* table = tables; table < tables + count; ++table) {
      const int64_t rows = table->placement == Placement::kReplicated ? table->highest_key - table->lowest_key + 1 : 0;
      parts.push_back({table->lowest_key, rows, table->width, floats, 0});
      floats += rows * table->width;
    }
    for (Part& part : parts) part.first_flag = floats, floats += part.rows;
  }

  std::vector<Part> parts;  // by table; those of other placements have no rows
  int64_t floats = 0;
};

}  // namespace densedemo
