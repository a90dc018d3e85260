#include <doctest/doctest.h>

#include "os/interfaces.h"
#include "pair.h"
#include "scratch.h"
#include "transport/rdma/settings.h"

namespace shm_tensor::testing {
TEST_SUITE_BEGIN("settings");

TEST_CASE("the environment beats the user's file, which beats the system's") {
  const Folder folder;
  const NcclSettings nccl(
      {folder.write("user", "NCCL_IB_TC=1\r\n#NCCL_IB_SL=9\nNCCL_IB_PKEY=2\nNCCL_IB_PKEY=8"),
       folder.path / "absent",
       folder.write("system",
                    "NCCL_IB_TC=7\nNCCL_IB_PKEY=7\n\nNCCL_IB_SL=0x3 # three\nNCCL_IB_HCA==a\n")});
  const Variable traffic_class("NCCL_IB_TC", "106");
  const auto settings = rdma::Settings::read(nccl);
  CHECK(std::array{settings.traffic_class, settings.partition_index, settings.service_level} ==
        std::array{106, 2, 3});
  CHECK(settings.adapters == "=a");
}

TEST_CASE("NCCL_CONF_FILE takes the place of the user's file, and errors name it") {
  const Folder folder;
  const std::string file = folder.write("nccl.conf", "NCCL_IB_SL=16\nNCCL_SOCKET_IFNAME=nosuch0\n");
  CHECK(std::filesystem::path(NcclSettings::default_files().front()).filename() == ".nccl.conf");
  const Variable named("NCCL_CONF_FILE", file);
  CHECK(NcclSettings::default_files() == std::vector<std::string>{file, "/etc/nccl.conf"});
  const Error error = failure_of([] { rdma::Settings::read(); });
  CHECK(error.what() == "NCCL_IB_SL=16 in " + file + " is not from -1 to 15");
  CHECK(error.fault() == Fault::kUnavailable);
  CHECK(mentions(failure_of([] { choose_local_ip(""); }), "NCCL_SOCKET_IFNAME=nosuch0 in /"));
}

TEST_CASE("timeouts and retries are NCCL's") {
  const auto read = [] {
    const auto settings = rdma::Settings::read(NcclSettings(std::vector<std::string>()));
    return std::pair{settings.timeout, settings.retries};
  };
  CHECK(read() == std::pair{20, 7});
  const Variable without_end("NCCL_IB_TIMEOUT", "32");
  const Variable many("NCCL_IB_RETRY_CNT", "13");
  CHECK(read() == std::pair{0, 7});
  const Variable word("NCCL_IB_TIMEOUT", "long");
  CHECK(mentions(failure_of(read), "NCCL_IB_TIMEOUT=long is not a number"));
}

TEST_CASE("NCCL_SOCKET_IFNAME chooses the interface") {
  const Variable loopback("NCCL_SOCKET_IFNAME", "=lo");
  CHECK(choose_local_ip("") == "127.0.0.1");
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
