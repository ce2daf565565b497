// Decides which rows a cache holds, and in which slots. It moves no row itself.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "backing.h"

namespace densedemo {

// The bytes of one cache, which tables share. Each takes slots as it meets new rows, until none are left. So each comes
// to hold the rows of about as many steps as any other.
struct Budget {
  int64_t limit, used = 0;
  int64_t needed = 0;   // for the rows of each table's latest batch
  int64_t trained = 0;  // the same for its latest batch of training
};

// Rows with their slots.
struct Placed {
  void Add(RowId id, int64_t slot) { ids.push_back(id), slots.push_back(slot); }

  RowIds ids;
  std::vector<int64_t> slots;
};

struct Moves {
  Placed written_back, admitted;
};

// One table's slots. The rows that go are those that the hand of a clock finds unused since its last turn.
class Slots {
 public:
  Slots(Budget& budget, int64_t row_bytes) : budget_(budget), slot_bytes_(row_bytes + sizeof(Slot)) {}
  Slots(const Slots&) = delete;
  ~Slots() {
    budget_.used -= size() * slot_bytes_;
    budget_.needed -= needed_ * slot_bytes_, budget_.trained -= trained_ * slot_bytes_;
  }

  int64_t size() const { return slots_.size(); }
  int64_t Find(RowId id) const { return size_t(id) < slot_of_.size() ? slot_of_[id] : kNowhere; }

  // Spares these rows at the hand's next turn, and returns those that are missing, each once. Ids may repeat.
  RowIds Touch(const RowIds& ids) {
    return Visit(ids, [](int32_t) {});
  }

  // Does the same, and names the rows that must be here after the next Admit.
  const RowIds& Want(const RowIds& ids) {
    for (const int32_t slot : pinned_) slots_[slot].is_pinned = false;
    pinned_.clear();
    return missing_ = Visit(ids, [&](int32_t slot) { Pin(slot); });
  }

  // Tells the budget how many rows Want has named. Tables share the budget, so they must not call this or Claim side
  // by side.
  void StateNeed(bool trains) {
    const int64_t needed = pinned_.size() + missing_.size();
    budget_.needed += (needed - std::exchange(needed_, needed)) * slot_bytes_;
    if (trains) budget_.trained += (needed - std::exchange(trained_, needed)) * slot_bytes_;
  }

  // Returns the number of slots for Admit. A table that needs more than is left takes them all the same. All tables
  // then repay that over their next calls, each by its share of the slots that no batch needs.
  int64_t Claim(bool may_grow) {
    const int64_t lacking = std::max<int64_t>(int64_t(missing_.size()) - int64_t(free_.size()), 0);
    const int64_t spare = budget_.limit - budget_.used;
    int64_t change = std::min(may_grow ? lacking : 0, spare / slot_bytes_);
    if (spare < 0) {
      const double share = double(-spare) / double(std::max(budget_.used - budget_.needed, -spare));
      change = -int64_t(std::ceil(share * double(size() - needed_)));
    }
    const int64_t slots = std::max(needed_, size() + change);
    budget_.used += (slots - size()) * slot_bytes_;
    return slots;
  }

  // Gives the missing rows slots.
  Moves Admit(int64_t claimed) {
    Moves moves;
    Resize(claimed, moves);
    for (const RowId id : missing_) {
      if (free_.empty()) Evict(NextVictim(), moves);
      const int32_t slot = free_.back();
      free_.pop_back();
      if (size_t(id) >= slot_of_.size()) slot_of_.resize(size_t(id) + 1, kNowhere);
      slots_[slot_of_[id] = slot] = {id, false, true, false};
      Pin(slot);
      moves.admitted.Add(id, slot);
    }
    missing_.clear();
    return moves;
  }

  // Notes that a slot differs from its row's record, or that the row has none.
  void MarkDirty(int64_t slot) { slots_[slot].is_dirty = true; }

  void MarkWantedDirty() {
    for (const int32_t slot : pinned_) MarkDirty(slot);
  }

  // Drops a row without writing it back.
  void Forget(RowId id) {
    const int64_t slot = Find(id);
    if (slot == kNowhere) return;
    slot_of_[id] = kNowhere, slots_[slot] = {};
    free_.push_back(int32_t(slot));
  }

  static constexpr int32_t kNowhere = -1;

 private:
  struct Slot {
    RowId id = kNoId;
    bool is_pinned = false, is_recent = false, is_dirty = false;
  };

  template <typename Use>
  RowIds Visit(const RowIds& ids, Use use_slot) {
    constexpr size_t kAhead = 16;  // Both reads are at random, so each is prefetched.
    RowIds missing;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (i + 2 * kAhead < ids.size()) {
        if (size_t(ids[i + 2 * kAhead]) < slot_of_.size()) __builtin_prefetch(&slot_of_[ids[i + 2 * kAhead]]);
        if (const int64_t later = Find(ids[i + kAhead]); later != kNowhere) __builtin_prefetch(&slots_[later]);
      }
      const int64_t slot = Find(ids[i]);
      if (slot != kNowhere) slots_[slot].is_recent = true, use_slot(int32_t(slot));
      if (slot == kNowhere && ids[i] != kNoId) missing.push_back(ids[i]);
    }
    std::sort(missing.begin(), missing.end());
    missing.erase(std::unique(missing.begin(), missing.end()), missing.end());
    return missing;
  }

  void Pin(int32_t slot) {
    if (!slots_[slot].is_pinned) slots_[slot].is_pinned = true, pinned_.push_back(slot);
  }

  int64_t NextVictim() {
    for (;; slots_[hand_].is_recent = false) {
      if (++hand_ >= size()) hand_ = 0;
      if (!slots_[hand_].is_pinned && !slots_[hand_].is_recent) return hand_;
    }
  }

  void Evict(int64_t slot, Moves& moves) {
    if (slots_[slot].is_dirty) moves.written_back.Add(slots_[slot].id, slot);
    Forget(slots_[slot].id);
  }

  // A wanted row whose slot goes is evicted like any other, and then admitted again.
  void Resize(int64_t slots, Moves& moves) {
    const int64_t before = size();
    for (int64_t slot = slots; slot < before; ++slot) {
      if (slots_[slot].is_pinned) missing_.push_back(slots_[slot].id);
      Evict(slot, moves);
    }
    if (slots < before) {
      for (std::vector<int32_t>* list : {&free_, &pinned_}) {
        list->erase(std::remove_if(list->begin(), list->end(), [=](int32_t slot) { return slot >= slots; }),
                    list->end());
      }
    }
    slots_.resize(slots);
    for (int64_t slot = slots - 1; slot >= before; --slot) free_.push_back(int32_t(slot));
  }

  Budget& budget_;
  const int64_t slot_bytes_;
  LongList<Slot> slots_;
  LongList<int32_t> slot_of_;
  std::vector<int32_t> free_, pinned_;
  RowIds missing_;
  int64_t needed_ = 0, trained_ = 0, hand_ = -1;
};

}  // namespace densedemo
