// Decides which rows a cache holds, and in which slots. It moves no row itself.
#pragma once

#include <algorithm>

#include "backing.h"

namespace densedemo {

// The bytes of one cache, which tables share. Each takes slots as it meets new rows, until none are left. So each comes
// to hold the rows of about as many steps as any other.
struct Budget {
  int64_t limit, used = 0;
  int64_t needed = 0;  // for the rows of each table's latest batch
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
  ~Slots() { budget_.used -= size() * slot_bytes_, budget_.needed -= needed_ * slot_bytes_; }

  int64_t size() const { return slots_.size(); }
  int64_t Find(RowId id) const { return size_t(id) < slot_of_.size() ? slot_of_[id] : kNowhere; }

  // Spares a row at the hand's next turn. Returns whether it is here.
  bool Touch(RowId id) {
    const int64_t slot = Find(id);
    return slot != kNowhere && (slots_[slot].is_recent = true);
  }

  // Names the rows that must be here after the next Admit, and returns those that are missing. Ids may repeat.
  const RowIds& Want(const RowIds& ids) {
    for (const int32_t slot : pinned_) slots_[slot].is_pinned = false;
    pinned_.clear(), missing_.clear();
    for (const RowId id : ids) {
      if (id == kNoId) continue;
      Touch(id) ? Pin(slot_of_[id]) : missing_.push_back(id);
    }
    std::sort(missing_.begin(), missing_.end());
    missing_.erase(std::unique(missing_.begin(), missing_.end()), missing_.end());
    const int64_t needed = pinned_.size() + missing_.size();
    budget_.needed += (needed - needed_) * slot_bytes_, needed_ = needed;
    return missing_;
  }

  // Gives the missing rows slots. A table that needs more than is left takes them all the same, and the others give
  // theirs up at their own next call.
  Moves Admit(bool may_grow) {
    const int64_t lacking = std::max<int64_t>(int64_t(missing_.size()) - int64_t(free_.size()), 0);
    const int64_t spare = budget_.limit - budget_.used;
    const int64_t affordable = spare / slot_bytes_ - (spare % slot_bytes_ < 0);
    Moves moves;
    Resize(std::max(needed_, size() + std::min(may_grow ? lacking : 0, affordable)), moves);
    for (const RowId id : missing_) {
      if (free_.empty()) Evict(NextVictim(), moves);
      const int32_t slot = free_.back();
      free_.pop_back();
      if (size_t(id) >= slot_of_.size()) slot_of_.resize(size_t(id) + 1, kNowhere);
      slots_[slot_of_[id] = slot] = {id, false, true, false};
      Pin(slot);
      moves.admitted.Add(id, slot);
    }
    return moves;
  }

  // Notes that a slot differs from its row's record, or that the row has none.
  void MarkDirty(int64_t slot) { slots_[slot].is_dirty = true; }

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
    budget_.used += (slots - before) * slot_bytes_;
  }

  Budget& budget_;
  const int64_t slot_bytes_;
  std::vector<Slot> slots_;
  std::vector<int32_t> slot_of_, free_, pinned_;
  RowIds missing_;
  int64_t needed_ = 0, hand_ = -1;
};

}  // namespace densedemo
