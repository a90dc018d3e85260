#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string>
#include <type_traits>

#include "wire/frame.h"

namespace shm_tensor {

// Text in a fixed-size field. str() replaces all but printable ASCII, as a peer may send any.
template <std::size_t kSize>
struct Text {
  char chars[kSize]{};

  Text() = default;
  explicit Text(const std::string& text) { text.copy(chars, kSize); }

  std::string str() const {
    std::string text(chars, ::strnlen(chars, kSize));
    std::replace_if(text.begin(), text.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
    return text;
  }
};

// Copies a record out of `bytes` and validates the copy. The peer could still change the original.
template <typename Record>
Record decode(const void* bytes, std::size_t size) {
  static_assert(std::has_unique_object_representations_v<Record>, "padding would leak memory");
  if (size != sizeof(Record)) throw_malformed("a record of the wrong size");
  Record record;
  std::memcpy(&record, bytes, size);
  record.validate();
  return record;
}

}  // namespace shm_tensor
