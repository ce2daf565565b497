// What one call queues on the caller's stream, and the memory that it takes from the caller.
#pragma once

#include <atomic>
#include <cstring>
#include <memory>

#include "../../common/errors.h"
#include "grid.cuh"

namespace densedemo {

struct ReleaseBlock {
  void operator()(char* block) const { runtime::Release(stream, allocator, block); }
  void* stream;
  Allocator allocator;
};
using Buffer = std::unique_ptr<char, ReleaseBlock>;

// What this process has asked of the driver, for dd_activity. A sort or a scan counts as one launch.
struct Activity {
  std::atomic<int64_t> launches, copies, waits;
};
inline Activity activity;

// A part of what a call uploads, and its place on the device.
struct UploadPiece {
  static constexpr int64_t kMaxWords = 8 * kBlock;

  uint64_t* to;
  int64_t first, count;  // among the staged words
};

// Has a block for each piece. Both arrays are in the host's page-locked memory, and each word is read once.
DD_KERNEL FetchUploads(const UploadPiece* pieces, const uint64_t* staged) {
  const UploadPiece piece = pieces[blockIdx.x];
  for (int64_t i = threadIdx.x; i < piece.count; i += kBlock) piece.to[i] = staged[piece.first + i];
}

class Stream {
 public:
  explicit Stream(const Call& call) : stream_(call.stream), allocator_(call.allocator) {}
  Stream(const Stream&) = delete;
  ~Stream() {
    scratch_.clear();
    runtime::EndCall(stream_);
  }

  // Returns the stream for a part of the call, which frees its scratch early.
  Stream WithOwnScratch() {
    FlushUploads();
    return Stream(Call{stream_, allocator_, {}});
  }

  // Runs task(i) on the host for each of these amounts of work.
  template <typename Task>
  void OnHost(const std::vector<int64_t>& work, Task task) const {
    for (size_t i = 0; i < work.size(); ++i) task(int(i));
  }

  // Returns an empty buffer if there is no room. `lasting` memory belongs to a shard.
  Buffer TryAllocate(size_t bytes, bool lasting = true) {
    bytes = bytes ? bytes : 1;
    void* block = allocator_.allocate ? allocator_.allocate(allocator_.context, bytes, lasting)
                                      : runtime::Allocate(stream_, bytes);
    return Buffer(static_cast<char*>(block), {stream_, allocator_});
  }

  Buffer Allocate(size_t bytes, bool lasting = true) {
    Buffer buffer = TryAllocate(bytes, lasting);
    if (buffer) return buffer;
    throw Error(Status::kOutOfMemory, "the GPU has no room for " + std::to_string(DivideUp(bytes, 1 << 20)) +
                                          " MB more of " + (lasting ? "a table" : "a lookup's working memory"));
  }

  // Returns memory that lasts until the end of the call's work.
  template <typename T>
  T* Scratch(int64_t count) {
    return reinterpret_cast<T*>(scratch_.emplace_back(Allocate(count * sizeof(T), false)).get());
  }

  // Copies host data to the device; besides arguments, kernels get nothing in any other way. Uploads are staged until
  // the next launch, before which one kernel fetches them all. So a call should upload everything first.
  template <typename T>
  const T* Upload(const std::vector<T>& items) {
    if (items.empty()) return nullptr;
    const int64_t start = staged_.size(), words = DivideUp(items.size() * sizeof(T), sizeof(uint64_t));
    uint64_t* const copy = Scratch<uint64_t>(words);
    Stage(items);
    for (int64_t first = 0; first < words; first += UploadPiece::kMaxWords) {
      pieces_.push_back({copy + first, start + first, Min(words - first, int64_t{UploadPiece::kMaxWords})});
    }
    return reinterpret_cast<const T*>(copy);
  }

  template <typename Job>
  Grid<Job> Upload(const JobList<Job>& jobs) {
    return {Upload(jobs.entries), int(jobs.entries.size()), jobs.blocks};
  }

  template <typename T>
  std::vector<T> Download(const T* items, int64_t count) {
    std::vector<T> copy(count);
    runtime::Download(stream_, copy.data(), items, count * sizeof(T));
    ++activity.copies, ++activity.waits;
    return copy;
  }

  // Copies to `host` the items that fill(memory) writes on the device.
  template <typename T, typename Fill>
  void IntoHost(T* host, int64_t count, Fill fill) {
    T* const items = Scratch<T>(count);
    fill(items);
    runtime::Download(stream_, host, items, count * sizeof(T));
    ++activity.copies, ++activity.waits;
  }

