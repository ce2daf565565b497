// A table's records on a disk, as a log.
//
// A disk takes a small write only by reading its block first. So records are appended to segments, which are written
// whole, and a miss costs one read and no more. When over half of the file is outdated, the records that are left in
// sparse segments are appended again, and those segments are reused.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <unordered_map>
#include <utility>

#include "../common/wire.h"
#include "backing.h"
#include "disk.h"

namespace densedemo {

using Traffic = std::atomic<int64_t>[kCacheCounters];

class RowLog final : public Backing {
 public:
  RowLog(Disk& disk, int64_t words, Traffic& traffic)
      : disk_(disk),
        traffic_(traffic),
        words_(words),
        record_bytes_(sizeof(Header) + 4 * words),
        segment_bytes_(RoundUp(std::max<int64_t>(kSegmentBytes, 8 * record_bytes_), kDiskBlock)),
        per_segment_(segment_bytes_ / record_bytes_),
        file_(disk.NewFile()) {}

  ~RowLog() override { disk_.Drain(), close(file_); }

  Records Exchange(const RowIds& read, const RowIds& written, bool) override {
    Records records;
    for (const RowId id : written) {
      staged_.erase(id);
      unsigned_.push_back(Append(id));
      records.written.push_back(unsigned_.back()->words());
    }
    Prefetch(read);
    for (const RowId id : read) records.read.push_back(Take(id)->words());
    return records;
  }

  // Its writes queue behind the reads for the next batch, so it waits for them only after several more commits.
  void Commit() override {
    for (Header* record : unsigned_) record->checksum = ChecksumOf(record);
    unsigned_.clear(), taken_.clear();
    if (++commits_ % kCommitsStaged == 0) DropUntaken();
    if (!cleaning_.empty() && IsDone(cleaning_read_)) cleaning_read_.get(), FinishCleaning();
    WriteFullSegments();
    if (cleaning_.empty()) StartCleaning(2 * std::exchange(written_since_cleaning_, 0) + 2);
    for (; !writes_.empty() && (writes_.size() > kCommitsBehind || IsDone(writes_.front())); writes_.pop_front()) {
      writes_.front().get();
    }
  }

  void Prefetch(const RowIds& ids) override {
    std::vector<std::pair<uint32_t, RowId>> wanted;
    for (const RowId id : ids) {
      if (staged_.count(id)) continue;
      const auto segment = unwritten_.find(places_[id] / per_segment_);
      if (segment == unwritten_.end()) {
        wanted.push_back({places_[id], id});
      } else {
        staged_[id] = {segment->second, RecordAt(segment->second.get(), places_[id] % per_segment_), {}, commits_};
      }
    }
    if (wanted.empty()) return;
    std::sort(wanted.begin(), wanted.end());
    const std::shared_ptr<char> records = NewBlocks(wanted.size() * record_bytes_);
    const Disk::Done read = disk_.Queue([this, wanted, records] { ReadRecords(wanted, records.get()); });
    for (size_t i = 0; i < wanted.size(); ++i)
      staged_[wanted[i].second] = {records, RecordAt(records.get(), i), read, commits_};
  }

  void Forget(RowId id) override { staged_.erase(id), Outdate(id); }
  uint32_t PlaceOf(RowId id) const override { return size_t(id) < places_.size() ? places_[id] : kNowhere; }

 private:
  static constexpr int64_t kSegmentBytes = 1 << 17, kCommitsStaged = 8;
  static constexpr size_t kCommitsBehind = 2;
  static constexpr uint32_t kNowhere = UINT32_MAX;

  struct Header {
    float* words() { return reinterpret_cast<float*>(this + 1); }

    RowId id;
    uint32_t checksum;
  };

  struct Segment {
    int32_t live = 0;
    bool is_settled = false;  // on the disk, and neither free nor being cleaned
  };

  struct Staged {
    std::shared_ptr<char> memory;
    Header* record;
    Disk::Done read;  // unless it never left memory
    int64_t commits;  // so far
  };

