// Runs a CUDA kernel on the host, one block at a time, with a fibre for each thread that has to wait.
//
// Blocks and threads start in another order at every launch, so that a result which depends on their
// order differs between runs. ThreadSanitizer is told that each CUDA thread is a thread of its own,
// ordered only by __syncthreads and by the launch's start and end.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <new>
#include <vector>

#include "../../common/hashing.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define DD_IF_TSAN(...) __VA_ARGS__
#else
#define DD_IF_TSAN(...)
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#define DD_IF_ASAN(...) __VA_ARGS__
#else
#define DD_IF_ASAN(...)
#endif
// The scheduler's own bookkeeping is shared by all fibres, and is no race.
#define DD_UNWATCHED __attribute__((no_sanitize("thread")))

namespace densedemo {

constexpr int kBlock = 256;  // threads

// The scheduler of the fibres. It runs one launch at a time, so the caller must hold a lock.
class Fibres {
 public:
  static Fibres& Get() { return instance_; }

  DD_UNWATCHED unsigned thread() const { return current_->thread; }
  DD_UNWATCHED unsigned block() const { return block_; }
  DD_UNWATCHED unsigned blocks() const { return blocks_; }
  DD_UNWATCHED float* shared() const { return shared_; }

  // `shared` has each block's shared memory.
  DD_UNWATCHED void Run(void (*kernel)(void*), void* arguments, unsigned blocks, float* const* shared) {
    kernel_ = kernel, arguments_ = arguments, blocks_ = blocks;
    order_ = Mix(++launches_);
    DD_IF_TSAN(scheduler_.sanitizer = __tsan_get_current_fiber(); __tsan_release(&launch_start_));
    for (unsigned i = 0; i < blocks; ++i) {
      block_ = order_ >> 63 ? i : blocks - 1 - i;
      shared_ = shared[block_];
      RunBlock(fibres_[i % kBanks]);
    }
    DD_IF_TSAN(__tsan_acquire(&launch_end_));
  }

  DD_UNWATCHED void Barrier() {
    DD_IF_TSAN(char* const tag = &barrier_tags_[block_ % kBanks][barriers_ % 2]; __tsan_release(tag));
    if (++at_barrier_ < kBlock) {
      Suspend(State::kAtBarrier);
    } else {
      at_barrier_ = 0, ++barriers_;
      for (int i = 0; i < kBlock; ++i) bank_[i].state = State::kReady;
    }
    DD_IF_TSAN(__tsan_acquire(tag));
  }

  // The value that lane `source` offers. It orders no memory, as on a GPU.
  DD_UNWATCHED float Shuffle(unsigned mask, float value, unsigned source) {
    Fibre* const self = current_;
    const unsigned warp = self->thread / 32, lane = self->thread % 32;
    if (!(mask >> lane & mask >> source & 1)) Fail("a shuffle involves a lane outside its mask");
    self->mask = mask, self->offered = value, self->source = source;
    Fibre** const lanes = by_thread_ + 32 * warp;
    lanes[lane] = self;
    shuffling_[warp] |= 1u << lane;
    if ((shuffling_[warp] & mask) != mask) {
      Suspend(State::kInShuffle);
      return self->received;
    }
    shuffling_[warp] &= ~mask;
    for (unsigned i = 0; i < 32; ++i) {
      if (!(mask >> i & 1)) continue;
      if (lanes[i]->mask != mask) Fail("the lanes of a shuffle give different masks");
      lanes[i]->received = lanes[lanes[i]->source]->offered;
      lanes[i]->state = State::kReady;
    }
    return self->received;
  }

 private:
  enum class State { kIdle, kReady, kAtBarrier, kInShuffle };
  struct Fibre {
    ucontext_t context;
    const void* stack;
    size_t stack_bytes;
    void* sanitizer;
    State state;
    unsigned thread, mask, source;
    float offered, received;
  };

