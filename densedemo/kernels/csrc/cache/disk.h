// Reads and writes scratch files, past the page cache and on a thread of its own.
#pragma once

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "../common/errors.h"
#include "../common/multiples.h"

namespace densedemo {

constexpr int64_t kDiskBlock = 4096;  // Any disk takes direct reads and writes that are aligned to this.

// Returns the least that a direct read of this file may take.
inline int64_t SectorOf([[maybe_unused]] int file) {
#ifdef STATX_DIOALIGN
  struct statx facts = {};
  if (!statx(file, "", AT_EMPTY_PATH, STATX_DIOALIGN, &facts) && facts.stx_dio_offset_align) {
    return std::min<int64_t>(std::max(facts.stx_dio_offset_align, facts.stx_dio_mem_align), kDiskBlock);
  }
#endif
  return kDiskBlock;
}

// It aligns the memory itself, since glibc does not reuse what aligned_alloc has given for the next such request.
inline std::shared_ptr<char> NewBlocks(int64_t bytes) {
  const std::shared_ptr<char[]> memory(new char[bytes + kDiskBlock]);
  return {memory, reinterpret_cast<char*>(RoundUp(reinterpret_cast<intptr_t>(memory.get()), kDiskBlock))};
}

// Runs jobs one after another, so a read never overtakes a write. Once a job has failed, all later ones fail alike.
class Disk {
 public:
  using Done = std::shared_future<void>;

  explicit Disk(std::string folder) : folder_(std::move(folder)) {
    if (syscall(SYS_io_setup, kInFlight, &context_)) Fail("Linux refuses asynchronous reads", errno);
    thread_ = std::thread([this] { RunJobs(); });
  }

  ~Disk() {
    Enqueue({});
    thread_.join();
    syscall(SYS_io_destroy, context_);
  }

  // Returns a file that has no name. So no other job can open it, and it is gone however this one ends.
  int NewFile() const {
    std::string path = folder_ + "/.densedemo-XXXXXX";
    const int file = mkostemp(path.data(), O_CLOEXEC);
    if (file < 0) Fail("no file can be made there", errno);
    unlink(path.c_str());
    if (fcntl(file, F_SETFL, O_DIRECT)) close(file), Fail("its file system has no direct I/O", EINVAL);
    return file;
  }

  template <typename Job>
  Done Queue(Job job) {
    std::packaged_task<void()> task([this, job] {
      if (failure_) std::rethrow_exception(failure_);
      try {
        job();
      } catch (...) {
        failure_ = std::current_exception();
        throw;
      }
    });
    const Done done = task.get_future().share();
    Enqueue(std::move(task));
    return done;
  }

  // Waits for all jobs so far, whether or not they fail.
  void Drain() {
    Queue([] {}).wait();
  }

  // The rest is for jobs. The first two take whole blocks.
  void Write(int file, int64_t offset, const char* from, int64_t bytes) const {
    for (int64_t done = 0, count; done < bytes; done += count) {
      if ((count = pwrite(file, from + done, bytes - done, offset + done)) <= 0) Fail("a write failed", errno);
    }
  }

  void Read(int file, int64_t offset, char* to, int64_t bytes) const {
    const int64_t count = pread(file, to, bytes, offset);
    if (count != bytes) Fail("a read failed", count < 0 ? errno : EIO);
  }

  // Reads `bytes` from each of these ascending offsets into `to`, end to end. Returns the bytes that the disk gave.
  int64_t Gather(int file, const std::vector<int64_t>& offsets, int64_t bytes, char* to) {
    const int64_t room = std::max(2 * kInFlight * kDiskBlock, RoundUp(bytes, kDiskBlock) + kDiskBlock);
    if (room > buffer_bytes_) buffer_ = NewBlocks(buffer_bytes_ = room);
    const int64_t sector = SectorOf(file);
    int64_t total = 0;
    for (size_t next = 0; next < offsets.size();) {
      std::vector<iocb> reads;
      std::vector<const char*> places;
      int64_t filled = 0, end = -1;  // of the buffer, and of the last read
      for (; next < offsets.size() && reads.size() < kInFlight; ++next) {
        const int64_t first = offsets[next] / sector * sector, last = RoundUp(offsets[next] + bytes, sector);
        const int64_t more = last - std::max(first, end);
        if (filled + more > room) break;
        if (first > end) reads.push_back(ReadOf(file, first, buffer_.get() + filled));
        reads.back().aio_nbytes += more, filled += more, end = last;
        places.push_back(buffer_.get() + filled - (last - offsets[next]));
      }
      ReadAll(reads);
      for (const char* place : places) std::memcpy(to, place, bytes), to += bytes;
      total += filled;
    }
    return total;
  }

  [[noreturn]] void Fail(const std::string& what, int error) const {
    throw Error(Status::kCacheFailed, "cannot keep rows in " + folder_ + ": " + what + " (" + std::strerror(error) +
                                          "). Give --table_dir a sound local disk with room; `densedemo plan` says "
                                          "how much.");
  }

 private:
  static constexpr int64_t kInFlight = 256;

  static iocb ReadOf(int file, int64_t offset, char* to) {
    iocb read{};
    read.aio_lio_opcode = IOCB_CMD_PREAD, read.aio_fildes = file, read.aio_offset = offset;
    read.aio_buf = reinterpret_cast<uintptr_t>(to);
    return read;
  }

  void ReadAll(std::vector<iocb>& reads) const {
    std::vector<iocb*> list;
    for (iocb& read : reads) read.aio_data = read.aio_nbytes, list.push_back(&read);
    std::vector<io_event> events(reads.size());
    for (int64_t sent = 0, done = 0, count = reads.size(); done < count;) {
      int64_t& progress = sent < count ? sent : done;
      const int64_t more = sent < count
                               ? syscall(SYS_io_submit, context_, count - sent, &list[sent])
                               : syscall(SYS_io_getevents, context_, count - done, count - done, &events[done], 0L);
      if (more < 0 && errno != EINTR) Fail("a read failed", errno);
      progress += std::max<int64_t>(more, 0);
    }
    for (const io_event& event : events) {
      if (event.res != int64_t(event.data)) Fail("a read failed", event.res < 0 ? int(-event.res) : EIO);
    }
  }

  // An empty task ends the thread.
  void Enqueue(std::packaged_task<void()> task) {
    const std::lock_guard<std::mutex> lock(mutex_);
    jobs_.push_back(std::move(task));
    has_jobs_.notify_one();
  }

  void RunJobs() {
    for (;;) {
      std::unique_lock<std::mutex> lock(mutex_);
      has_jobs_.wait(lock, [&] { return !jobs_.empty(); });
      std::packaged_task<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      if (!job.valid()) return;
      job();
    }
  }

  const std::string folder_;
  aio_context_t context_ = 0;
  std::mutex mutex_;
  std::condition_variable has_jobs_;
  std::deque<std::packaged_task<void()>> jobs_;
  std::thread thread_;
  // Only the thread uses these.
  std::exception_ptr failure_;
  std::shared_ptr<char> buffer_;
  int64_t buffer_bytes_ = 0;
};

}  // namespace densedemo
