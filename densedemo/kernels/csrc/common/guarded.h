// What every exported function does around its work. A core includes this once it has defined its `Executor`.
#pragma once

#include <new>

#include "errors.h"

namespace densedemo {

inline thread_local std::string last_error;

// Calls body(executor), and turns an exception into a status and a message for dd_last_error.
template <typename Body>
Status Guarded(const Call* call, Body body) {
  try {
    Executor executor(*call);
    body(executor);
    return Status::kOk;
  } catch (const Error& error) {
    last_error = error.what();
    return error.status;
  } catch (const std::bad_alloc&) {
    last_error = "the host is out of memory";
    return Status::kOutOfMemory;
  } catch (const std::exception& error) {
    last_error = error.what();
    return Status::kInternal;
  }
}

}  // namespace densedemo
