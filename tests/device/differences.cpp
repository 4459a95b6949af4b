// The conformance tests' main, and where Soft-RoCE (Linux 6.1, rdma-core 44) or our own RoCE link
// does not do what they expect. With --soft-roce or --roce-link those tests are left out.

#include <array>
#include <iostream>
#include <span>
#include <string>
#include <string_view>

#include <gtest/gtest.h>

namespace {

struct Difference {
  std::string_view tests;  // A GoogleTest filter.
  std::string_view reason;
};

constexpr std::array kOfSoftRoce = std::to_array<Difference>({
    // It lacks the feature.
    {"Xrc.*", "it has no XRC"},
    {"Regions.CanBeRegisteredAgain*", "it has no re-registration"},
    {"CompletionQueues.Stamp*", "it has no time stamps"},
    {"Regions.OnDemand*", "it has no on-demand paging"},
    {"RemoteAccess.FailureStops*:CompletionQueues.Overrun*:SharedQueues.KeepTheir*",
     "it raises no QP_ACCESS_ERR, QP_FATAL or QP_LAST_WQE_REACHED"},
    {"Manager.ConnectsOverIpv6*", "it is not on the loopback interface"},
    {"Datagrams.ReachAGroup*", "a group attached by hand does not get its sender's datagram"},

    // It departs from the manual pages or the InfiniBand specification.
    {"States.ErrorFlushes*", "it does not flush all that is posted in the error state"},
    {"States.Draining*", "it reports the drain while a send is still being retried"},
    {"Atomics.MustBeAligned", "its library refuses the post instead"},
    {"LocalAccess.IsChecked*:Receive.TooShort*:Receive.WithABadKey*",
     "it gives LOC_QP_OP_ERR and REM_OP_ERR where a more exact status is due"},
    {"Receive.ThatARefused*",
     "it gives the receive a requester's status, and acknowledges a SEND that invalidates nothing"},
    {"Datagrams.TooLong*", "it fails the receive with LOC_QP_OP_ERR"},
    {"Unreliable.*", "it takes a READ on UC, and fails the queue pair"},
    {"Datagrams.BeyondTheMtu*", "it drops the datagram and reports success"},
    {"Windows.OfTypeOne*", "it lets a WRITE run past the window's end"},
    {"Windows.OfTypeTwo*", "it does not set IBV_WC_WITH_INV"},
    {"Builders.*", "after a refused batch, the next does not complete"},
    {"Manager.DestroyingAnId*:Processes.ADeadPeerDisconnects*:Processes.ASilentPeer*",
     "it retries for ever with the manager's default retry count of 7"},
    {"Manager.TellsTheListener*", "the passive end hears nothing of it"},

    // Both are allowed, or ours is a promise of our own.
    {"CompletionEvents.ComeForA*", "it raises an event only for a new completion"},
    {"Datagrams.SayInTheServiceLevel*", "it reports a service level of 0"},
    {"Queues.GetTheirPlaces*", "it frees a place on completion rather than on polling"},
    {"RemoteAccess.ToMemoryThatWasUnmapped*", "it pins the pages, so the access succeeds"},
    {"Peer.ConnectedToAnother*", "its packets do not say which queue pair sent them"},
    {"Regions.HaveKeys*", "its keys count up"},
    {"Objects.NullStale*:Manager.RefusesCalls*", "the real libraries crash on such arguments"},
    {"Fork.*", "a child shares its parent's kernel objects, and cannot post on a new one"},
    {"Manager.GivesUp*:Grace.*", "the tests use settings of ours"},
    {"Scale.*:Device.RunsOutOf*", "these would take too long in an emulated guest"},
});

constexpr std::array kOfTheRoceLink = std::to_array<Difference>({
    {"Peer.ConnectedToAnother*", "a packet does not say which queue pair sent it"},
    {"Send.OfMegabytesArrivesOnUc*", "nothing keeps a UC sender from filling the peer's socket"},
    {"Xrc.OneSenderReachesThree*:Xrc.AReceiverLives*",
     "an XRC receive queue pair serves only the process that made it"},
    {"Grace.*", "it has no RNR grace"},
});

void leave_out(std::span<const Difference> differences) {
  std::string filter = GTEST_FLAG_GET(filter);
  filter += filter.find('-') == std::string::npos ? "-" : ":";
  for (const Difference& difference : differences) {
    std::cout << "left out: " << difference.tests << ": " << difference.reason << '\n';
    filter += std::string(difference.tests) + ":";
  }
  GTEST_FLAG_SET(filter, filter);
}

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const std::string_view option = argc == 2 ? argv[1] : "";
  if (option == "--soft-roce") leave_out(kOfSoftRoce);
  if (option == "--roce-link") leave_out(kOfTheRoceLink);
  return RUN_ALL_TESTS();
}