  void Synchronize() {
    runtime::Synchronize(stream_);
    ++activity.waits;
  }

  template <typename Kernel, typename... Arguments>
  void LaunchBlocks(Kernel kernel, int blocks, int shared_floats, Arguments... arguments) {
    if (!blocks) return;
    FlushUploads();
    runtime::Launch(stream_, kernel, blocks, shared_floats, arguments...);
    ++activity.launches;
  }

  template <typename Kernel, typename Job, typename... Arguments>
  void Launch(Kernel kernel, Grid<Job> grid, Arguments... arguments) {
    LaunchBlocks(kernel, grid.blocks, 0, grid, arguments...);
  }

  // For a kernel whose first parameter is a number of items, and that uses Team::OfOne.
  template <typename Kernel, typename... Arguments>
  void LaunchOver(Kernel kernel, int64_t items, Arguments... arguments) {
    LaunchBlocks(kernel, Spread::Threads(items).blocks(), 0, items, arguments...);
  }

  template <typename T>
  T* FillBytes(T* items, int byte, int64_t count) {
    if (!count) return items;
    runtime::Fill(stream_, items, byte, count * sizeof(T));
    ++activity.launches;
    return items;
  }

  void InclusiveSum(uint32_t* numbers, int64_t count) {
    if (!count) return;
    size_t bytes = 0;
    runtime::InclusiveSum(stream_, nullptr, bytes, numbers, int(count));
    runtime::InclusiveSum(stream_, Scratch<char>(bytes), bytes, numbers, int(count));
    ++activity.launches;
  }

 private:
  friend class Sorter;

  template <typename T>
  void Stage(const std::vector<T>& items) {
    const size_t start = staged_.size(), bytes = items.size() * sizeof(T);
    staged_.resize(start + DivideUp(bytes, sizeof(uint64_t)));
    std::memcpy(&staged_[start], items.data(), bytes);
  }

  // Fetches the staged uploads. Unlike a memcpy, a kernel takes one call of the driver for any number of arrays, and
  // does not queue behind the copies of batches.
  void FlushUploads() {
    if (pieces_.empty()) return;
    const size_t first_piece = staged_.size();
    Stage(pieces_);
    runtime::WithPinnedCopy(stream_, staged_, [&](const uint64_t* words) {
      runtime::Launch(stream_, FetchUploads, int(pieces_.size()), 0,
                      reinterpret_cast<const UploadPiece*>(words + first_piece), words);
    });
    ++activity.launches;
    staged_.clear();
    pieces_.clear();
  }

  void* stream_;
  Allocator allocator_;
  std::vector<Buffer> scratch_;
  std::vector<uint64_t> staged_;
  std::vector<UploadPiece> pieces_;
};

template <typename Job>
Grid<Job> GridOf(Stream& stream, const Job& job, Spread spread) {
  JobList<Job> jobs;
  jobs.Add(job, spread);
  return stream.Upload(jobs);
}

struct Pairs {
  uint32_t* keys;
  uint64_t* values;
};

// A stable radix sort of pairs whose keys are below `limit`, on only the bits that those use.
class Sorter {
 public:
  Sorter(Stream& stream, int64_t count, int64_t limit)
      : stream_(stream.stream_),
        count_(int(count)),
        keys_{stream.Scratch<uint32_t>(count), stream.Scratch<uint32_t>(count)},
        values_{stream.Scratch<uint64_t>(count), stream.Scratch<uint64_t>(count)} {
    while ((int64_t{1} << bits_) < limit) ++bits_;
    if (count) runtime::Sort(stream_, nullptr, bytes_, keys_, values_, count_, bits_);
    scratch_ = stream.Scratch<char>(bytes_);
  }

  // Where to write the pairs. Sorting spoils them.
  Pairs input() const { return {keys_[0], values_[0]}; }

  Pairs Sort() const {
    if (!count_) return input();
    size_t bytes = bytes_;
    const int result = runtime::Sort(stream_, scratch_, bytes, keys_, values_, count_, bits_);
    ++activity.launches;
    return {keys_[result], values_[result]};
  }

 private:
  void* stream_;
  int count_, bits_ = 1;
  uint32_t* const keys_[2];
  uint64_t* const values_[2];
  size_t bytes_ = 0;
  char* scratch_;
};

// The sum of the numbers before `place`, given their inclusive sums.
DD_DEVICE uint32_t SumBefore(const uint32_t* sums, int64_t place) { return place ? sums[place - 1] : 0; }

}  // namespace densedemo
