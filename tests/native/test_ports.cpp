// The choice of RDMA ports, on made-up machines.

#include <doctest/doctest.h>

#include "made_up_host.h"
#include "pair.h"

namespace shm_tensor::testing {
namespace {

std::string chosen(const MadeUpHost& host, const rdma::Locality& near = {}) {
  try {
    return host.ranked(near).front().text();
  } catch (const Error& error) {
    return error.what();
  }
}

std::string adapter_for(const MadeUpHost& host, const rdma::Locality& near = {}) {
  return host.ranked(near).front().port.adapter;
}

// The leader's order, once the other rank is seen to have the same.
std::vector<std::string> tries(const PortList& ours, const PortList& theirs) {
  const auto pairs = rdma::pair_ports(ours, theirs, true);
  const auto mirrored = rdma::pair_ports(theirs, ours, false);
  REQUIRE(pairs.size() == mirrored.size());
  std::vector<std::string> names;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    CHECK(std::pair{pairs[i].ours, pairs[i].theirs} ==
          std::pair{mirrored[i].theirs, mirrored[i].ours});
    names.push_back(ours.ports[pairs[i].ours].adapter.str() + " " +
                    theirs.ports[pairs[i].theirs].adapter.str());
  }
  return names;
}

}  // namespace
TEST_SUITE_BEGIN("ports");

TEST_CASE("the GID is a routable RoCE v2 one, of our own address if there is such") {
  MadeUpHost host;
  host.add_roce("a", "pci0/1.0", {"2001:db8::1", "192.0.2.1", "198.51.100.9"});
  CHECK(chosen(host) == "a:1, RoCE GID 5");
  CHECK(chosen(host, {{}, "198.51.100.9"}) == "a:1, RoCE GID 7");
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"NCCL_IB_GID_INDEX", " \"1\"\r", "1"},         {"NCCL_IB_ADDR_FAMILY", "AF_INET6", "3"},
      {"NCCL_IB_ADDR_RANGE", "198.51.96.0/20", "7"},  {"NCCL_IB_ADDR_RANGE", "198.51.96.0/22", "5"},
      {"NCCL_IB_ADDR_RANGE", "198.51.100.0/99", "5"}, {"NCCL_IB_ROCE_VERSION_NUM", "1", "4"}};
  for (const auto& [name, value, index] : cases) {
    const Variable variable(name, value);
    CHECK(chosen(host) == std::string("a:1, RoCE GID ") + index);
  }
}

TEST_CASE("NCCL_IB_HCA is read as NCCL reads it") {
  MadeUpHost host;
  for (const char* name : {"mlx5_10", "mlx5_1", "rxe0"}) host.add_infiniband(name, name);
  const std::pair<const char*, const char*> cases[] = {
      {"mlx5_1", "mlx5_10"},       {"=mlx5_1", "mlx5_1"},        {"^mlx5", "rxe0"},
      {"^=mlx5_10", "mlx5_1"},     {"'mlx5:2, rxe0:1'", "rxe0"}, {"", "mlx5_10"},
      {"=mlx5_1:1:0:0", "mlx5_1"}, {"rxe0::0:0", "rxe0"}};
  for (const auto& [list, adapter] : cases) {
    const Variable variable("NCCL_IB_HCA", list);
    CHECK(adapter_for(host) == adapter);
  }
}

TEST_CASE("without a usable port, each one's reason is given") {
  MadeUpHost host;
  for (const char* name : {"a", "b", "c"}) host.add_roce(name, name, {});
  host.ports[1].active = false;
  const Variable list("NCCL_IB_HCA", "b,c");
  const Variable index("NCCL_IB_GID_INDEX", "4");
  CHECK(chosen(host) ==
        "no RDMA port can be used; a:1 is left out by NCCL_IB_HCA=b,c; b:1 is down; c:1 has no GID "
        "at NCCL_IB_GID_INDEX=4");
}

