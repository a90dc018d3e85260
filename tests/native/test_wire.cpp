#include <doctest/doctest.h>

#include "scripted_peer.h"
#include "wire/batch.h"
#include "wire/device.h"

namespace shm_tensor::testing {
namespace {

constexpr std::uint64_t kPool = ScriptedPeer::kPoolBytes;

Frame frame_of(FrameKind kind, Extent data = {}, const std::vector<std::int64_t>& shape = {}) {
  Frame frame;
  frame.kind = kind;
  frame.item_bytes = 1;
  frame.data = data;
  for (const std::int64_t size : shape) frame.dims[frame.dim_count++] = size;
  return frame;
}

Frame changed(Frame frame, void (*change)(Frame&)) {
  change(frame);
  return frame;
}

Error outcome_of(std::deque<Frame> script) {
  const End end(std::make_unique<ScriptedPeer>(std::move(script)), {});
  return failure_of([&] { end.recv(); });
}

}  // namespace
TEST_SUITE_BEGIN("wire");

TEST_CASE("well-formed frames make a message") {
  using K = FrameKind;
  CHECK(outcome_of({frame_of(K::kBeginBlock, {64, 64}, {100}), frame_of(K::kData, {128, 36})})
            .fault() == Fault{});
  CHECK(outcome_of({frame_of(K::kBeginPieces, {}, {100}), frame_of(K::kData, {kPool, 100})})
            .fault() == Fault{});
}

TEST_CASE("whatever is impossible in a frame ends the channel with the reason") {
  using K = FrameKind;
  const Frame good = frame_of(K::kBeginBlock, {0, 8}, {8});
  const Frame half = frame_of(K::kBeginBlock, {0, 64}, {128});
  const Frame pieces = frame_of(K::kBeginPieces, {}, {128});
  const std::int64_t huge = std::int64_t{1} << 62;
  const std::pair<const char*, std::deque<Frame>> cases[] = {
      {"unknown kind", {frame_of(K{})}},
      {"unknown kind", {frame_of(K::kProbe)}},
      {"outside the pool", {frame_of(K::kBeginBlock, {kPool, 8}, {8})}},
      {"outside the pool", {frame_of(K::kBeginBlock, {~std::uint64_t{63}, 128}, {128})}},
      {"wrong place", {frame_of(K::kBeginBlock, {1, 8}, {8})}},
      {"wrong place", {half, frame_of(K::kData, {128, 64})}},
      {"wrong place", {pieces, frame_of(K::kData, {0, 128})}},
      {"wrong place", {pieces, frame_of(K::kData, {kPool + kStagingBytes - 64, 128})}},
      {"wrong place", {pieces, frame_of(K::kData, {kPool, 0})}},
      {"more data", {frame_of(K::kBeginBlock, {0, 9}, {8})}},
      {"negative", {frame_of(K::kBeginBlock, {}, {-1})}},
      {"1 TiB", {frame_of(K::kBeginPieces, {}, {huge, 4})}},
      {"1 TiB", {frame_of(K::kBeginBlock, {}, {0, huge, huge})}},
      {"too many dimensions", {changed(good, [](Frame& f) { f.dim_count = 9; })}},
      {"too many dimensions",
       std::deque<Frame>(9, frame_of(K::kDims, {}, {1, 1, 1, 1, 1, 1, 1, 1}))},
      {"without a size", {changed(good, [](Frame& f) { f.item_bytes = 0; })}},
      {"unknown device", {changed(good, [](Frame& f) { f.placement = Placement{3}; })}},
      {"header inside", {half, good}},
      {"outside a message", {frame_of(K::kData, {0, 8})}},
      {"outside a message", {frame_of(K::kAbort)}},
      {"not lent", {frame_of(K::kRelease, {64, 0})}},
      {"not lent", {changed(frame_of(K::kCredit), [](Frame& f) { f.count = 1; })}},
      {"not fit its frame", {frame_of(K::kInline, {0, 129}, {129})}},
      {"not fit its frame", {frame_of(K::kInline, {0, 200}, {8})}},
      {"header inside", {half, frame_of(K::kInline, {0, 8}, {8})}},
      {"without credit",
       std::deque<Frame>(kInlineCredits + 1,
                         changed(frame_of(K::kInline, {0, 1}), [](Frame& f) { f.tag = 1; }))},
  };
  for (const auto& [reason, script] : cases) {
    const Error error = outcome_of(script);
    INFO(std::string(error.what()));
    CHECK(error.fault() == Fault::kIntegrity);
    CHECK(mentions(error, reason));
  }
}

TEST_CASE("a message that its sender did not finish is never delivered") {
  CHECK(outcome_of({frame_of(FrameKind::kBeginBlock, {0, 64}, {128})}).fault() == Fault::kPeerLost);
}

TEST_CASE("records with impossible values are refused") {
  const auto refused = [](auto record) {
    return failure_of([&] { decode<decltype(record)>(&record, sizeof record); }).fault() ==
           Fault::kIntegrity;
  };
  CHECK(refused(PoolInfo{0}));
  CHECK(refused(PoolInfo{100}));
  CHECK(refused(PoolInfo{kMaxPoolBytes + 64}));
  CHECK(!refused(PoolInfo{4096}));
  CHECK(refused(Verdict{200, {}}));
  CHECK(refused(QueuePairInfo{0, 0, 1 << 24, 0}));
  PortList ports{1, {}};
  ports.ports[0].mtu = 5;
  CHECK(!refused(ports));
  CHECK(refused(PortList{0, ports.ports}));
  CHECK(refused(PortList{2, ports.ports}));
  CHECK(refused(PortList{33, ports.ports}));
  CHECK(refused(Ticket{0, kDeviceSlots}));
  CHECK(Text<8>("a\x1b[2Jbcdefg").str() == "a?[2Jbcd");
}

TEST_CASE("a batch joins neighbouring payloads and refuses one outside the pool") {
  Batch batch{3,
              0,
              0,
              {frame_of(FrameKind::kData, {0, 64}), frame_of(FrameKind::kRelease, {512, 9}),
               frame_of(FrameKind::kData, {64, 10})}};
  REQUIRE(batch.payloads(74).size() == 1);
  CHECK(batch.payloads(74)[0].length == 74);
  CHECK(failure_of([&] { batch.payloads(73); }).fault() == Fault::kIntegrity);
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
