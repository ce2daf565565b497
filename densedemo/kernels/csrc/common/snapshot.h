// Lets a shard be saved as it was at one step while training goes on, by copying on write.
//
// A checkpoint's rows may come in any order. So before a step changes rows that are yet to be saved, it copies
// them into a piece of their own, and the writer takes such pieces first.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <thread>

#include "../cache/windows.h"

namespace densedemo {

inline std::atomic<int64_t> copied_bytes{0}, copy_budget{0};  // of all shards

struct Snapshot {
  struct Piece {
    int64_t bytes() const { return 8 * (rows.size() + keys.size()) + 4 * values.size(); }

    std::vector<int64_t> rows, keys;
    std::vector<float> values;  // each matrix in turn
  };

  ~Snapshot() {
    for (const Piece& piece : copies) copied_bytes -= piece.bytes();
  }

  int64_t end() const { return order.empty() ? pending.size() : order.size(); }
  int64_t RowAt(int64_t turn) const { return order.empty() ? turn : uint32_t(order[turn]); }

  std::vector<bool> pending;    // by row: whether it is wanted, and has been neither read nor copied
  std::vector<uint64_t> order;  // as InDiskOrder gives it, or empty to read the rows in their own
  int64_t piece_rows = 0, next = 0;
  std::deque<Piece> copies;
};

inline void AwaitWriter() {
  while (copied_bytes > copy_budget) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

inline std::vector<int64_t> WidthsOf(const Shard& shard) {
  std::vector<int64_t> widths = FrontOf(shard).state_widths();
  widths.insert(widths.begin(), FrontOf(shard).spec.width);
  return widths;
}

inline int64_t FloatsPerRow(const Shard& shard) {
  const std::vector<int64_t> widths = WidthsOf(shard);
  return std::accumulate(widths.begin(), widths.end(), int64_t{0});
}

// Copies the given rows of one matrix, and their keys unless `keys` is null.
struct CopyOut {
  DD_DEVICE void operator()(int64_t i, CounterSums&) const {
    if (keys) keys[i] = view.KeyOf(rows[i]);
    view.ReadRow(matrix, rows[i], values + i * width);
  }

  ShardView view;
  const int64_t* rows;
  int64_t count, matrix, width;
  int64_t* keys;
  float* values;
  Counter* counters = nullptr;
};

// Copies the keys and all matrices of these rows to the host. Each matrix of `host_values` has room for `pitch` rows,
// of which these take those from `first` on.
inline void CopyToHost(Executor& executor, const Shard& shard, const std::vector<int64_t>& host_rows, int64_t pitch,
                       int64_t* host_keys, float* host_values, int64_t first = 0) {
  const int64_t count = host_rows.size();
  const int64_t* const rows = executor.Upload(host_rows);
  if (shard.cache) {
    return ThroughWindows(executor, shard, rows, count, [&](Executor& own, const Window& window) {
      CopyToHost(own, window.shard, window.host_rows(), pitch, host_keys, host_values, window.first);
    });
  }
  const std::vector<int64_t> widths = WidthsOf(shard);
  executor.IntoHost(host_keys + first, count, [&](int64_t* keys) {
    for (int64_t m = 0; m < int64_t(widths.size()); host_values += pitch * widths[m++]) {
      executor.IntoHost(host_values + first * widths[m], count * widths[m], [&](float* values) {
        ForEach(executor, std::vector<CopyOut>{{ViewOf(shard), rows, count, m, widths[m], m ? nullptr : keys, values}});
      });
    }
  });
}

// Copies the unread rows that a step is about to change: those of these features, or all.
inline void CopyOnWrite(Executor& executor, const Shard& shard, const std::vector<Feature>& features, bool every_row) {
  Snapshot& snapshot = *shard.snapshot;
  const int64_t end = snapshot.pending.size();
  std::vector<int64_t> rows;
  const auto keep = [&](int64_t row) {
    if (row >= 0 && row < end && snapshot.pending[row]) snapshot.pending[row] = false, rows.push_back(row);
  };
  for (int64_t row = snapshot.next; every_row && row < end; ++row) keep(row);
  for (const Feature& feature : features) {
    if (snapshot.next == snapshot.end() || !feature.count) continue;
    for (const int64_t row : executor.Download(feature.rows, feature.count)) keep(row);
  }
  for (size_t first = 0; first < rows.size(); first += snapshot.piece_rows) {
    const int64_t count = std::min<int64_t>(snapshot.piece_rows, rows.size() - first);
    Snapshot::Piece piece{{rows.begin() + first, rows.begin() + first + count},
                          std::vector<int64_t>(count),
                          std::vector<float>(count * FloatsPerRow(shard))};
    CopyToHost(executor, shard, piece.rows, count, piece.keys.data(), piece.values.data());
    copied_bytes += snapshot.copies.emplace_back(std::move(piece)).bytes();
  }
}

// Reads the next piece, and returns its number of rows.
inline int64_t ReadSnapshot(Executor& executor, const Shard& shard, bool only_copies, int64_t* rows, int64_t* keys,
                            float* values) {
  Snapshot& snapshot = *shard.snapshot;
  if (snapshot.copies.empty()) {
    std::vector<int64_t> next;
    const int64_t end = only_copies ? 0 : snapshot.end();
    for (; snapshot.next < end && int64_t(next.size()) < snapshot.piece_rows; ++snapshot.next) {
      const int64_t row = snapshot.RowAt(snapshot.next);
      if (snapshot.pending[row]) snapshot.pending[row] = false, next.push_back(row);
    }
    if (!next.empty()) CopyToHost(executor, shard, next, snapshot.piece_rows, keys, values);
    return std::copy(next.begin(), next.end(), rows) - rows;
  }
  const Snapshot::Piece piece = std::move(snapshot.copies.front());
  snapshot.copies.pop_front();
  copied_bytes -= piece.bytes();
  const int64_t count = piece.rows.size();
  std::copy_n(piece.rows.begin(), count, rows);
  std::copy_n(piece.keys.begin(), count, keys);
  const float* from = piece.values.data();
  for (const int64_t width : WidthsOf(shard)) {
    std::copy_n(from, count * width, values);
    from += count * width, values += snapshot.piece_rows * width;
  }
  return count;
}

}  // namespace densedemo
