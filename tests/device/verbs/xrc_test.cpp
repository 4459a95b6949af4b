// XRC domains that several processes share through a file.

#include <fcntl.h>
#include <sys/stat.h>

#include <deque>

#include "device/support.hpp"

namespace conformance {
namespace {

ibv_xrcd* open_domain(ibv_context* context, int file, int flags) {
  ibv_xrcd_init_attr wish{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file, flags};
  return ibv_open_xrcd(context, &wish);
}

struct DomainFile {
  std::shared_ptr<std::FILE> file = own(std::tmpfile(), std::fclose);
  int fd = fileno(file.get());
};

// A process's place in a domain: a receive queue, and memory for it.
struct Member {
  explicit Member(int file)
      : domain(own(open_domain(node.context.get(), file, O_CREAT), ibv_close_xrcd)) {
    ibv_srq_init_attr_ex wish{.attr = {16, 1},
                              .comp_mask = IBV_SRQ_INIT_ATTR_TM - 1,
                              .srq_type = IBV_SRQT_XRC,
                              .pd = node.domain.get(),
                              .xrcd = domain.get(),
                              .cq = node.receives.get()};
    queue = own(ibv_create_srq_ex(node.context.get(), &wish), ibv_destroy_srq);
  }

  [[nodiscard]] Card card() const {
    Card card = node.card();
    must(ibv_get_srq_num(queue.get(), &card.number));
    return card;
  }
  [[nodiscard]] std::shared_ptr<ibv_qp> make_receiver() const {
    ibv_qp_init_attr_ex wish{
        .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain.get()};
    return own(ibv_create_qp_ex(node.context.get(), &wish), ibv_destroy_qp);
  }
  [[nodiscard]] ibv_qp* open(std::uint32_t number) const {
    ibv_qp_open_attr wish{IBV_QP_OPEN_ATTR_RESERVED - 1, number, domain.get(), nullptr,
                          IBV_QPT_XRC_RECV};
    return ibv_open_qp(node.context.get(), &wish);
  }

  Node node{{.buffer = 4 << 20}};
  std::shared_ptr<ibv_xrcd> domain;
  std::shared_ptr<ibv_srq> queue;
};

// A sender, connected to a receive queue pair of `member`.
struct XrcPair {
  explicit XrcPair(const Member& member) : receiver(member.make_receiver()) {
    connect(receiver.get(), sender.card());
    connect(sender.qp.get(), {receiver->qp_num, sender.card().gid});
  }