  static constexpr size_t kStackBytes = 128 << 10;
  // Neighbouring blocks take different fibres, so that a race between their equal threads shows.
  static constexpr int kBanks = 2;
  // ThreadSanitizer needs a fibre for each thread. Without it a fibre goes on to the next thread, which saves most
  // switches.
  static constexpr bool kFibreForEachThread = false DD_IF_TSAN(|| true);

  [[noreturn]] static void Fail(const char* fault) {
    std::fprintf(stderr, "densedemo's CUDA emulator: %s\n", fault);
    std::abort();
  }

  DD_UNWATCHED void RunBlock(Fibre* bank) {
    bank_ = bank;
    started_ = ended_ = 0;
    int used = 0;
    while (started_ < kBlock) Resume(bank[used++]);
    while (ended_ < kBlock) {
      bool moved = false;
      for (int i = 0; i < used; ++i) {
        if (bank[i].state != State::kReady) continue;
        moved = true;
        Resume(bank[i]);
      }
      if (!moved) Fail("not all threads reach a barrier or shuffle");
    }
  }

  DD_UNWATCHED static void Work() {
    Fibres& self = instance_;
    DD_IF_ASAN(__sanitizer_finish_switch_fiber(nullptr, &self.scheduler_.stack, &self.scheduler_.stack_bytes));
    for (;;) {
      // An odd stride visits every thread once.
      self.current_->thread = unsigned((self.order_ >> 8) + self.started_++ * (self.order_ | 1)) % kBlock;
      DD_IF_TSAN(__tsan_acquire(&self.launch_start_));
      self.kernel_(self.arguments_);
      DD_IF_TSAN(__tsan_release(&self.launch_end_));
      ++self.ended_;
      if (kFibreForEachThread || self.started_ == kBlock) self.Suspend(State::kIdle);
    }
  }

  DD_UNWATCHED __attribute__((noinline)) static void Create(Fibre& fibre) {
    void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) Fail("there is no memory for a fibre");
    fibre.stack = stack, fibre.stack_bytes = kStackBytes;
    getcontext(&fibre.context);
    fibre.context.uc_stack = {const_cast<void*>(fibre.stack), 0, kStackBytes};
    makecontext(&fibre.context, Work, 0);
    // AddressSanitizer would wipe what it knows of this stack at every switch.
    DD_IF_ASAN(fibre.context.uc_stack = {});
    DD_IF_TSAN(fibre.sanitizer = __tsan_create_fiber(0));
  }

  DD_UNWATCHED void Resume(Fibre& fibre) {
    if (!fibre.stack) Create(fibre);
    current_ = &fibre;
    Switch(scheduler_, fibre);
  }

  DD_UNWATCHED void Suspend(State state) {
    current_->state = state;
    Switch(*current_, scheduler_);
  }

  DD_UNWATCHED __attribute__((noinline)) void Switch(Fibre& from, Fibre& to) {
    DD_IF_ASAN(void* saved; __sanitizer_start_switch_fiber(&saved, to.stack, to.stack_bytes));
    DD_IF_TSAN(__tsan_switch_to_fiber(to.sanitizer, __tsan_switch_to_fiber_no_sync));
    swapcontext(&from.context, &to.context);
    DD_IF_ASAN(const bool back = &from == &scheduler_;  // the scheduler's stack is that of whichever thread calls
               __sanitizer_finish_switch_fiber(saved, back ? nullptr : &scheduler_.stack,
                                               back ? nullptr : &scheduler_.stack_bytes));
  }

  static Fibres instance_;
  Fibre scheduler_, fibres_[kBanks][kBlock];
  Fibre *bank_, *current_, *by_thread_[kBlock];
  void (*kernel_)(void*);
  void* arguments_;
  float* shared_;
  uint64_t launches_, order_;
  unsigned block_, blocks_, shuffling_[kBlock / 32], barriers_;
  int started_, ended_, at_barrier_;
  DD_IF_TSAN(char launch_start_, launch_end_, barrier_tags_[kBanks][2];)
};

inline Fibres Fibres::instance_;

}  // namespace densedemo
