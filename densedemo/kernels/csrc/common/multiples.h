// Rounds sizes up to whole tiles, sectors or pages.
#pragma once

#include <cstdint>

namespace densedemo {

constexpr int64_t RoundUp(int64_t count, int64_t multiple) { return (count + multiple - 1) / multiple * multiple; }

}  // namespace densedemo
