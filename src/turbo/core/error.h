// The runtime throws these and never aborts. Each becomes the Python exception of the same name.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace turbo {

// Thrown as it is only for a broken rule inside turbo: a bad op argument, or a buffer used out of order.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct ModelError : Error {
  using Error::Error;
};
struct RequestError : Error {
  using Error::Error;
};
struct OutOfMemoryError : Error {
  using Error::Error;
};
struct DeviceError : Error {
  using Error::Error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Kind = Error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Kind(concat(parts...));
}

template <class Kind = Error, class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail<Kind>(parts...);
}

// "1.50 GiB", for messages.
std::string format_bytes(int64_t bytes);

}  // namespace turbo
