// The native core: C++ on the CPU's threads.
#include "arrays.h"
#include "dense.h"
#include "executor.h"
#include "pairwise_dots.h"
#include "reduce_gradients.h"
#include "route.h"
#include "update.h"

namespace densedemo {

constexpr bool kOnGpu = false;

}  // namespace densedemo

// Last, as they call all of the above.
#include "../common/exports.h"
#include "backing.h"