  Node sender{{.type = IBV_QPT_XRC_SEND, .buffer = 4 << 20}};
  std::shared_ptr<ibv_qp> receiver;
};

// As perftest does.
TEST(Xrc, EachHalfIgnoresTheOthersAttributes) {
  const DomainFile file;
  const Member member(file.fd);
  const Node sender({.type = IBV_QPT_XRC_SEND});
  const auto receiver = member.make_receiver();
  connect(sender.qp.get(), {receiver->qp_num, sender.card().gid}, {.masks_of = IBV_QPT_RC});
  connect(receiver.get(), sender.card(), {.masks_of = IBV_QPT_RC});
  must(post_receive(member.queue.get(), {}));
  EXPECT_EQ(sender.run({.target = member.card().number}), IBV_WC_SUCCESS);
}

TEST(Xrc, DomainsAreKnownByTheirFileWhichStaysEmpty) {
  const DomainFile file;
  const auto context = open_device();
  EXPECT_NE(error_of(open_domain(context.get(), file.fd, 0)), 0);
  auto first = own(open_domain(context.get(), file.fd, O_CREAT | O_EXCL), ibv_close_xrcd);
  EXPECT_NE(error_of(open_domain(context.get(), file.fd, O_CREAT | O_EXCL)), 0);
  EXPECT_NO_THROW(own(open_domain(context.get(), file.fd, 0), ibv_close_xrcd));
  first.reset();
  EXPECT_NE(error_of(open_domain(context.get(), file.fd, 0)), 0);
  EXPECT_EQ(lseek(file.fd, 0, SEEK_END), 0);
}

TEST(Xrc, OneSenderReachesThreeProcessesThroughOneReceiver) {
  constexpr std::array<std::size_t, 3> kLengths{10, 3'000'000, 9000};
  const DomainFile file;
  std::deque<Child> children;
  for (unsigned index = 0; index < 3; ++index) {
    children.emplace_back([&](const Line& parent) {
      const Member member(file.fd);
      parent.say(member.card());
      const auto receiver = parent.hear<std::uint32_t>();
      for (const std::size_t length : kLengths) {  // Posted late, so the sender meets RNR too.
        must(post_receive(member.queue.get(), {member.node.buffer.part(0, length)}));
        const ibv_wc received = member.node.received();
        EXPECT_EQ(received.byte_len, length);
        EXPECT_EQ(received.qp_num, receiver);
        EXPECT_TRUE(member.node.buffer.holds(pattern(length)));
      }
      parent.say(true);
      parent.hear();
    });
  }
  const Member own_member(file.fd);
  const XrcPair pair(own_member);
  const Node& sender = pair.sender;
  sender.buffer.fill(pattern(kLengths[1]));
  std::vector<Card> cards;
  for (const Child& child : children) {
    cards.push_back(child.hear<Card>());
    child.say(pair.receiver->qp_num);
  }
  for (const std::size_t length : kLengths) {
    for (const Card& card : cards) {
      must(
          post(sender.qp.get(), {.parts = {sender.buffer.part(0, length)}, .target = card.number}));
    }
  }
  for (int i = 0; i < 9; ++i) ASSERT_EQ(next_completion(sender.sends.get()).status, IBV_WC_SUCCESS);

  for (std::size_t i = 0; i < cards.size(); ++i) {
    children[i].hear();
    sender.buffer.fill(Data(kLengths[1]));
    EXPECT_EQ(sender.run({.opcode = IBV_WR_RDMA_READ,
                          .parts = {sender.buffer.part(0, kLengths[1])},
                          .address = cards[i].address,
                          .key = cards[i].key,
                          .target = cards[i].number}),
              IBV_WC_SUCCESS);
    EXPECT_TRUE(sender.buffer.holds(pattern(kLengths[1])));
    children[i].say(true);
    EXPECT_TRUE(children[i].succeeds());
  }
  EXPECT_EQ(sender.run({.target = cards[2].number}), IBV_WC_REM_INV_REQ_ERR);
}

TEST(Xrc, AQueueOfAnotherDomainIsOutOfReach) {
  const DomainFile ours;
  const DomainFile theirs;
  Child child([&](const Line& parent) {
    const Member member(theirs.fd);
    must(post_receive(member.queue.get(), {}));
    parent.say(member.card());
    parent.hear();
  });
  const Member member(ours.fd);
  const Member neighbour(-1);
  must(post_receive(neighbour.queue.get(), {}));
  for (const Card& card : {child.hear<Card>(), neighbour.card()}) {
    EXPECT_EQ(XrcPair(member).sender.run({.target = card.number}), IBV_WC_REM_INV_REQ_ERR);
  }
}

TEST(Xrc, AReceiverLivesWhileAnotherProcessHasItOpen) {
  const DomainFile file;
  Child child([&](const Line& parent) {
    const Member member(file.fd);
    const auto number = parent.hear<std::uint32_t>();
    const Member outsider(-1);
    EXPECT_EQ(error_of(outsider.open(number)), EINVAL);
    const auto opened = own(member.open(number), ibv_destroy_qp);
    EXPECT_EQ(state_of(opened.get()), IBV_QPS_RTS);
    must(post_receive(member.queue.get(), {}));
    parent.say(member.card());
    EXPECT_EQ(member.node.received().qp_num, number);
    parent.hear();
    must(move_to(opened.get(), IBV_QPS_ERR));
    EXPECT_EQ(next_event(member.node.context.get()).element.qp, opened.get());
  });
  const Member member(file.fd);
  XrcPair pair(member);
  const std::uint32_t number = pair.receiver->qp_num;
  child.say(number);
  const Card card = child.hear<Card>();
  pair.receiver.reset();
  EXPECT_EQ(pair.sender.run({.target = card.number}), IBV_WC_SUCCESS);
  child.say(true);
  EXPECT_TRUE(child.succeeds());
  EXPECT_EQ(error_of(member.open(number)), EINVAL);
}

}  // namespace
}  // namespace conformance
