#include "wire/frame.h"

#include <algorithm>

#include "os/error.h"
#include "wire/device.h"

namespace shm_tensor {

void throw_malformed(const std::string& what) { throw Error(Fault::kIntegrity, what); }

std::uint64_t Descriptor::tensor_bytes() const {
  if (shape.size() > kMaxDims) {
    throw Error(Fault::kInvalid, "a tensor may have " + std::to_string(kMaxDims) +
                                     " dimensions at most, not " + std::to_string(shape.size()));
  }
  // Zeros count as 1 here, so that an empty tensor whose strides would overflow is refused too.
  std::int64_t bytes = item_bytes;
  bool empty = false;
  bool overflow = false;
  for (const std::int64_t size : shape) {
    if (size < 0) throw Error(Fault::kInvalid, "a tensor's sizes cannot be negative");
    empty |= size == 0;
    overflow |= __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes);
  }
  if (overflow || (!empty && static_cast<std::uint64_t>(bytes) > kMaxMessageBytes)) {
    throw Error(Fault::kInvalid, "a tensor may have 1 TiB at most");
  }
  return empty ? 0 : static_cast<std::uint64_t>(bytes);
}

std::uint64_t Descriptor::payload_bytes() const {
  const std::uint64_t bytes = tensor_bytes();
  return placement == Placement::kDeviceTicket ? sizeof(Ticket) : bytes;
}

void FrameReader::check(const Frame& frame) {
  switch (frame.kind) {
    case FrameKind::kDims:
      return append_dims(frame);
    case FrameKind::kBeginBlock:
    case FrameKind::kBeginPieces:
    case FrameKind::kInline:
      return begin(frame);
    case FrameKind::kData:
      return extend(frame.data);
    case FrameKind::kAbort:
      if (!in_message_) throw_malformed("an abort outside a message");
      in_message_ = false;
      return;
    case FrameKind::kRelease:
    case FrameKind::kBacklogFull:
    case FrameKind::kWaiting:
    case FrameKind::kClose:
    case FrameKind::kCredit:
    case FrameKind::kDump:
      return;
    default:
      throw_malformed("an unknown kind of frame");
  }
}

void FrameReader::append_dims(const Frame& frame) {
  if (in_message_) throw_malformed("a header inside a message");
  if (frame.dim_count > Frame::kInlineDims || dims_.size() + frame.dim_count > kMaxDims) {
    throw_malformed("too many dimensions");
  }
  dims_.insert(dims_.end(), frame.dims, frame.dims + frame.dim_count);
}

void FrameReader::begin(const Frame& frame) {
  append_dims(frame);
  if (frame.placement > Placement::kDeviceTicket) throw_malformed("an unknown device");
  if (frame.item_bytes == 0) throw_malformed("elements without a size");
  descriptor_ = {frame.dtype, frame.item_bytes, frame.placement, std::move(dims_)};
  dims_.clear();
  try {
    total_ = descriptor_.payload_bytes();
  } catch (const Error& error) {
    throw_malformed(std::string("an impossible shape: ") + error.what());
  }
  if (frame.kind == FrameKind::kInline) {
    if (frame.data.length != total_ || total_ > Frame::kInlineBytes) {
      throw_malformed("a message that does not fit its frame");
    }
    return;
  }
  arrived_ = 0;
  in_message_ = true;
  in_pieces_ = frame.kind == FrameKind::kBeginPieces;
  if (in_pieces_) return;
  block_offset_ = frame.data.offset;
  if (!Extent{block_offset_, footprint(total_)}.within(0, pool_bytes_)) {
    throw_malformed("a block outside the pool");
  }
  extend(frame.data);
}

void FrameReader::extend(const Extent& data) {
  if (!in_message_) throw_malformed("data outside a message");
  if (data.length > total_ - arrived_) throw_malformed("more data than the shape holds");
  arrived_ += data.length;
  in_message_ = arrived_ < total_;
  const bool placed = in_pieces_ ? data.within(pool_bytes_, pool_bytes_ + kStagingBytes)
                                 : data.offset == block_offset_ + arrived_ - data.length;
  const bool aligned = data.offset % kAlignment == 0 &&
                       (!in_message_ || (data.length > 0 && data.length % kAlignment == 0));
  if (!placed || !aligned) throw_malformed("data in the wrong place");
}

}  // namespace shm_tensor
