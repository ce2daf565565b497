// The errors of a core. Code inside it throws them, and guarded.h turns them into a status.
#pragma once

#include <stdexcept>
#include <string>

#include "core.h"

namespace densedemo {

struct Error : std::runtime_error {
  Error(Status status, const std::string& message) : std::runtime_error(message), status(status) {}
  Status status;
};

inline void Require(bool condition, const char* message) {
  if (!condition) throw Error(Status::kInvalidArgument, message);
}

// Positions are int32, which halves the traffic of the longest arrays.
inline void RequireInt32(int64_t count) {
  Require(count <= INT32_MAX, "one worker's part of a lookup has more than 2^31 keys or floats: lower the batch size");
}

}  // namespace densedemo
