// A hash table that numbers int64 keys from 0, in the order of their first appearance.
#pragma once

#include <new>
#include <vector>

#include "../common/block_allocator.h"
#include "../common/hashing.h"
#include "rows.h"

namespace densedemo {

// Linear probing. A free slot has no number, so no key value is reserved.
class KeyIndex {
 public:
  using Keys = std::vector<int64_t, BlockAllocator<int64_t>>;

  // An index for one batch's keys. It is at most half full, for speed.
  explicit KeyIndex(int64_t expected) : slots_(BlockAllocator<Slot>{false}), keys_(BlockAllocator<int64_t>{false}) {
    size_t slots = 16;
    while (slots < 2 * size_t(expected)) slots *= 2;
    Rebuild(slots);
  }

  // An index for a shard's keys. Once it is large it is 54% to 75% full, to save memory.
  KeyIndex() : slots_(BlockAllocator<Slot>{true}), keys_(BlockAllocator<int64_t>{true}) { Rebuild(16); }

  int64_t size() const { return keys_.size(); }
  const Keys& keys() const { return keys_; }
  __attribute__((always_inline)) void Prefetch(int64_t key) const { __builtin_prefetch(&slots_[Home(key)]); }

  // For a cache's slots, which are never searched: their keys are written in place, and not entered.
  void ResizeKeys(int64_t count) {
    keys_.resize(count);
    if (!count) keys_.shrink_to_fit();
  }

  // Returns the key's number, or -1.
  int32_t Find(int64_t key) const { return slots_[Probe(key)].number; }

  int32_t Insert(int64_t key) {
    Slot& slot = slots_[Probe(key)];
    if (slot.number >= 0) return slot.number;
    const int32_t number = int32_t(keys_.size());
    keys_.push_back(key);
    slot = {key, number};
    if (keys_.size() > most_) Grow();
    return number;
  }

  void InsertAll(const int64_t* keys, int64_t count, int32_t* numbers) {
    for (int64_t i = 0; i < count; ++i) {
      if (i + kAhead < count) Prefetch(keys[i + kAhead]);
      numbers[i] = Insert(keys[i]);
    }
  }

  // Removes a key and returns its number, which the last key takes over. Returns -1 if the key is not there.
  int32_t Erase(int64_t key) {
    size_t gap = Probe(key);
    const int32_t number = slots_[gap].number;
    if (number < 0) return number;
    slots_[Probe(keys_.back())].number = number;
    keys_[number] = keys_.back();
    keys_.pop_back();
    // Keys that had probed past the gap move back into it.
    for (size_t at = Next(gap); slots_[at].number >= 0; at = Next(at)) {
      if (Distance(Home(slots_[at].key), at) < Distance(gap, at)) continue;
      slots_[gap] = slots_[at];
      gap = at;
    }
    slots_[gap].number = -1;
    return number;
  }

 private:
  struct __attribute__((packed)) Slot {
    int64_t key;
    int32_t number;
  };

  size_t Home(int64_t key) const { return size_t(__uint128_t{Mix(key)} * size_ >> 64); }
  size_t Next(size_t at) const { return at + 1 == size_ ? 0 : at + 1; }
  size_t Distance(size_t from, size_t to) const { return to >= from ? to - from : to + size_ - from; }
  bool IsCompact(size_t slots) const { return slots_.get_allocator().lasts && slots >= 1 << 20; }

  size_t Probe(int64_t key) const {
    size_t at = Home(key);
    while (slots_[at].number >= 0 && slots_[at].key != key) at = Next(at);
    return at;
  }

  void Grow() {
    const size_t slots = slots_.size();
    try {
      Rebuild(IsCompact(slots) ? slots * 7 / 5 : 2 * slots);
    } catch (const std::bad_alloc&) {
      Rebuild(slots);
      throw;
    }
  }

  void Rebuild(size_t slots) {
    slots_ = decltype(slots_)(slots_.get_allocator());  // freed first: the keys alone are enough to rebuild from
    slots_.assign(slots, Slot{0, -1});
    size_ = slots, most_ = IsCompact(slots) ? slots * 3 / 4 : slots / 2;
    for (size_t i = 0; i < keys_.size(); ++i) {
      if (i + kAhead < keys_.size()) Prefetch(keys_[i + kAhead]);
      slots_[Probe(keys_[i])] = {keys_[i], int32_t(i)};
    }
  }

  std::vector<Slot, BlockAllocator<Slot>> slots_;
  Keys keys_;
  size_t size_ = 0, most_ = 0;
};

}  // namespace densedemo
