// What stands behind a cache on a GPU: pinned host memory, which may itself be a cache over a disk.
//
// Kernels copy straight between their slots and these records, so rows cross in the stream's order and with no wait.
#pragma once

#include "../cache/cached_rows.h"

namespace densedemo {

// Records by number, in chunks that never move. None is freed during a step, since that would wait for every GPU.
class PinnedRecords {
 public:
  explicit PinnedRecords(int64_t words) : words_(words) {}

  float* At(int64_t number) const {
    const int bits = Chunks::SizeBits(uint32_t(number));
    return chunks_[Chunks::NumberOf(uint32_t(number), bits)].data.get() + (number & ((1 << bits) - 1)) * words_;
  }

  int64_t capacity() const { return chunks_.empty() ? 0 : chunks_.back().end; }

  void Reserve(int64_t count) {
    for (int64_t first; (first = capacity()) < count;) {
      const int64_t size = int64_t{1} << Chunks::SizeBits(uint32_t(first));
      Pinned data(static_cast<float*>(runtime::AllocatePinned(size * words_ * sizeof(float))), runtime::ReleasePinned);
      if (!data)
        throw Error(Status::kCacheFailed,
                    "the host has no more pinned memory for the rows of a table. Use "
                    "more hosts, or --table_device disk.");
      chunks_.push_back({first + size, std::move(data)});
    }
  }

 private:
  using Pinned = std::unique_ptr<float, void (*)(void*)>;
  struct Chunk {
    int64_t end;
    Pinned data;
  };

  const int64_t words_;
  std::vector<Chunk> chunks_;
};

// All of a table's records, by id.
class HostRows final : public Backing {
 public:
  explicit HostRows(int64_t words) : records_(words) {}

  Records Exchange(const RowIds& read, const RowIds& written, bool) override {
    Records records;
    for (const RowId id : written) records_.Reserve(int64_t{id} + 1), records.written.push_back(records_.At(id));
    for (const RowId id : read) records.read.push_back(records_.At(id));
    return records;
  }

 private:
  PinnedRecords records_;
};

// Some of a table's records, in front of another backing. No kernel may be using them when Exchange is called.
class HostCache final : public Backing {
 public:
  HostCache(Budget& budget, int64_t words, std::unique_ptr<Backing> behind)
      : bytes_(words * sizeof(float)), slots_(budget, bytes_), records_(words), behind_(std::move(behind)) {}

  Records Exchange(const RowIds& read, const RowIds& written, bool for_lookup) override {
    RowIds wanted = written;
    wanted.insert(wanted.end(), read.begin(), read.end());
    slots_.Want(wanted), slots_.StateNeed(false);
    const Moves moves = slots_.Admit(slots_.Claim(for_lookup));
    RowIds overwritten = written;
    std::sort(overwritten.begin(), overwritten.end());
    Placed in;
    for (size_t i = 0; i < moves.admitted.ids.size(); ++i) {
      const RowId id = moves.admitted.ids[i];
      if (!std::binary_search(overwritten.begin(), overwritten.end(), id)) in.Add(id, moves.admitted.slots[i]);
    }
    Move(in, moves.written_back);

    Records records;
    for (const RowId id : written) slots_.MarkDirty(slots_.Find(id)), records.written.push_back(RecordOf(id));
    for (const RowId id : read) records.read.push_back(RecordOf(id));
    return records;
  }

  void Prefetch(const RowIds& ids) override { behind_->Prefetch(slots_.Touch(ids)); }
  void Forget(RowId id) override { slots_.Forget(id), behind_->Forget(id); }
  uint32_t PlaceOf(RowId id) const override { return behind_->PlaceOf(id); }

 private:
  float* RecordOf(RowId id) const { return records_.At(slots_.Find(id)); }

  void Move(const Placed& in, const Placed& out) {
    const Records behind = behind_->Exchange(in.ids, out.ids, false);
    for (size_t i = 0; i < out.ids.size(); ++i) std::memcpy(behind.written[i], records_.At(out.slots[i]), bytes_);
    records_.Reserve(slots_.size());
    for (size_t i = 0; i < in.ids.size(); ++i) std::memcpy(records_.At(in.slots[i]), behind.read[i], bytes_);
    behind_->Commit();
  }

  const int64_t bytes_;
  Slots slots_;
  PinnedRecords records_;
  const std::unique_ptr<Backing> behind_;
};

std::unique_ptr<Backing> NewBacking(Pool& pool, int64_t words, Traffic& traffic) {
  if (!pool.disk) return std::make_unique<HostRows>(words);
  return std::make_unique<HostCache>(pool.host, words, std::make_unique<RowLog>(*pool.disk, words, traffic));
}

}  // namespace densedemo