  static bool IsDone(const Disk::Done& job) {
    return job.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  Header* RecordAt(char* records, int64_t i) const { return reinterpret_cast<Header*>(records + i * record_bytes_); }

  uint32_t ChecksumOf(Header* record) const {
    uint32_t sum = ~uint32_t(record->id);
    for (uint32_t i = 0; i < words_; ++i) sum += BitsOf(record->words()[i]) * (2 * i + 1);
    return sum;
  }

  void ReadRecords(const std::vector<std::pair<uint32_t, RowId>>& wanted, char* to) const {
    std::vector<int64_t> offsets;
    for (const auto& [place, id] : wanted) {
      offsets.push_back(place / per_segment_ * segment_bytes_ + place % per_segment_ * record_bytes_);
    }
    traffic_[kDiskBytesRead] += disk_.Gather(file_, offsets, record_bytes_, to);
    for (size_t i = 0; i < wanted.size(); ++i) {
      Header* const record = RecordAt(to, i);
      if (record->id != wanted[i].second || record->checksum != ChecksumOf(record)) FailAsDamaged();
    }
  }

  [[noreturn]] void FailAsDamaged() const { disk_.Fail("a row came back damaged", EIO); }

  Header* Take(RowId id) {
    const Staged staged = std::move(staged_.extract(id).mapped());
    if (taken_.empty() || taken_.back() != staged.memory) {
      if (staged.read.valid()) staged.read.get();
      taken_.push_back(staged.memory);
    }
    return staged.record;
  }

  // A record may be read ahead and never taken, as one that has expired is. It would keep its whole batch's memory.
  void DropUntaken() {
    for (auto at = staged_.begin(); at != staged_.end();) {
      at = at->second.commits + kCommitsStaged <= commits_ ? staged_.erase(at) : std::next(at);
    }
  }

  Header* Append(RowId id) {
    Outdate(id);
    if (unwritten_.empty() || filled_ == per_segment_) OpenSegment();
    if (size_t(id) >= places_.size()) places_.resize(size_t(id) + 1, kNowhere);
    places_[id] = uint32_t(open_ * per_segment_ + filled_);
    ++segments_[open_].live, ++live_;
    Header* const record = RecordAt(unwritten_[open_].get(), filled_++);
    record->id = id;
    return record;
  }

  void OpenSegment() {
    if (free_.empty()) {
      if ((segments_.size() + 1) * per_segment_ >= kNowhere) disk_.Fail("a worker has too many of one table", EFBIG);
      free_.push_back(segments_.size()), segments_.emplace_back();
    }
    open_ = free_.back(), filled_ = 0;
    free_.pop_back();
    std::memset((unwritten_[open_] = NewBlocks(segment_bytes_)).get(), 0, segment_bytes_);
  }

  void Outdate(RowId id) {
    if (PlaceOf(id) == kNowhere) return;
    --segments_[places_[id] / per_segment_].live, --live_;
    places_[id] = kNowhere;
  }

  void WriteFullSegments() {
    Disk::Done last;
    for (auto at = unwritten_.begin(); at != unwritten_.end();) {
      if (at->first == open_ && filled_ < per_segment_) {
        ++at;
        continue;
      }
      last = disk_.Queue([this, number = at->first, kept = at->second] {
        disk_.Write(file_, number * segment_bytes_, kept.get(), segment_bytes_);
      });
      traffic_[kDiskBytesWritten] += segment_bytes_;
      segments_[at->first].is_settled = true, ++settled_, ++written_since_cleaning_;
      at = unwritten_.erase(at);
    }
    if (last.valid()) writes_.push_back(last);
  }

  // While the settled segments are under half full on average, the hand finds one that is.
  void StartCleaning(int64_t most) {
    while (int64_t(cleaning_.size()) < most && settled_ * per_segment_ > 2 * live_) {
      hand_ = (hand_ + 1) % segments_.size();
      Segment& segment = segments_[hand_];
      if (!segment.is_settled || 2 * segment.live > per_segment_) continue;
      segment.is_settled = false, --settled_;
      if (!segment.live) {
        free_.push_back(hand_);
        continue;
      }
      cleaning_read_ = disk_.Queue([this, number = hand_, to = cleaning_[hand_] = NewBlocks(segment_bytes_)] {
        disk_.Read(file_, number * segment_bytes_, to.get(), segment_bytes_);
      });
      traffic_[kDiskBytesRead] += segment_bytes_;
    }
  }

  void FinishCleaning() {
    for (const auto& [number, records] : cleaning_) {
      for (int64_t i = 0; i < per_segment_; ++i) {
        const Header* const record = RecordAt(records.get(), i);
        if (PlaceOf(record->id) == number * per_segment_ + i) std::memcpy(Append(record->id), record, record_bytes_);
      }
      if (segments_[number].live) FailAsDamaged();
      free_.push_back(number);
    }
    cleaning_.clear();
  }

  Disk& disk_;
  Traffic& traffic_;
  const int64_t words_, record_bytes_, segment_bytes_, per_segment_;
  const int file_;

  LongList<uint32_t> places_;  // the number of each record in the file
  std::vector<Segment> segments_;
  std::vector<int64_t> free_;
  int64_t live_ = 0, settled_ = 0, hand_ = 0, written_since_cleaning_ = 0;
  int64_t open_ = 0, filled_ = 0;                                  // the segment that is being appended to
  std::map<int64_t, std::shared_ptr<char>> unwritten_, cleaning_;  // by segment
  std::vector<Header*> unsigned_;                                  // records that lack their checksums
  std::deque<Disk::Done> writes_;                                  // the last of each commit
  Disk::Done cleaning_read_;

  // Records that were read ahead. One is dropped when its row is written again, so none is ever stale.
  std::unordered_map<RowId, Staged> staged_;
  std::vector<std::shared_ptr<char>> taken_;  // which the caller reads until Commit
  int64_t commits_ = 0;
};

}  // namespace densedemo
