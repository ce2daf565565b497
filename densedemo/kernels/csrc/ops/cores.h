// The cores that this library's ops can run. Each is a library of its own, which build.py names.
#pragma once

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "../common/core.h"

namespace densedemo {

// clang-format off
#define DD_CORE_FUNCTIONS(F)                                                                       \
  F(create) F(destroy) F(reset_state) F(clear) F(reseed) F(row_count) F(read) F(write) F(erase)    \
  F(unpack_keys) F(route) F(expand) F(collapse) F(densify) F(lookup) F(claim) F(update) F(probe)   \
  F(bag_factors) F(narrow) F(widen) F(pair_dots) F(pair_dots_gradient) F(on_gpu) F(last_error) \
  F(clock) F(tally) F(histogram) F(cut) F(snapshot) F(take) F(await_writer) F(copy) F(judge) F(step_dense)
// clang-format on

struct Core {
#define DD_DECLARE(name) decltype(&dd_##name) name;
  DD_CORE_FUNCTIONS(DD_DECLARE)
#undef DD_DECLARE
};

class Cores {
 public:
  static Cores& Get() {
    static Cores* const cores = new Cores;
    return *cores;
  }

  // The first library under a name stays. Returns null, or why it does not load.
  const char* Add(const char* name, const char* path) {
    void* const library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return dlerror();
    Core core;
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
