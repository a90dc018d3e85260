// What we ask of libibverbs. It needs an adapter, so it runs only in the guest.

#include <doctest/doctest.h>
#include <sys/mman.h>

#include "driver/verbs.h"
#include "pair.h"
#include "scratch.h"

namespace shm_tensor::testing {
namespace {

// Passes calls on to the real library, and notes or spoils some of them.
struct Spy {
  Spy() {
    active = this;
    verbs::ibv().modify_qp = [](ibv_qp* qp, ibv_qp_attr* attributes, int mask) {
      if (attributes->qp_state == IBV_QPS_RTR && active->timeouts-- > 0) return ETIMEDOUT;
      // Soft-RoCE takes any index. An adapter refuses one that its table lacks.
      if ((mask & IBV_QP_PKEY_INDEX) != 0 && attributes->pkey_index == 999) return EINVAL;
      if (attributes->qp_state == IBV_QPS_RTS) active->timeout = attributes->timeout;
      return active->real.modify_qp(qp, attributes, mask);
    };
    verbs::ibv().reg_mr_iova2 = [](ibv_pd* domain, void* bytes, std::size_t size,
                                   std::uint64_t address, unsigned access) {
      active->relaxed += (access & IBV_ACCESS_RELAXED_ORDERING) != 0 ? 1 : 0;
      ::madvise(bytes, size, MADV_DONTFORK);  // As it does on kernels before 5.12.
      return active->real.reg_mr_iova2(domain, bytes, size, address, access);
    };
  }
  Spy(const Spy&) = delete;
  Spy& operator=(const Spy&) = delete;
  ~Spy() { verbs::ibv() = real; }

  static inline Spy* active = nullptr;
  const verbs::Calls real = verbs::ibv();
  std::atomic<int> timeouts{0};
  std::atomic<int> timeout{0};
  std::atomic<int> relaxed{0};
};

}  // namespace
TEST_SUITE_BEGIN("verbs" * doctest::skip());

TEST_CASE("a neighbour lookup that times out is tried again") {
  Spy spy;
  spy.timeouts = 10;
  const Pair pair;
  CHECK(spy.timeouts < 0);
  CHECK(spy.timeout == 20);
}

TEST_CASE("both pools get relaxed ordering, unless NCCL's setting turns it off") {
  const Spy spy;
  const Pair relaxed;
  const Variable off("NCCL_IB_PCI_RELAXED_ORDERING", "0");
  const Pair strict;
  CHECK(spy.relaxed == 4);
}

TEST_CASE("the partition key is NCCL_IB_PKEY's") {
  const Spy spy;
  const Variable absent("NCCL_IB_PKEY", "999");
  CHECK(mentions(failure_of([] { const Pair pair; }), "see NCCL_IB_PKEY"));
}

TEST_CASE("a forked child can read what its parent has received") {
  const Spy spy;
  const Pair pair;
  pair.a.send(pattern(9000, 1));
  const auto received = pair.b.take();
  Child child([&] {
    if (!same(bytes_of(*received), pattern(9000, 1))) throw Error(Fault::kOther, "other bytes");
  });
  CHECK(child.succeeded());
}

TEST_SUITE_END();
}  // namespace shm_tensor::testing