TEST_CASE("on eight rails each rank takes its own, with or without a GPU in use") {
  EightRails host(1);
  host.add_infiniband("far", "pci0000:e0/0000:e0:01.0/0000:e1:00.0", 0, 200);
  for (unsigned rank = 0; rank < 8; ++rank) {
    CHECK(adapter_for(host, {host.gpus[rank], "", 0}) == "mlx5_" + std::to_string(rank));
    CHECK(adapter_for(host, {{}, "", rank}) == "mlx5_" + std::to_string(rank));
  }
}

TEST_CASE("in a flat VM the ranks spread over their NUMA node's InfiniBand adapters") {
  MadeUpHost host;
  host.add_roce("ethernet", "pci0000:00/0000:00:09.0", {"192.0.2.1"}, 0);
  for (int i = 0; i < 4; ++i) {
    host.add_infiniband("ib" + std::to_string(i), "pci0000:00/0000:00:1" + std::to_string(i) + ".0",
                        i / 2);
  }
  for (const unsigned rank : {0, 1, 2, 3}) {
    const auto gpu = host.add_gpu("pci0000:00/0000:00:0" + std::to_string(rank) + ".0", rank > 1);
    CHECK(adapter_for(host, {gpu, "", rank}) == "ib" + std::to_string(rank));
  }
}

TEST_CASE("ports that only manage NVSwitches are left out, or come last for other users") {
  const std::string slot = "pci0000:a0/0000:a0:01.0/0000:a1:00.";
  for (const bool is_root : {true, false}) {
    EightRails host(1);
    for (const char* function : {"0", "1", "2", "3"}) {
      host.add_infiniband(std::string("mlx5_z") + function, slot + function, 0, 100);
    }
    if (is_root) host.write_product_data(slot + "1", std::string("\x82\0VAx:SMDL=SW_MNG", 17));
    const auto ranked = host.ranked();
    REQUIRE(ranked.size() == (is_root ? 9 : 13));
    CHECK(ranked[8].port.adapter == "storage");
  }
}

TEST_CASE("after the nearest pair, each rank's rail is tried on both hosts") {
  using Names = std::vector<std::string>;
  const auto first_three = [](const EightRails& one, const EightRails& other) {
    Names names = tries(one.offer({one.gpus[7]}), other.offer({other.gpus[0]}));
    CHECK(names.size() == 6);
    names.resize(3);
    return names;
  };
  CHECK(first_three(EightRails(), EightRails()) ==
        Names{"mlx5_7 mlx5_0", "mlx5_7 mlx5_7", "mlx5_0 mlx5_0"});
  // Where the names differ between hosts, the subnets tell the rails.
  CHECK(first_three(EightRails(1), EightRails(2, 3)) ==
        Names{"mlx5_7 mlx5_3", "mlx5_7 mlx5_2", "mlx5_0 mlx5_3"});
}

TEST_CASE("only ports of one link type are paired") {
  const EightRails infiniband;
  MadeUpHost roce;
  roce.add_roce("eth", "pci0/1.0", {"203.0.113.1"});
  CHECK(tries(infiniband.offer(), roce.offer()) == std::vector<std::string>{"storage eth"});
  const Variable list("NCCL_IB_HCA", "^storage");
  CHECK(mentions(failure_of([&] { tries(infiniband.offer(), roce.offer()); }), "only InfiniBand"));
}

TEST_CASE("InfiniBand packets get a routing header where a port or a router needs one") {
  MadeUpHost host;
  host.add_infiniband("a", "pci0/1.0");
  const PortInfo plain = host.offer().ports[0];
  const auto route = [](const PortInfo& ours, const PortInfo& theirs) {
    const rdma::Route found = rdma::route_between(ours, theirs);
    return std::pair{found.is_global, int{found.lid}};
  };
  CHECK(route(plain, plain) == std::pair{false, 1});
  host.ports[0].needs_grh = true;
  CHECK(route(host.offer().ports[0], plain) == std::pair{true, 1});
  CHECK(route(plain, host.offer().ports[0]) == std::pair{true, 1});
  host.ports[0].needs_grh = false;
  host.ports[0].gids.push_back({1, *rdma::parse_ip("fec0:0:1234:2::2")});
  CHECK(route(plain, host.offer().ports[0]) == std::pair{true, 0x1234});
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
