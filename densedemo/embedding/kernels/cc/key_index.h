// A hash table that numbers int64 keys in the order of their first appearance.
#pragma once

#include <cstdint>
#include <vector>

#include "parallel.h"

namespace densedemo {

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15ull;

// The same as densedemo.hashing.mix.
inline uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return x ^ (x >> 31);
}

// Linear probing, at most half full. A free slot has no number, so no key value is reserved.
class KeyIndex {
 public:
  explicit KeyIndex(int64_t expected = 0) {
    size_t slots = 16;
    while (slots < 2 * size_t(expected)) slots *= 2;
    Rebuild(slots);
  }

  int64_t size() const { return keys_.size(); }
  const std::vector<int64_t>& keys() const { return keys_; }
  void Prefetch(int64_t key) const { __builtin_prefetch(&slots_[Mix(key) & mask_]); }

  // The key's number, or -1.
  int32_t Find(int64_t key) const { return slots_[Probe(key)].number; }

  int32_t Insert(int64_t key) {
    Slot& slot = slots_[Probe(key)];
    if (slot.number >= 0) return slot.number;
    const int32_t number = keys_.size();
    slot = {key, number};
    keys_.push_back(key);
    if (2 * keys_.size() > slots_.size()) Rebuild(2 * slots_.size());
    return number;
  }

  void InsertAll(const int64_t* keys, int64_t count, int32_t* numbers) {
    for (int64_t i = 0; i < count; ++i) {
      if (i + kAhead < count) Prefetch(keys[i + kAhead]);
      numbers[i] = Insert(keys[i]);
    }
  }

 private:
  struct __attribute__((packed)) Slot {
    int64_t key;
    int32_t number;
  };

  size_t Probe(int64_t key) const {
    size_t at = Mix(key) & mask_;
    while (slots_[at].number >= 0 && slots_[at].key != key) at = (at + 1) & mask_;
    return at;
  }

  void Rebuild(size_t slots) {
    slots_ = std::vector<Slot>();  // freed first: the keys alone are enough to rebuild from
    slots_.assign(slots, Slot{0, -1});
    mask_ = slots - 1;
    for (size_t i = 0; i < keys_.size(); ++i) {
      if (i + kAhead < keys_.size()) Prefetch(keys_[i + kAhead]);
      slots_[Probe(keys_[i])] = {keys_[i], int32_t(i)};
    }
  }

  std::vector<Slot> slots_;
  std::vector<int64_t> keys_;
  size_t mask_ = 0;
};

}  // namespace densedemo
