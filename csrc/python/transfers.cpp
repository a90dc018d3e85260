// The endpoint and its Work, for Python.

#include "endpoint/endpoint.h"
#include "python/arguments.h"
#include "python/fast_call.h"
#include "python/module.h"
#include "python/signals.h"
#include "trace/json.h"

namespace shm_tensor {
namespace {

using Self = const std::shared_ptr<Endpoint>&;

struct PythonWork {
  py::object wait(py::handle timeout) const {
    const Deadline deadline = interruptible(to_seconds(timeout, seconds));
    const at::Tensor result = without_gil([&] { return work->wait(deadline); });
    return result.defined() ? to_python(result) : out;
  }

  bool is_completed() const {
    try {
      return without_gil([&] { return work->is_completed(); });
    } catch (const Error&) {
      if (needs_wait) return true;
      throw;
    }
  }

  WorkPtr work;
  double seconds;
  py::object out;
  bool needs_wait;  // Only wait() gives the result, so only that need give the error.
};

py::object returning(py::object result, const std::exception_ptr& late_interrupt = nullptr) {
  LateInterrupt::defer(late_interrupt);
  return result;
}

// Endpoint.send(tensor, tag). The GIL keeps the tensor in place on the eager path.
py::object send_tensor(Self self, PyObject* const* arguments) {
  const Subject subject = to_subject(arguments[1]);
  const at::Tensor& tensor = to_tensor(arguments[0], "t");
  if (self->send_eagerly(tensor, subject, false)) return returning(py::none());
  return returning(py::none(), without_gil([&] { return self->send(tensor, subject); }));
}

// Endpoint.isend(tensor, tag).
py::object start_send(Self self, PyObject* const* arguments) {
  const Subject subject = to_subject(arguments[1]);
  const at::Tensor& tensor = to_tensor(arguments[0], "t");
  WorkPtr work = without_gil([&] { return self->isend(tensor, subject); });
  return returning(py::cast(PythonWork{std::move(work), self->timeout, py::none(), false}));
}

// Endpoint.recv(tag, out, timeout).
py::object receive_tensor(Self self, PyObject* const* arguments) {
  const Subject subject = to_subject(arguments[0]);
  const py::handle given = arguments[1];
  const at::Tensor& out = to_out(given);
  const double seconds = to_seconds(arguments[2], self->timeout);
  if (out.defined() && seconds > 0) {
    Clock::time_point began;
    Channel::Eager outcome = self->receive_eagerly(out, subject, false, &began);
    if (outcome == Channel::Eager::kNothingYet) {
      without_gil([&] { self->channel->spin_for_frame(); });
      outcome = self->receive_eagerly(out, subject, false, &began);
    }
    if (outcome == Channel::Eager::kDone)
      return returning(py::reinterpret_borrow<py::object>(given));
  }
  at::Tensor result;
  const std::exception_ptr late_interrupt =
      without_gil([&] { return self->recv(subject, out, interruptible(seconds), result); });
  return returning(out.defined() ? py::reinterpret_borrow<py::object>(given) : to_python(result),
                   late_interrupt);
}

// Endpoint.irecv(tag, out, timeout).
py::object start_receive(Self self, PyObject* const* arguments) {
  const Subject subject = to_subject(arguments[0]);
  const at::Tensor& out = to_out(arguments[1]);
  const double seconds = to_seconds(arguments[2], self->timeout);
  WorkPtr work = without_gil([&] { return self->irecv(subject, out); });
  return returning(py::cast(PythonWork{
      std::move(work), seconds, py::reinterpret_borrow<py::object>(arguments[1]), !out.defined()}));
}

// Endpoint.try_recv(tag).
py::object try_receive_tensor(Self self, PyObject* const* arguments) {
  const Subject subject = to_subject(arguments[0]);
  return returning(to_python(without_gil([&] { return self->try_recv(subject); })));
}

py::tuple fast_calls(Self self) {
  return py::make_tuple(bind_fast<send_tensor, 2>(self), bind_fast<start_send, 2>(self),
                        bind_fast<receive_tensor, 3>(self), bind_fast<start_receive, 3>(self),
                        bind_fast<try_receive_tensor, 1>(self));
}

py::dict stats_of(const Endpoint& endpoint) {
  const Stats stats = without_gil([&] { return endpoint.channel->stats(); });
  py::dict counts;
  for (const auto& [name, count] : {std::pair("messages_sent", stats.messages_sent),
                                    {"messages_received", stats.messages_received},
                                    {"bytes_sent", stats.bytes_sent},
                                    {"bytes_received", stats.bytes_received},
                                    {"copies", stats.copies},
                                    {"pool_misses", stats.pool_misses}}) {
    counts[name] = count;
  }
  counts["wait_seconds"] = std::chrono::duration<double>(stats.waited).count();
  return counts;
}

// Exposes the CPU's and the GPU's checksum, for tests and benchmarks.
void bind_checksums(py::module_& module) {
  module.def("checksum", [](py::handle t) {
    const at::Tensor tensor = to_tensor(t, "t").cpu().contiguous();
    return checksum(nullptr, static_cast<const std::byte*>(tensor.const_data_ptr()),
                    tensor.nbytes(), 0);
  });
#ifdef SHM_TENSOR_WITH_CUDA
  module.def("launch_copy_checksum", [](std::uint64_t to, std::uint64_t from, std::size_t size,
                                        std::uint64_t sum, py::handle stream) {
    return launch_copy_checksum(to, from, size, sum, PyLong_AsVoidPtr(stream.ptr()));
  });
#endif
}

}  // namespace

void bind_endpoint(py::module_& module) {
  py::class_<PythonWork>(module, "Work", py::module_local())
      .def("wait", &PythonWork::wait, py::arg("timeout") = py::none())
      .def("is_completed", &PythonWork::is_completed);

  py::class_<Endpoint, std::shared_ptr<Endpoint>>(module, "Endpoint", py::module_local())
      .def(py::init([](std::int64_t rank, std::int64_t peer, std::uint64_t backlog_bytes,
                       std::size_t history_length, double timeout,
                       const std::array<std::string, 5>& texts) {
        const auto& [name, title, connecting, cause, remedy] = texts;
        return std::make_shared<Endpoint>(ChannelOptions{rank,
                                                         peer,
                                                         backlog_bytes,
                                                         history_length,
                                                         connecting,
                                                         {Fault::kTimeout, cause, remedy}},
                                          timeout, name, title);
      }))
      .def("transfers", fast_calls)
      .def("empty",
           [](Endpoint& self, const std::vector<std::int64_t>& shape, py::handle like) {
             const at::Tensor& model = to_tensor(like, "the tensor asked for");
             return to_python(without_gil([&] { return self.empty(shape, model); }));
           })
      .def("stats", stats_of)
      .def(
          "records",
          [](Endpoint& self, bool are_pending) {
            const Snapshot snapshot = self.channel->snapshot();
            return trace::rows(are_pending ? snapshot.pending : snapshot.history);
          },
          Unlocked())
      .def("cuda_route", &Endpoint::cuda_route, Unlocked())
      .def(
          "wait_connected",
          [](Endpoint& self, double seconds, bool or_peer_is_busy) {
            self.channel->wait_connected(interruptible(seconds),
                                         or_peer_is_busy ? &self.peer_is_busy : nullptr);
          },
          Unlocked())
      .def(
          "note_busy_peer",
          [](Endpoint& self) {
            self.peer_is_busy = true;
            self.channel->wake_callers();
          },
          Unlocked())
      .def(
          "fail",
          [](Endpoint& self, int fault, const std::string& cause, const std::string& remedy) {
            self.channel->fail({static_cast<Fault>(fault), cause, remedy});
          },
          Unlocked())
      .def("is_open", &Endpoint::is_open)
      .def(
          "is_sending", [](Endpoint& self) { return self.is_open() && self.channel->is_sending(); },
          Unlocked())
      .def("close", &Endpoint::close, Unlocked())
      .def("abort", &Endpoint::abort, Unlocked());

  module.attr("uninterrupted") = make_uninterrupted();
  module.def("to_seconds", &to_seconds);
  bind_checksums(module);
}

}  // namespace shm_tensor
