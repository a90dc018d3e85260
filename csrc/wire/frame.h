#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "wire/label.h"

namespace shm_tensor {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "records cross the wire as they are");

// The version of everything in wire/, of the shared ring's layout and of the rendezvous keys.
constexpr std::uint32_t kProtocolVersion = 4;

constexpr std::size_t kAlignment = 64;
constexpr std::size_t kMaxDims = 64;
constexpr std::uint64_t kMaxMessageBytes = std::uint64_t{1} << 40;
constexpr std::uint64_t kMaxPoolBytes = std::uint64_t{1} << 40;
// The size of the staging area, which follows each pool. No tensor can hold any of it, so a message
// sent in pieces gets through even when the pool is full.
constexpr std::size_t kStagingBytes = 4 << 20;

// The tag of a control message that must be handled even if no caller is waiting. Users' tags are
// never negative.
constexpr std::int64_t kUrgentTag = -1;
// The tag of a wait for the handshake itself. No message has it.
constexpr std::int64_t kConnectTag = INT64_MIN;

struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t length = 0;

  bool within(std::uint64_t begin, std::uint64_t end) const {
    return offset >= begin && offset <= end && length <= end - offset;
  }
};

// Returns the pool space that `length` bytes take. Never 0, so flow control covers every message.
constexpr std::uint64_t footprint(std::uint64_t length) {
  return length == 0 ? kAlignment : (length + kAlignment - 1) / kAlignment * kAlignment;
}

enum class Placement : std::uint8_t {
  kHost,
  kDeviceStaged,  // A GPU tensor whose bytes are the payload.
  kDeviceTicket,  // A GPU tensor that lies in the sender's device pool. The payload is a Ticket.
};

struct Descriptor {
  std::uint8_t dtype = 0;  // c10::ScalarType, whose values torch keeps stable.
  std::uint8_t item_bytes = 1;
  Placement placement = Placement::kHost;
  std::vector<std::int64_t> shape;

  // Returns the tensor's size. Throws kInvalid beyond kMaxDims or kMaxMessageBytes.
  std::uint64_t tensor_bytes() const;
  // Returns the message's size: that of the tensor, or of its Ticket. Throws as tensor_bytes().
  std::uint64_t payload_bytes() const;
  bool same_tensor_type(const Descriptor& other) const {
    return dtype == other.dtype && item_bytes == other.item_bytes && shape == other.shape;
  }
};

enum class FrameKind : std::uint8_t {
  kDims = 1,     // Leading dimensions that do not fit into the next kBegin frame.
  kBeginBlock,   // A message that fills one block; `data` is the part written so far.
  kBeginPieces,  // A message that comes through the staging area.
  kData,         // The next part of the current message.
  kAbort,        // The current message is withdrawn.
  kRelease,      // The block or piece at `data.offset` is the sender's again.
  kBacklogFull,  // The receiver holds back pieces; `count` is its limit, or kOutOfMemory.
  kClose,        // `count` frames were read, and no more will be.
  kWaiting,      // A caller is blocked on `tag`, and wants message `count` + 1 in pieces.
  kProbe,        // Only in the handshake.
  kInline,       // A whole message, whose `data.length` bytes follow its dimensions.
  kCredit,       // `count` more kInline frames may be sent.
  kDump,         // Asks the peer to write its records too. `count` identifies the request.
};

// How many kInline messages may be in transit or waiting for a receive. They take no pool space, so
// they need flow control of their own.
constexpr std::uint64_t kInlineCredits = 256;
constexpr std::uint64_t kOutOfMemory = UINT64_MAX;

// The unit that a transport carries. Which fields count depends on `kind`.
struct Frame {
  static constexpr std::size_t kInlineDims = 8;
  static constexpr std::size_t kInlineBytes = 128;

  FrameKind kind{};
  Placement placement{};
  std::uint8_t dtype = 0;
  std::uint8_t item_bytes = 0;
  std::uint8_t dim_count = 0;
  Step step;
  std::int64_t tag = 0;
  Extent data;
  std::uint64_t checksum = 0;  // Of the message up to the end of `data`.
  std::uint64_t count = 0;     // In a message's first frame, its Label.
  std::int64_t dims[kInlineDims]{};
  std::byte spare[kInlineBytes]{};

  // Returns the part of the sender's pool that must reach the receiver before this frame does.
  Extent payload() const {
    return kind == FrameKind::kRelease || kind == FrameKind::kInline ? Extent{} : data;
  }

  // Inline bytes directly follow the dimensions in use, so a small tensor touches few cache lines.
  std::size_t inline_offset() const { return offsetof(Frame, dims) + dim_count * sizeof *dims; }
  std::byte* inline_bytes() { return reinterpret_cast<std::byte*>(this) + inline_offset(); }
  const std::byte* inline_bytes() const {
    return reinterpret_cast<const std::byte*>(this) + inline_offset();
  }
  std::size_t bytes_in_use() const {
    return inline_offset() + (kind == FrameKind::kInline ? data.length : 0);
  }
};
static_assert(sizeof(Frame) == 240);

[[noreturn]] void throw_malformed(const std::string& what);

// Validates a peer's frames, against each other and the pool's size, before anything acts on them.
// Any violation throws kIntegrity.
class FrameReader {
 public:
  explicit FrameReader(std::uint64_t pool_bytes) : pool_bytes_(pool_bytes) {}

  void check(const Frame& frame);
  // These two describe the current message, once its first frame has been checked.
  Descriptor take_descriptor() { return std::move(descriptor_); }
  std::uint64_t payload_bytes() const { return total_; }
  // Whether the current message has more frames to come.
  bool in_message() const { return in_message_; }
  bool is_between_messages() const { return !in_message_ && dims_.empty(); }

 private:
  void append_dims(const Frame& frame);
  void begin(const Frame& frame);
  void extend(const Extent& data);

  std::uint64_t pool_bytes_;
  std::vector<std::int64_t> dims_;
  Descriptor descriptor_;
  bool in_message_ = false;
  bool in_pieces_ = false;
  std::uint64_t block_offset_ = 0;
  std::uint64_t total_ = 0;
  std::uint64_t arrived_ = 0;
};

}  // namespace shm_tensor
