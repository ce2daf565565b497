// An allocator for the host's arrays that have an entry for each row.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>

namespace densedemo {

// Large blocks that last get pages of their own, which go back to the system when they are freed.
template <typename T>
struct BlockAllocator {
  using value_type = T;
  using propagate_on_container_move_assignment = std::true_type;

  T* allocate(size_t count) const {
    if (!IsMapped(count)) return std::allocator<T>().allocate(count);
    void* block = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) throw std::bad_alloc();
    if (count * sizeof(T) >= huge_from) madvise(block, count * sizeof(T), MADV_HUGEPAGE);
    return static_cast<T*>(block);
  }
  void deallocate(T* block, size_t count) const {
    IsMapped(count) ? void(munmap(block, count * sizeof(T))) : std::allocator<T>().deallocate(block, count);
  }
  bool IsMapped(size_t count) const { return lasts && count * sizeof(T) >= 1 << 20; }
  bool operator==(const BlockAllocator& other) const { return lasts == other.lasts; }
  bool operator!=(const BlockAllocator& other) const { return lasts != other.lasts; }

  bool lasts = true;
  size_t huge_from = 0;  // the bytes from which a block gets huge pages
};

}  // namespace densedemo
