#include <doctest/doctest.h>

#include <set>

#include "kernels/copy_checksum.h"
#include "pair.h"

namespace shm_tensor::testing {
namespace {

std::uint64_t sum_of(const Bytes& bytes) {
  return checksum(nullptr, bytes.data(), bytes.size(), 0, Stores::kCached, Simd::kNone);
}

}  // namespace
TEST_SUITE_BEGIN("checksum");

TEST_CASE("every vector width, any split and the GPU's code give one sum, and an exact copy") {
  for (const std::size_t size : {1, 7, 8, 15, 16, 63, 64, 65, 1000, 70'001}) {
    for (const std::size_t misalignment : {0, 3}) {
      const Bytes padded = pattern(size + misalignment, size);
      const std::byte* const data = padded.data() + misalignment;
      const Bytes expected(data, data + size);

      for (int width = 0; width <= static_cast<int>(best_simd()); ++width) {
        const auto simd = static_cast<Simd>(width);
        CHECK(checksum(nullptr, data, size, 0, Stores::kCached, simd) == sum_of(expected));
        Bytes copy(size);
        const std::size_t split = size / 24 * 8;
        CHECK(checksum(copy.data(), data, split, 0, Stores::kCached, simd) +
                  checksum(copy.data() + split, data + split, size - split, split, Stores::kCached,
                           simd) ==
              sum_of(expected));
        CHECK(same(copy, expected));

        const Buffer aligned = allocate_heap(size);
        CHECK(checksum(aligned.get(), data, size, 0, Stores::kPastCache, simd) == sum_of(expected));
        CHECK(std::memcmp(aligned.get(), data, size) == 0);
        std::memset(aligned.get(), 0, size);
        copy_bytes(aligned.get(), data, size, Stores::kPastCache);
        CHECK(std::memcmp(aligned.get(), data, size) == 0);
      }

      Bytes copy(size);
      std::uint64_t sum = 0;
      for (std::size_t thread = 0; thread < 96; ++thread) {
        sum += copy_checksum_thread(reinterpret_cast<unsigned char*>(copy.data()),
                                    reinterpret_cast<const unsigned char*>(data), size, thread, 96);
      }
      CHECK(sum == sum_of(expected));
      CHECK(same(copy, expected));
    }
  }
}

TEST_CASE("every flipped bit and every moved word changes the sum") {
  for (const Bytes& original : {Bytes(256), pattern(256, 1)}) {
    for (std::size_t bit = 0; bit < 8 * original.size(); ++bit) {
      Bytes bytes = original;
      bytes[bit / 8] ^= static_cast<std::byte>(1 << bit % 8);
      REQUIRE(sum_of(bytes) != sum_of(original));
    }
  }
  std::set<std::uint64_t> sums;
  Bytes bytes = pattern(4096, 2);
  for (std::size_t at = 0; at < bytes.size(); at += 8) {
    Bytes swapped = bytes;
    if (at > 0) std::swap_ranges(&swapped[0], &swapped[8], &swapped[at]);
    sums.insert(sum_of(swapped));
  }
  CHECK(sums.size() == bytes.size() / 8);
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
