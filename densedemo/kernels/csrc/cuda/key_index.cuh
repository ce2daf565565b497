// A hash table on the device, from int64 keys to row numbers.
//
// A slot is one word: the upper half of the key's hash, and the row. The key itself is kept with its
// row. So one compare-and-swap inserts a key, no key value is reserved, and a slot alone says where it
// belongs in a larger table. Probing is linear, and the table is at most half full.
#pragma once

#include "../common/hashing.h"
#include "row_store.cuh"

namespace densedemo {

using Slot = unsigned long long;  // what atomicCAS takes

DD_DEVICE uint32_t HashOf(int64_t key) { return uint32_t(Mix(uint64_t(key)) >> 32); }

// Where the search for a hash starts, among at most 2^32 slots.
DD_DEVICE int64_t HomeOf(uint32_t hash, int64_t slots) { return int64_t(hash * uint64_t(slots) >> 32); }

struct IndexView {
  // Rows are below 2^31, so these two are no key's.
  static constexpr Slot kEmpty = ~Slot{0}, kErased = kEmpty - 1;
  DD_DEVICE static bool IsTaken(Slot slot) { return slot < kErased; }
  DD_DEVICE static Slot SlotOf(int64_t key, int64_t row) { return Slot{HashOf(key)} << 32 | Slot(row); }

  DD_DEVICE int64_t Find(int64_t key) const { return Search(key).row; }

  // Inserts a key that is not in the index, and that no other thread inserts.
  DD_DEVICE void Insert(Slot slot) const {
    for (int64_t at = HomeOf(uint32_t(slot >> 32), size);; at = Next(at)) {
      const Slot held = LoadRelaxed(slots + at);
      if (!IsTaken(held) && atomicCAS(slots + at, held, slot) == held) return;
    }
  }

  // Removes a key. Of several threads that erase it, one gets its row and the others kNoRow.
  DD_DEVICE int64_t Erase(int64_t key) const {
    const Match match = Search(key);
    if (match.row == kNoRow) return kNoRow;
    const Slot slot = SlotOf(key, match.row);
    return atomicCAS(slots + match.at, slot, kErased) == slot ? match.row : kNoRow;
  }

  // Points a key to another row. It reads no row's key, so other threads may be moving those.
  DD_DEVICE void Renumber(int64_t key, int64_t from, int64_t to) const {
    int64_t at = HomeOf(HashOf(key), size);
    while (LoadRelaxed(slots + at) != SlotOf(key, from)) at = Next(at);
    StoreRelaxed(slots + at, SlotOf(key, to));
  }

  Slot* slots;
  int64_t size;
  ArrayView keys;  // by row

 private:
  struct Match {
    int64_t row, at;
  };

  DD_DEVICE int64_t Next(int64_t at) const { return at + 1 == size ? 0 : at + 1; }

  DD_DEVICE Match Search(int64_t key) const {
    if (!size) return {kNoRow, 0};
    const uint32_t hash = HashOf(key);
    for (int64_t at = HomeOf(hash, size);; at = Next(at)) {
      const Slot slot = LoadRelaxed(slots + at);
      if (slot == kEmpty) return {kNoRow, at};
      const uint32_t row = uint32_t(slot);
      if (IsTaken(slot) && slot >> 32 == hash && *keys.Row<int64_t>(row) == key) return {row, at};
    }
  }
};

struct Rehash {
  IndexView from, to;
};

DD_KERNEL EmptySlots(Grid<Rehash> grid) {
  const auto [job, team] = grid.Mine();
  for (int64_t i = team.first; i < job.to.size; i += team.stride) job.to.slots[i] = IndexView::kEmpty;
}

DD_KERNEL MoveSlots(Grid<Rehash> grid) {
  const auto [job, team] = grid.Mine();
  for (int64_t i = team.first; i < job.from.size; i += team.stride) {
    if (IndexView::IsTaken(job.from.slots[i])) job.to.Insert(job.from.slots[i]);
  }
}

struct KeyIndex {
  // Allocates an index of three slots for each row, not yet emptied. If there is no room, it has no slots.
  static KeyIndex TryFor(Stream& stream, int64_t rows) {
    const int64_t size = Min(3 * rows + 64, int64_t{1} << 32);
    Buffer slots = stream.TryAllocate(size * sizeof(Slot));
    return slots ? KeyIndex{std::move(slots), size, 0} : KeyIndex{};
  }

  int64_t capacity() const { return size / 2 - erased_bound; }
  IndexView View(ArrayView keys) const { return {reinterpret_cast<Slot*>(slots.get()), size, keys}; }

  Buffer slots;
  int64_t size = 0;
  int64_t erased_bound = 0;  // slots that erased keys may still take up
};

}  // namespace densedemo
