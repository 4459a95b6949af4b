#include "device/stream/link/listener.hpp"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "device/os/diagnostics.hpp"
#include "device/os/sockets.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device {
namespace {

// Past this many links that have not greeted, the oldest is dropped, so that idle strangers cannot
// keep a real peer out. It leaves descriptors for the peers that do greet, and for the program.
std::size_t most_pending_links() {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  return std::clamp<std::size_t>(descriptors.rlim_cur / 2, 16, 512);
}

constexpr auto kGreetingTime = std::chrono::seconds(10);
constexpr auto kFirstShortageRetry = std::chrono::microseconds(200);
constexpr auto kLongestShortageRetry = std::chrono::milliseconds(50);

PrivateFd connect_on_this_host(const SocketAddress& destination) {
  if (!Device::instance().settings().allows_local_link || !is_on_this_host(destination)) return {};
  const SocketAddress any = SocketAddress::any(destination.family()).with_port(destination.port());
  for (const SocketAddress& address : {destination, any}) {
    if (PrivateFd socket = connect_locally(local_name(address))) return socket;
  }
  return {};
}

}  // namespace

// Handles a link until its first frame.
class Listener::PendingLink final : public LinkHandler {
 public:
  explicit PendingLink(std::shared_ptr<Listener> listener) : listener_(std::move(listener)) {}

  bool on_frame(Link& link, wire::Kind kind, Bytes body) override {
    Bytes rest = body;
    const auto greeting = wire::take<wire::Greeting>(rest);
    if (!greeting || greeting->magic != wire::kMagic) return false;
    if (!link.agree_with({wire::kMagic, greeting->version, greeting->version, 0})) return false;
    const auto listener = listener_;
    const auto owned = std::static_pointer_cast<Link>(link.shared_from_this());
    listener->forget(link);
    link.close_at(kNever);
    link.set_handler(Link::Role::kControl, nullptr);
    link.set_handler(Link::Role::kTraffic, nullptr);
    return listener->acceptor_(owned, kind, body);
  }

  void on_closed(Link& link, int /*error*/) override { listener_->forget(link); }

 private:
  std::shared_ptr<Listener> listener_;
};

Listener::Listener(PrivateFd socket, bool is_local, Acceptor acceptor)
    : is_local_(is_local), acceptor_(std::move(acceptor)), socket_(std::move(socket)) {}

Listener::Handle Listener::start(PrivateFd socket, bool is_local, Acceptor acceptor) {
  const int fd = socket.get();
  const auto listener =
      std::make_shared<Listener>(std::move(socket), is_local, std::move(acceptor));
  listener->watch(fd, EPOLLIN);
  return {listener.get(), Closer{listener}};
}

Listener::Handle Listener::on_tcp(PrivateFd socket, Acceptor acceptor) {
  listen_tcp(socket.get());
  return start(std::move(socket), false, std::move(acceptor));
}

Listener::Handle Listener::on_local(const std::string& name, Acceptor acceptor) {
  PrivateFd socket = listen_locally(name);
  return socket ? start(std::move(socket), true, std::move(acceptor)) : nullptr;
}

void Listener::Closer::operator()(Listener* listener) const {
  std::unique_lock lock(listener->mutex_);
  listener->socket_.reset();
  const auto pending_links = std::move(listener->pending_links_);
  lock.unlock();
  for (const auto& link : pending_links) link->drop();
}

void Listener::on_wake() {
  const PendingSetup setup;
  const std::scoped_lock lock(mutex_);
  // A few at a time, so that greetings are read as fast as links come.
  for (int count = 0; count < 16; ++count) {
    if (!socket_) return;
    PrivateFd socket = PrivateFd::using_reserve(
        [this] { return accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); },
        kReservedForNewLinks);
    if (socket) {
      short_since_.reset();
      admit(std::move(socket));
    } else if (errno == EAGAIN) {
      return;
    } else if (errno != ECONNABORTED) {
      return wait_for_descriptor(errno);
    }
  }
  wake_soon();
}

// The links that have the reserve's descriptors usually give them back at once.
void Listener::wait_for_descriptor(int error) {
  // The kernel looks for a descriptor before it looks for a link.
  pollfd waiting{.fd = socket_.get(), .events = POLLIN};
  if (poll(&waiting, 1, 0) == 0) return short_since_.reset();
  const auto now = Clock::now();
  if (!short_since_) short_since_ = now;
  const Clock::duration waited = now - *short_since_;
  if (waited > kLongestShortageRetry && !std::exchange(has_explained_shortage_, true)) {
    explain("accepting a peer's link gives ", error_name(error), ": ",
            describe(VerbsError{error, "the link has to wait"}), " (said once)");
  }
  wake_at(now + std::clamp<Clock::duration>(waited, kFirstShortageRetry, kLongestShortageRetry));
}

void Listener::admit(PrivateFd socket) try {
  if (is_local_ && !peer_of_user(socket.get(), user_)) return;
  const auto link = std::make_shared<Link>(is_local_ ? accept_local_stream(std::move(socket))
                                                     : make_tcp_stream(std::move(socket)));
  const auto pending = std::make_shared<PendingLink>(shared_as<Listener>());
  link->set_handler(Link::Role::kControl, pending);
  link->set_handler(Link::Role::kTraffic, pending);
  link->close_at(Clock::now() + kGreetingTime);
  link->start();
  pending_links_.push_back(link);
  if (pending_links_.size() > most_pending_links()) {
    pending_links_.front()->drop();
    pending_links_.pop_front();
  }
} catch (const VerbsError& failure) {
  explain("a peer's link is dropped with ", error_name(failure.error), ": ", describe(failure));
}

void Listener::forget(const Link& link) {
  const std::scoped_lock lock(mutex_);
  pending_links_.remove_if([&link](const auto& pending) { return pending.get() == &link; });
}

std::string local_name(const SocketAddress& address) {
  return wire::kLocalPrefix + address.numeric_text();
}

std::shared_ptr<Link> dial(const SocketAddress& destination, PrivateFd tcp_socket) {
  if (PrivateFd socket = connect_on_this_host(unmapped(destination))) {
    tcp_socket.reset();
    return std::make_shared<Link>(dial_local_stream(std::move(socket)));
  }
  if (!tcp_socket) tcp_socket = open_socket(destination.family(), SOCK_STREAM, Reserve::kUse);
  // Otherwise TCP's TIME_WAIT keeps everyone from binding the port for a minute after the link.
  set_option(tcp_socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  return std::make_shared<Link>(make_tcp_stream(std::move(tcp_socket), destination));
}

}  // namespace verbena::device
