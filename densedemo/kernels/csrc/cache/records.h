// Copies rows between a shard and their records. Its job is one of ForEach, which lifetime.h describes.
#pragma once

#include <numeric>

#include "../common/lifetime.h"
#include "../common/rules.h"

namespace densedemo {

constexpr int kCopiers = kOnCpu ? 1 : 32;  // the threads that copy one row

// The words of a record: those of each matrix, and last the key, by which 16-bit values are rounded.
struct RecordLayout {
  RecordLayout(const TableSpec& spec, const std::vector<int64_t>& state_widths)
      : matrices{int(WordsOf(spec))}, has_key(spec.storage != Storage::kFloat32) {
    std::copy(state_widths.begin(), state_widths.end(), matrices + 1);
  }

  int64_t words() const { return std::accumulate(matrices, std::end(matrices), int64_t{2} * has_key); }

  RecordLayout ValuesAlone() const {
    RecordLayout values = *this;
    values.matrices[1] = 0, values.has_key = false;
    return values;
  }

  int matrices[1 + kMaxStates];
  bool has_key;
};

// Copies between some rows of a shard and their records. It passes over a null record.
struct CopyRecords {
  DD_DEVICE void operator()(int64_t item, CounterSums&) const {
    float* record = records[item / kCopiers];
    if (!record) return;
    if (kOnCpu && item + 8 < count) shard.PrefetchWords(rows[item + 8]);
    const int64_t row = rows[item / kCopiers];
    const int lane = int(item % kCopiers);
    for (int m = 0; m <= kMaxStates && layout.matrices[m]; record += layout.matrices[m++]) {
      Copy(shard.Words(m, row), record, layout.matrices[m], lane);
    }
    if (layout.has_key) Copy(reinterpret_cast<float*>(shard.KeyWord(row)), record, 2, lane);
  }

  DD_DEVICE void Copy(float* in_shard, float* in_record, int words, int lane) const {
    float *const to = to_records ? in_record : in_shard, *const from = to_records ? in_shard : in_record;
    if (kOnCpu) return void(memcpy(to, from, words * sizeof(float)));
    for (int j = lane; j < words; j += kCopiers) to[j] = from[j];
  }

  ShardView shard;
  RecordLayout layout;
  const int64_t* rows;
  float* const* records;
  int64_t count;
  bool to_records;
  Counter* counters = nullptr;
};

// The lists must outlast the job.
inline CopyRecords CopyJob(Executor& executor, const Shard& shard, RecordLayout layout,
                           const std::vector<int64_t>& rows, const std::vector<float*>& records, bool to_records) {
  return {ViewOf(shard), layout, executor.Upload(rows), executor.Upload(records), kCopiers * int64_t(rows.size()),
          to_records};
}

}  // namespace densedemo
