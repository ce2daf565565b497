// The cores that this library's ops can run. Each is a library of its own, which build.py names.
#pragma once

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "../common/layers.h"

namespace densedemo {

// clang-format off
#define DD_CORE_FUNCTIONS(F)                                                                                      \
  F(create) F(destroy) F(reset_state) F(clear) F(reseed) F(row_count) F(read) F(find) F(write) F(erase) F(clock)  \
  F(set_clock) F(track_access) F(counters) F(histogram) F(evict) F(snapshot) F(read_snapshot) F(await_writer)     \
  F(unpack_keys) F(route) F(expand) F(reduce_gradients) F(densify) F(lookup) F(insert_missing) F(update)          \
  F(all_finite) F(bag_factors) F(narrow) F(widen) F(copy) F(check_step) F(step_dense) F(pairwise_dots)            \
  F(pairwise_dots_gradient) F(take_update_sums) F(prefetch) F(check_cache) F(take_cache_counts) F(on_gpu) F(last_error)
// clang-format on

struct Core {
#define DD_DECLARE(name) decltype(&dd_##name) name;
  DD_CORE_FUNCTIONS(DD_DECLARE)
#undef DD_DECLARE

  // Returns a function of layers.h, or null if this core has none.
  LayerFunction* Layer(const std::string& name) const {
    return reinterpret_cast<LayerFunction*>(dlsym(library, ("dd_" + name).c_str()));
  }

  void* library;
};

class Cores {
 public:
  static Cores& Get() {
    static Cores* const cores = new Cores;
    return *cores;
  }

  // Loads a core. Returns null, or why it does not load. If the name is taken, the earlier core stays.
  const char* Add(const char* name, const char* path) {
    void* const library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return dlerror();
    Core core;
    core.library = library;
#define DD_RESOLVE(name) \
  if (!(core.name = reinterpret_cast<decltype(core.name)>(dlsym(library, "dd_" #name)))) return dlerror();
    DD_CORE_FUNCTIONS(DD_RESOLVE)
#undef DD_RESOLVE
    const std::lock_guard<std::mutex> lock(mutex_);
    cores_.emplace(name, core);
    return nullptr;
  }

  const Core* Find(const std::string& name) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = cores_.find(name);
    return found == cores_.end() ? nullptr : &found->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Core> cores_;
};

DD_EXPORT const char* dd_add_core(const char* name, const char* path) { return Cores::Get().Add(name, path); }

}  // namespace densedemo
