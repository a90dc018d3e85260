// Lets AT_DISPATCH take tensor.type(). It is a template, as it comes before torch's headers.
#pragma once

namespace detail {
template <typename Type>
auto scalar_type(const Type& type) -> decltype(type.scalarType()) {
  return type.scalarType();
}
}  // namespace detail
