#pragma once

#include "binding/eager.h"
#include "binding/work.h"

// The sends and receives that Python calls, with the parsing of their arguments.
namespace shm_tensor::binding {

// Checks a tensor that will be sent after the handshake, and returns an object that keeps its
// bytes: a pinned alias, or for a CUDA tensor an EarlyDownload.
inline py::object hold_for_send(py::handle t) {
  const at::Tensor alias = to_tensor(t, "t").tensor_data();
  describe(alias).tensor_bytes();  // Throws past the limits.
  if (alias.is_cuda()) {
    refuse_capture();
    return py::cast(std::make_shared<EarlyDownload>(alias));
  }
  const auto pin = std::make_shared<Pin>(alias.storage());
  alias.unsafeGetTensorImpl()->set_storage_keep_dtype(
      storage_over({pin, static_cast<std::byte*>(pin->bytes())}, alias.storage().nbytes()));
  return to_python(alias);
}

using Self = const std::shared_ptr<Endpoint>&;

inline ProfiledRange profile_send(Self self, const char* action, const at::Tensor& tensor,
                                  const Subject& subject) {
  const Descriptor descriptor = is_profiling() ? describe(tensor) : Descriptor();
  return self->profile(action, subject, &descriptor);
}

// Endpoint.send(tensor, tag, label).
inline py::object send_tensor(Self self, PyObject* const* arguments) {
  const Subject subject = to_subject(arguments[1], arguments[2]);
  if (send_eagerly(*self, arguments[0], subject)) return py::none();
  const at::Tensor& tensor = to_tensor(arguments[0], "t");
  const ProfiledRange range = profile_send(self, "send", tensor, subject);
  SendWork(self, tensor, subject, true).run();
  return py::none();
}

inline SendWork start_send(Self self, py::handle t, py::handle tag, py::handle label) {
  const at::Tensor& tensor = to_tensor(t, "t");
  const Subject subject = to_subject(tag, label);
  const ProfiledRange range = profile_send(self, "isend", tensor, subject);
  SendWork work(self, tensor, subject, false);
  work.start();
  return work;
}

// Endpoint.recv(tag, out, timeout, label).
inline py::object receive_tensor(Self self, PyObject* const* arguments) {
  const Subject subject = to_subject(arguments[0], arguments[3]);
  const py::handle out = arguments[1];
  const py::handle timeout = arguments[2];
  if (to_seconds(timeout, 1) > 0 && receive_eagerly(*self, out, subject)) {
    return py::reinterpret_borrow<py::object>(out);
  }
  return Receiving(*self, subject, out).run(timeout);
}

// Endpoint.try_recv(tag, label).
inline py::object try_receive_tensor(Self self, PyObject* const* arguments) {
  return Receiving::try_receive(*self, to_subject(arguments[0], arguments[1]));
}

}  // namespace shm_tensor::binding
