// When a pool's pages are taken, and when they go back.

#include <doctest/doctest.h>
#include <sys/stat.h>

#include "os/lease.h"
#include "pair.h"

namespace shm_tensor::testing {
namespace {

std::size_t bytes_reserved(const Region& region) {
  struct stat status{};
  REQUIRE(::fstat(region.fd().get(), &status) == 0);
  return status.st_blocks * 512;
}

}  // namespace
TEST_SUITE_BEGIN("region");

TEST_CASE("a second mapping may begin inside a page, as a pool does where pages are 64 KiB") {
  const auto region = Region::create(kMiB);
  const Buffer alias = map_again(buffer_at(region->bytes(), 512), kMiB - 512);
  REQUIRE(alias);
  alias.get()[kMiB - 513] = std::byte{7};
  CHECK(region->data()[kMiB - 1] == std::byte{7});
}

TEST_CASE("a region is reserved at once, or as far as it is asked to be") {
  CHECK(bytes_reserved(*Region::create(8 * kMiB)) == 8 * kMiB);
  const auto region = Region::create(8 * kMiB + ::sysconf(_SC_PAGESIZE), Reservation::kOnDemand);
  CHECK(bytes_reserved(*region) == 0);
  region->reserve(region->data() + kMiB - 1, 2);
  CHECK(bytes_reserved(*region) == 2 * kMiB);
  region->reserve(region->data(), region->size());
  CHECK(bytes_reserved(*region) == region->size());
}

TEST_CASE("a region that cannot grow says so") {
  const auto region = Region::create(std::size_t{1} << 40, Reservation::kOnDemand);
  const Error error = failure_of([&] { region->reserve(region->data(), region->size()); });
  CHECK(mentions(error, "cannot reserve"));
  CHECK(bytes_reserved(*region) == 0);
}

TEST_CASE("discarding spares each page that a lease touches") {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const auto region = Region::create(kMiB);
  std::memset(region->data(), 7, kMiB);
  std::byte* const held = region->data() + 3 * page - 1;
  const Lease lease(region, held, 2);
  Lease::discard_unleased(*region);
  CHECK(bytes_reserved(*region) == 2 * page);
  CHECK((held[0] == std::byte{7} && held[1] == std::byte{7}));
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
