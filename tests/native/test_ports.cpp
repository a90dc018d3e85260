#include <arpa/inet.h>
#include <doctest/doctest.h>

#include "pair.h"
#include "transport/rdma/ports.h"

namespace shm_tensor::testing {
namespace {

rdma::Gid gid_at(int index, const char* address, bool roce_v2) {
  rdma::Gid gid{index, {}, roce_v2};
  ::inet_pton(AF_INET6, address, gid.bytes.data());
  return gid;
}

rdma::Port roce(const char* name, const char* pci_path = "") {
  return {name,
          1,
          true,
          true,
          0,
          3,
          pci_path,
          {gid_at(0, "fe80::1", false), gid_at(1, "fe80::1", true),
           gid_at(2, "::ffff:192.0.2.1", false), gid_at(3, "::ffff:192.0.2.1", true),
           gid_at(5, "::ffff:192.0.2.9", true)}};
}

// Sets a variable for one scope.
struct Variable {
  Variable(const char* variable, const char* value) : name(variable) { ::setenv(name, value, 1); }
  ~Variable() { ::unsetenv(name); }
  const char* name;
};

std::string chosen(const std::vector<rdma::Port>& ports, const rdma::Locality& near = {}) {
  try {
    return rdma::choose_port(ports, rdma::Settings::from_environment(), near).text();
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace
TEST_SUITE_BEGIN("ports");

TEST_CASE("the GID is a routable RoCE v2 one, of our own address if there is such") {
  CHECK(chosen({roce("a")}) == "a:1, RoCE GID 3");
  CHECK(chosen({roce("a")}, {"", "192.0.2.9"}) == "a:1, RoCE GID 5");
  const Variable index("NCCL_IB_GID_INDEX", " \"1\"\r");
  CHECK(chosen({roce("a")}) == "a:1, RoCE GID 1");
}

TEST_CASE("InfiniBand goes first and by LID, and then the adapter nearest the GPU") {
  const rdma::Port far = roce("far", "/sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0");
  const rdma::Port near = roce("near", "/sys/devices/pci0000:80/0000:80:01.0/0000:82:00.0");
  const rdma::Locality gpu{"/sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0", ""};
  CHECK(chosen({far, near}, gpu) == "near:1, RoCE GID 3");
  const rdma::Port infiniband{"ib", 2, true, false, 17, 5, "", {gid_at(0, "fe80::2", false)}};
  CHECK(chosen({near, infiniband}, gpu) == "ib:2, InfiniBand LID 17");
}

TEST_CASE("NCCL_IB_HCA is read as NCCL reads it") {
  const std::vector<rdma::Port> ports{roce("mlx5_10"), roce("mlx5_1"), roce("rxe0")};
  const std::pair<const char*, const char*> cases[] = {
      {"mlx5_1", "mlx5_10:"},   {"=mlx5_1", "mlx5_1:"},        {"^mlx5", "rxe0:"},
      {"^=mlx5_10", "mlx5_1:"}, {"'mlx5:2, rxe0:1'", "rxe0:"}, {"", "mlx5_10:"}};
  for (const auto& [list, adapter] : cases) {
    const Variable variable("NCCL_IB_HCA", list);
    CHECK(chosen(ports).rfind(adapter, 0) == 0);
  }
}

TEST_CASE("without a usable port, each one's reason is given") {
  rdma::Port down = roce("b");
  down.active = false;
  const Variable list("NCCL_IB_HCA", "b,c");
  const Variable index("NCCL_IB_GID_INDEX", "4");
  CHECK(chosen({roce("a"), down, roce("c")}) ==
        "no RDMA port can be used; a:1 is left out by NCCL_IB_HCA=b,c; b:1 is down; c:1 has no GID "
        "at NCCL_IB_GID_INDEX=4");
}

TEST_CASE("the numeric settings are taken, and a bad one is named") {
  const Variable traffic_class("NCCL_IB_TC", "106");
  const Variable level("NCCL_IB_SL", "0x3");
  const Variable timeout("NCCL_IB_TIMEOUT", "22");
  const auto settings = rdma::Settings::from_environment();
  CHECK(std::array{settings.traffic_class, settings.service_level, settings.timeout} ==
        std::array{106, 3, 22});
  const Variable bad("NCCL_IB_TIMEOUT", "22s");
  CHECK(chosen({}) == "NCCL_IB_TIMEOUT=22s is not a number from 0 to 31");
}

TEST_CASE("NCCL_SOCKET_IFNAME chooses the interface") {
  const Variable loopback("NCCL_SOCKET_IFNAME", "=lo");
  CHECK(choose_local_ip("") == "127.0.0.1");
  const Variable absent("NCCL_SOCKET_IFNAME", "nosuch0");
  CHECK(mentions(failure_of([] { choose_local_ip(""); }), "NCCL_SOCKET_IFNAME=nosuch0"));
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
