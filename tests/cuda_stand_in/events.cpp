#include "events.h"

#include <cstring>

namespace stand_in {
namespace {

constexpr unsigned kDisableTiming = 2;
constexpr unsigned kInterprocess = 4;

Event& event_of(const Call& call, void* handle) {
  Event& event = *static_cast<Event*>(handle);
  call.require(event.context->process == call.context.process, "the event is another process's");
  return event;
}

// Waits for the event's latest record, and for no later one.
Step wait_step(const Event& event) {
  if (!event.shared) return [mark = event.mark] { return mark.try_to_pass(); };
  return [shared = event.shared, number = (*event.shared)->recorded.load()] {
    return shared->try_to_reach(number);
  };
}

}  // namespace

int create_event(Call& call, void* result, unsigned flags) {
  const bool is_shared = (flags & kInterprocess) != 0;
  if (is_shared && (flags & kDisableTiming) == 0) return kInvalidValue;
  auto shared = is_shared ? std::make_shared<Shared>(*call.context.process) : nullptr;
  *static_cast<Event**>(result) = new Event{&call.context, std::move(shared)};
  return kSuccess;
}

int destroy_event(Call& call, void* handle) {
  const Event* const event = &event_of(call, handle);
  if (call.is_strict && event->shared && !event->shared->is_imported) {
    call.require(!event->shared->is_open_elsewhere(), "another process still uses the event");
  }
  delete event;
  return kSuccess;
}

int record_event(Call& call, void* handle, void* stream) {
  Event& event = event_of(call, handle);
  Stream& on = call.stream(stream);
  call.require(on.context == event.context, "the event and the stream are of different contexts");
  call.require(!call.is_strict || !on.capture, "the record would become a part of a graph");
  event.is_captured = on.capture != nullptr;
  if (!event.shared) {
    on.push([] { return true; });
    event.mark = on.last;
  } else if (!event.shared->is_imported || call.context.process->records_imported_events) {
    event.shared->record(on);
  }
  return kSuccess;
}

int wait_for_event(Call& call, void* stream, void* handle) {
  const Event& event = event_of(call, handle);
  Stream& on = call.stream(stream);
  if (on.capture && !event.is_captured) {
    on.capture->is_invalid = true;
    return kCaptureIsolation;
  }
  on.push(wait_step(event));
  return kSuccess;
}

int query_event(Call& call, void* handle) {
  const Event& event = event_of(call, handle);
  if (call.breaks_capture()) return kCaptureUnsupported;
  if (event.is_captured) return kCapturedEvent;
  const bool is_reached =
      event.shared ? (*event.shared)->reached >= (*event.shared)->recorded : event.mark.is_passed();
  wait_step(event)();
  return is_reached ? kSuccess : kNotReady;
}

int export_event(Call& call, void* result, void* handle) {
  const Event& event = event_of(call, handle);
  if (!event.shared) return kInvalidValue;
  std::memcpy(result, &event.shared->handle, sizeof(Handle));
  return kSuccess;
}

int import_event(Call& call, void* result, const void* exported) {
  Handle handle{};
  std::memcpy(&handle, exported, sizeof handle);
  if (!Shared::can_import(handle, *call.context.process)) return kInvalidContext;
  *static_cast<Event**>(result) = new Event{&call.context, std::make_shared<Shared>(handle)};
  return kSuccess;
}

}  // namespace stand_in
