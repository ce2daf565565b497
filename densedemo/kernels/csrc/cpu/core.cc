// The native core: C++ on the CPU's threads.
#include "arrays.h"
#include "collapse.h"
#include "dense.h"
#include "pair_dots.h"
#include "route.h"
#include "shared/executor.h"
#include "update.h"

namespace densedemo {

constexpr bool kOnGpu = false;

}  // namespace densedemo

#include "../common/exports.h"
