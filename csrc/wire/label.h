#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

namespace shm_tensor {

enum class Phase : std::uint8_t { kNone, kForward, kBackward };

// A message's place in a pipeline schedule, packed into one word so that it travels in the frame.
//
// It is used only in records and errors, and takes no part in matching.
class Label {
 public:
  Label() = default;
  explicit Label(std::uint64_t bits) : bits_(bits) {}
  // A number that is negative, or too large for its field, is left out.
  Label(Phase phase, bool is_shape, std::int64_t stage, std::int64_t chunk, std::int64_t microbatch)
      : bits_(static_cast<std::uint64_t>(phase) | (is_shape ? kIsShape : 0) | kStage.pack(stage) |
              kChunk.pack(chunk) | kMicrobatch.pack(microbatch)) {}

  std::uint64_t bits() const { return bits_; }
  explicit operator bool() const { return phase() != nullptr; }

  // "forward", "backward" or null.
  const char* phase() const {
    constexpr const char* kNames[] = {nullptr, "forward", "backward", nullptr};
    return kNames[bits_ % 4];
  }
  std::optional<std::uint64_t> stage() const { return kStage.unpack(bits_); }
  std::optional<std::uint64_t> chunk() const { return kChunk.unpack(bits_); }
  std::optional<std::uint64_t> microbatch() const { return kMicrobatch.unpack(bits_); }

  // For example "forward microbatch 3 of chunk 1". Empty for no label.
  std::string text() const {
    if (!*this) return "";
    std::string words = (bits_ & kIsShape) != 0 ? "the shape of " : "";
    if (const auto number = microbatch()) {
      words += phase() + (" microbatch " + std::to_string(*number));
    } else {
      words += std::string("a ") + phase() + " tensor";
    }
    if (const auto number = chunk()) words += " of chunk " + std::to_string(*number);
    return words;
  }

 private:
  // A bit field that stores its number plus one, so that 0 means unset.
  struct Field {
    unsigned shift;
    std::uint64_t mask;

    std::uint64_t pack(std::int64_t number) const {
      const auto value = static_cast<std::uint64_t>(number);
      return value < mask ? (value + 1) << shift : 0;
    }
    std::optional<std::uint64_t> unpack(std::uint64_t bits) const {
      const std::uint64_t stored = bits >> shift & mask;
      return stored == 0 ? std::nullopt : std::optional(stored - 1);
    }
  };

  static constexpr std::uint64_t kIsShape = 4;
  static constexpr Field kChunk{3, 0xfff};
  static constexpr Field kStage{15, 0xffff};
  static constexpr Field kMicrobatch{31, 0xffffffff};

  std::uint64_t bits_ = 0;
};

// The kind and length of the schedule's step that a message belongs to, if that is known. A receive
// refuses a message of another step: it would meet the wrong microbatch's labels.
class Step {
 public:
  Step() = default;
  Step(std::int64_t microbatches, bool is_forward_only) {
    const std::int64_t bits = 2 * microbatches + (is_forward_only ? 1 : 0);
    std::memcpy(bytes_.data(), &bits, bytes_.size());
  }

  bool is_forward_only() const { return bits() % 2 != 0; }
  bool conflicts_with(const Step& other) const {
    return bits() != 0 && other.bits() != 0 && bits() != other.bits();
  }
  // For example "3 microbatches in a forward-only step".
  std::string text() const {
    return std::to_string(bits() / 2) + " microbatches in a " +
           (is_forward_only() ? "forward-only step" : "training step");
  }

 private:
  unsigned bits() const { return bytes_[0] | bytes_[1] << 8 | bytes_[2] << 16; }

  std::array<std::uint8_t, 3> bytes_{};  // All the room that a frame's first cache line has left.
};

// An operation's tag and label, by which records and errors name it.
struct Subject {
  std::int64_t tag = 0;
  Label label;
  Step step;

  // For example "tag 6 (stage 2, forward microbatch 3)".
  std::string text() const {
    std::string number = "tag " + std::to_string(tag);
    if (!label) return number;
    const auto stage = label.stage();
    return number + " (" + (stage ? "stage " + std::to_string(*stage) + ", " : "") + label.text() +
           ")";
  }
};

}  // namespace shm_tensor
