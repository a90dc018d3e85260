#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <optional>
#include <string>

#include "binding/endpoint.h"
#include "binding/gloo_carrier.h"
#include "os/interfaces.h"
#include "transport/control.h"
#include "transport/rdma/rdma.h"
#include "transport/relay/relay.h"
#include "transport/shm/shm.h"

// The steps of the handshake, which Python calls on its handshake thread.
namespace shm_tensor::binding {

struct EndpointConfig {
  ChannelOptions options;
  std::size_t pool_bytes;
  Reservation reservation;
  double timeout;
};

// A Listener that is closed explicitly, because a traceback can keep the Python object alive.
struct ListenerHandle {
  std::optional<Listener> listener;

  Listener& get() {
    if (!listener) throw closed_error();
    return *listener;
  }
};

inline Secrets to_secrets(const std::string& ours, const std::string& theirs) {
  Secrets secrets{};
  if (ours.size() != sizeof(Secret) || theirs.size() != sizeof(Secret)) {
    throw_malformed("a secret of the wrong size");
  }
  std::memcpy(secrets.ours.data(), ours.data(), sizeof(Secret));
  std::memcpy(secrets.theirs.data(), theirs.data(), sizeof(Secret));
  return secrets;
}

inline RdmaHints to_hints(int gpu, const std::string& ip, unsigned local_rank) {
  return {gpu < 0 ? "" : cuda::pci_address(cuda::load_driver(), gpu), ip, local_rank};
}

template <typename Connect>
std::shared_ptr<Endpoint> open_endpoint(const EndpointConfig& config, const Connect& connect) {
  const WithoutGil unlocked;
  std::unique_ptr<Transport> transport = connect();
  // CUDA IPC works only between two processes.
  const bool is_local = transport->shares_memory() && config.options.rank != config.options.peer;
  return std::make_shared<Endpoint>(Channel::open(std::move(transport), config.options),
                                    config.timeout, is_local);
}

inline void bind_sockets(py::module_& module) {
  using Unlocked = py::call_guard<WithoutGil>;
  py::class_<Secrets>(module, "Secrets", py::module_local()).def(py::init(&to_secrets));

  py::class_<Socket>(module, "Socket", py::module_local())
      .def(py::init<>())
      .def_static(
          "call",
          [](const std::string& host, std::uint16_t port, const Secrets& secrets, double seconds) {
            return call_listener({host, port}, secrets, Deadline(seconds));
          },
          Unlocked())
      .def(
          "await_admission",
          [](const Socket& socket, const Secrets& secrets, double seconds) {
            await_admission(socket, secrets, Deadline(seconds));
          },
          Unlocked())
      .def("close", [](Socket& socket) { socket = Socket(); });

  py::class_<ListenerHandle>(module, "Listener", py::module_local())
      .def(py::init([](const std::string& where, bool is_ip) {
        return ListenerHandle{
            Listener(is_ip ? ServerSocket::on_ip(where) : ServerSocket::on_abstract_name(where))};
      }))
      .def("port", [](ListenerHandle& handle) { return handle.get().address().port; })
      .def(
          "admit",
          [](ListenerHandle& handle, const Secrets& secrets, double seconds) {
            return handle.get().admit(secrets, Deadline(seconds));
          },
          Unlocked())
      .def("close", [](ListenerHandle& handle) { handle.listener.reset(); });

  module.def("choose_local_ip", &choose_local_ip);
}

inline void bind_transports(py::module_& module) {
  py::class_<EndpointConfig>(module, "EndpointConfig", py::module_local())
      .def(py::init([](std::int64_t rank, std::int64_t peer, std::size_t pool_bytes,
                       std::uint64_t backlog_bytes, bool verify, double timeout, bool pool_grows,
                       std::size_t history_length) {
        return EndpointConfig{{rank, peer, backlog_bytes, verify, history_length},
                              pool_bytes,
                              pool_grows ? Reservation::kOnDemand : Reservation::kAtOnce,
                              timeout};
      }));

  module.def("open_shm", [](Socket& socket, const EndpointConfig& config, double seconds) {
    return open_endpoint(config, [&] {
      return connect_shm(std::move(socket), config.pool_bytes, Deadline(seconds),
                         config.reservation);
    });
  });
  module.def("open_shm_to_self", [](const EndpointConfig& config) {
    return open_endpoint(
        config, [&] { return connect_shm_to_self(config.pool_bytes, config.reservation); });
  });
  module.def(
      "describe_rdma_port",
      [](int gpu, const std::string& ip) { return describe_rdma_port(to_hints(gpu, ip, 0)); },
      py::call_guard<WithoutGil>());
  module.def("open_rdma", [](Socket& socket, const EndpointConfig& config, int gpu,
                             const std::string& ip, unsigned local_rank, double seconds) {
    RdmaConnection made;
    const auto endpoint = open_endpoint(config, [&] {
      made = connect_rdma(std::move(socket), config.pool_bytes, to_hints(gpu, ip, local_rank),
                          config.options.rank < config.options.peer, Deadline(seconds));
      return std::move(made.transport);
    });
    return py::make_tuple(endpoint, made.ports);
  });
}

inline void bind_relay(py::module_& module) {
  py::class_<Relay, std::shared_ptr<Relay>>(module, "Relay", py::module_local())
      .def(py::init([](const EndpointConfig& config, std::size_t peer_pool_bytes, Socket& socket) {
        PoolInfo{peer_pool_bytes}.validate();
        const WithoutGil unlocked;
        return std::make_shared<Relay>(config.pool_bytes, peer_pool_bytes, config.reservation,
                                       std::move(socket));
      }))
      .def("open",
           [](Relay& relay, const EndpointConfig& config) {
             return open_endpoint(config, [&] { return relay.transport(); });
           })
      .def("carry",
           [](Relay& relay, const c10::intrusive_ptr<c10d::Backend>& group, int peer,
              bool incoming) {
             GlooCarrier carrier(*group, peer);
             const WithoutGil unlocked;
             if (incoming) {
               relay.receive_loop(carrier);
             } else {
               relay.send_loop(carrier);
             }
           })
      .def("peer_hung_up", &Relay::peer_hung_up);
}

}  // namespace shm_tensor::binding
