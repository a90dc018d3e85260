// The steps of the handshake, which Python calls on its handshake thread.

#include <torch/csrc/utils/pybind.h>

#include "c10d/gloo_carrier.h"
#include "endpoint/endpoint.h"
#include "os/interfaces.h"
#include "python/module.h"
#include "transport/control.h"
#include "transport/rdma/rdma.h"
#include "transport/relay/relay.h"
#include "transport/shm/shm.h"

namespace shm_tensor {
namespace {

// A Listener that is closed explicitly, because a traceback can keep the Python object alive.
struct ListenerHandle {
  std::optional<Listener> listener;

  Listener& get() {
    if (!listener) throw closed_error();
    return *listener;
  }
};

// Takes our secret and then the peer's.
Secrets to_secrets(const std::string& both) {
  Secrets secrets{};
  if (both.size() != sizeof secrets) throw_malformed("a secret of the wrong size");
  std::memcpy(&secrets, both.data(), sizeof secrets);
  return secrets;
}

RdmaHints to_hints(int gpu, const std::string& ip, unsigned local_rank) {
  return {gpu < 0 ? "" : cuda::pci_address(cuda::load_driver(), gpu), ip, local_rank};
}

Reservation reservation(bool grows) {
  return grows ? Reservation::kOnDemand : Reservation::kAtOnce;
}

void bind_sockets(py::module_& module) {
  py::class_<Socket>(module, "Socket", py::module_local())
      .def(py::init<>())
      .def(
          "call",
          [](Socket& socket, const std::string& host, std::uint16_t port,
             const std::string& secrets, double seconds) {
            socket = call_listener({host, port}, to_secrets(secrets), Deadline(seconds));
          },
          Unlocked())
      .def(
          "await_admission",
          [](const Socket& socket, const std::string& secrets, double seconds) {
            await_admission(socket, to_secrets(secrets), Deadline(seconds));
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
          [](ListenerHandle& handle, const std::string& secrets, double seconds) {
            return handle.get().admit(to_secrets(secrets), Deadline(seconds));
          },
          Unlocked())
      .def("close", [](ListenerHandle& handle) { handle.listener.reset(); });

  module.def("choose_local_ip", &choose_local_ip);
}

// A transport that has been connected, and not yet attached to its endpoint.
struct Connected {
  std::unique_ptr<Transport> transport;
  std::string ports;
};

void bind_transports(py::module_& module) {
  py::class_<Connected>(module, "Transport", py::module_local())
      .def_readonly("ports", &Connected::ports)
      .def(
          "attach",
          [](Connected& self, Endpoint& endpoint, bool verify, const std::string& id,
             const std::string& name,
             int gpu) { endpoint.attach(std::move(self.transport), verify, id, name, gpu); },
          Unlocked());

  // With no socket, it connects this rank to itself.
  module.def(
      "open_shm",
      [](Socket* socket, std::size_t pool_bytes, bool grows, bool is_lower, double seconds) {
        if (socket == nullptr)
          return Connected{connect_shm_to_self(pool_bytes, reservation(grows))};
        return Connected{connect_shm(std::move(*socket), pool_bytes, is_lower, Deadline(seconds),
                                     reservation(grows))};
      },
      Unlocked());
  module.def(
      "describe_rdma_port",
      [](int gpu, const std::string& ip) { return describe_rdma_port(to_hints(gpu, ip, 0)); },
      Unlocked());
  module.def(
      "open_rdma",
      [](Socket& socket, std::size_t pool_bytes, bool is_lower, int gpu, const std::string& ip,
         unsigned local_rank, double seconds) {
        RdmaConnection made =
            connect_rdma(std::move(socket), pool_bytes, to_hints(gpu, ip, local_rank), is_lower,
                         Deadline(seconds));
        return Connected{std::move(made.transport), made.ports};
      },
      Unlocked());
}

void bind_relay(py::module_& module) {
  py::class_<Relay, std::shared_ptr<Relay>>(module, "Relay", py::module_local())
      .def(py::init(
          [](std::size_t pool_bytes, std::size_t peer_pool_bytes, bool grows, Socket& socket) {
            PoolInfo{peer_pool_bytes}.validate();
            const WithoutGil unlocked;
            return std::make_shared<Relay>(pool_bytes, peer_pool_bytes, reservation(grows),
                                           std::move(socket));
          }))
      .def("open", [](Relay& relay) { return Connected{relay.transport()}; })
      .def(
          "carry",
          [](Relay& relay, const c10::intrusive_ptr<c10d::Backend>& group, int peer,
             bool incoming) {
            GlooCarrier carrier(*group, peer);
            incoming ? relay.receive_loop(carrier) : relay.send_loop(carrier);
          },
          Unlocked())
      .def("peer_hung_up", &Relay::peer_hung_up);
}

}  // namespace

void bind_handshake(py::module_& module) {
  bind_sockets(module);
  bind_transports(module);
  bind_relay(module);
}

}  // namespace shm_tensor
