// Peers of earlier and later releases, played frame by frame.

#include "device/own_process.hpp"
#include "device/stream/raw_peer.hpp"

namespace conformance {
namespace {

using testing::HasSubstr;
using wire::Kind;

constexpr std::uint16_t kWrongVersion = 31;
constexpr wire::ConnParams kParams{.queue_pair = 77, .queue_pair_type = IBV_QPT_RC, .gid = {1}};
// Releases to come: one that still speaks our version, and one that has dropped it.
constexpr wire::Offer kLater{.oldest = 2, .newest = 7, .capabilities = UINT32_MAX};
constexpr wire::Offer kMuchLater{.oldest = 5, .newest = 7};
constexpr const char* kBothRanges =
    "speaks versions 5 to 7 of the link protocol, and this one 2 to 2";

void send_offer(const RawPeer& peer, const wire::Offer& offer) {
  peer.send_frame(Kind::kPadding, offer, Data(20, 0xee));  // With fields that we do not know.
}

void expect_our_offer(const RawPeer& peer) {
  const auto offer = peer.expect_frame<wire::Offer>(Kind::kPadding);
  EXPECT_EQ(offer.magic.value(), wire::kMagic);
  EXPECT_EQ(offer.oldest.value(), 2);
  EXPECT_EQ(offer.newest.value(), wire::kNewestVersion);
  EXPECT_EQ(offer.capabilities.value(), wire::kCapabilities);
}

void send_request(const RawPeer& peer, std::uint32_t version) {
  peer.send_frame(Kind::kConnect, wire::Connect{.greeting = {.version = version},
                                                .port_space = RDMA_PS_TCP,
                                                .params = kParams});
}

void expect_delivery(const RawPeer& from, const Id& to) {
  const Buffer buffer(to->pd, 4096);
  must(post_receive(to->qp, {buffer.part(0, 100)}));
  from.send_frame(Kind::kRequest,
                  wire::Request{wire::Operation::kSend, wire::Request::kRestart, 100},
                  pattern(100));
  EXPECT_EQ(next_completion(to->recv_cq).status, IBV_WC_SUCCESS);
  EXPECT_TRUE(buffer.holds(pattern(100)));
}

// The device has dialled a scripted listener, which has read the opening frames.
struct Dialled {
  Dialled() {
    expect_our_offer(peer);
    // Release 0.1 refuses any other number here.
    EXPECT_EQ(peer.expect_frame<wire::Connect>(Kind::kConnect).greeting.version.value(), 2);
  }

  std::uint16_t listen_on_tcp() const {
    Address address;
    socklen_t size = sizeof(sockaddr_in);
    must(bind(listener.get(), address.get(), size) || listen(listener.get(), 1) ||
         getsockname(listener.get(), address.get(), &size));
    return ntohs(address.storage.sin6_port);
  }

  verbena::UniqueFd listener{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  Channel events;
  Id client = start_connecting(events, listen_on_tcp());
  RawPeer peer{listener};
};

TEST(Versions, TheNewestAndTheCapabilitiesThatBothHaveAreChosen) {
  const wire::Offer older{.oldest = 2, .newest = 4, .capabilities = 0b011};
  const wire::Offer newer{.oldest = 3, .newest = 6, .capabilities = 0b110};
  for (const auto& agreed : {wire::agree(older, newer), wire::agree(newer, older)}) {
    EXPECT_EQ(agreed.value().version, 4);
    EXPECT_EQ(agreed.value().capabilities, 0b010);
  }
  EXPECT_FALSE(wire::agree(older, kMuchLater));
  EXPECT_FALSE(wire::agree(kMuchLater, older));
}

TEST(Versions, ALaterReleaseAndTheFirstAreBothAccepted) {
  for (const bool offers : {true, false}) {
    const Channel events;
    const Id listener = events.listen();
    const RawPeer peer(port_of(listener));
    if (offers) send_offer(peer, kLater);
    send_request(peer, 2);
    const Id server = accept_next(events);
    if (offers) expect_our_offer(peer);
    EXPECT_EQ(peer.expect_frame<wire::ConnParams>(Kind::kAccept).queue_pair.value(),
              server->qp->qp_num);
    peer.send_frame(Kind::kReady, std::uint8_t{});
    events.expect(RDMA_CM_EVENT_ESTABLISHED);
    expect_delivery(peer, server);
  }
}

TEST(Versions, ALaterReleaseAndTheFirstCanBothBeDialled) {
  for (const bool offers : {true, false}) {
    const Dialled dialled;
    if (offers) send_offer(dialled.peer, kLater);
    dialled.peer.send_frame(Kind::kAccept, kParams);
    dialled.peer.send_frame(Kind::kReady, std::uint8_t{});
    dialled.events.expect(RDMA_CM_EVENT_ESTABLISHED);
    expect_delivery(dialled.peer, dialled.client);
  }
}

TEST(Versions, AreAgreedBetweenQueuePairsThatAreConnectedByHand) {
  const Node node;
  connect(node.qp.get(), {77, node.card().gid});
  const RawPeer peer(node.qp->qp_num >> 8);
  send_offer(peer, kLater);
  peer.send_frame(
      Kind::kHello,
      wire::Hello{.target = node.qp->qp_num, .source = 77, .queue_pair_type = IBV_QPT_RC});
  expect_our_offer(peer);
  EXPECT_NO_THROW(peer.expect_frame<wire::AckTotal>(Kind::kWelcome));
}

TEST(Versions, AListenerThatRefusesNamesBothRanges) {
  const std::string said = in_own_process({{"VERBENA_CHECK", "1"}}, [] {
    const Channel events;
    const Id listener = events.listen();
    const RawPeer peer(port_of(listener));
    send_offer(peer, kMuchLater);
    send_request(peer, 5);
    expect_our_offer(peer);
    EXPECT_EQ(peer.expect_frame<wire::Reject>(Kind::kReject).reason.value(), kWrongVersion);
    EXPECT_EQ(peer.read_to_end(false), Data());
    EXPECT_FALSE(is_readable(events.channel->fd, 0ms));
  });
  EXPECT_THAT(said, HasSubstr(kBothRanges));
}

TEST(Versions, ADiallerThatIsRefusedNamesBothRanges) {
  const std::string said = in_own_process({{"VERBENA_CHECK", "1"}}, [] {
    const Dialled dialled;
    send_offer(dialled.peer, kMuchLater);
    dialled.peer.send_frame(Kind::kReject, wire::Reject{kWrongVersion});
    EXPECT_EQ(dialled.events.expect(RDMA_CM_EVENT_REJECTED).status, kWrongVersion);
  });
  EXPECT_THAT(said, HasSubstr(kBothRanges));
}

TEST(Versions, APeerWithoutAnOfferIsJudgedByItsGreeting) {
  const Channel events;
  const Id listener = events.listen();
  const RawPeer peer(port_of(listener));
  send_request(peer, 1);
  EXPECT_EQ(peer.read_to_end(false), (Data{3, 0, 0, 2, 0, kWrongVersion}));
}

}  // namespace
}  // namespace conformance
