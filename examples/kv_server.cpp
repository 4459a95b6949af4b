// A key-value server that moves itself to another process while its clients keep writing. It has
// one thread and one event loop, in which the engine's hooks run too.
//
//   kv_server serve 7000 &               listens for clients on 127.0.0.1:7000
//   kv_server await 127.0.0.1:4444 &     waits to become that server
//
// Clients send lines: "SET key value", "GET key", or "MOVE 127.0.0.1:4444". The pause closes their
// connections; they connect again, and repeat what was not answered.

#include <err.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <iostream>
#include <map>
#include <sstream>
#include <utility>
#include <verbena/verbena.hpp>

namespace {

int checked(int result, const char* action) {
  if (result < 0) err(1, "%s", action);
  return result;
}

// A hash table with no pointers in it, so that it works at any address. It logs the pages that it
// writes, and so can move even where userfaultfd is forbidden.
class Table {
 public:
  Table() {
    void* pages = mmap(nullptr, kSlots * sizeof(Slot), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    checked(pages == MAP_FAILED ? -1 : 0, "mmap");
    slots_ = {static_cast<Slot*>(pages), kSlots};
  }
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table() { munmap(slots_.data(), slots_.size_bytes()); }

  bool set(const std::string& key, const std::string& value) {
    Slot* slot = find(key);
    if (slot == nullptr || value.size() >= slot->value.size()) return false;
    *slot = {};
    key.copy(slot->key.data(), key.size());
    value.copy(slot->value.data(), value.size());
    const std::size_t page = (slot - slots_.data()) * sizeof(Slot) / getpagesize();
    written_[page / 64] |= std::uint64_t{1} << page % 64;
    return true;
  }

  std::optional<std::string> get(const std::string& key) {
    const Slot* slot = find(key);
    if (slot == nullptr || slot->key[0] == '\0') return std::nullopt;
    return slot->value.data();
  }

  std::span<std::byte> memory() { return std::as_writable_bytes(slots_); }
  void take_written(std::span<std::uint64_t> bitmap) {
    for (std::size_t i = 0; i < bitmap.size(); ++i) bitmap[i] = std::exchange(written_[i], 0);
  }

 private:
  static constexpr std::size_t kSlots = 1 << 19;
  struct Slot {
    std::array<char, 64> key;
    std::array<char, 192> value;
  };

  // The key's slot, or the free one where it belongs.
  Slot* find(const std::string& key) {
    if (key.empty() || key.size() >= sizeof(Slot::key)) return nullptr;
    const std::size_t start = std::hash<std::string>()(key);
    for (std::size_t probe = 0; probe < 1000; ++probe) {
      Slot& slot = slots_[(start + probe) % kSlots];
      if (slot.key[0] == '\0' || key == slot.key.data()) return &slot;
    }
    return nullptr;
  }

  std::span<Slot> slots_;
  std::vector<std::uint64_t> written_ = std::vector<std::uint64_t>(kSlots / 64);
};

class Server {
 public:
  // A server that cannot listen is of no use, so a failure ends the process.
  void open(std::uint16_t port) {
    port_ = port;
    listener_ = checked(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket");
    const int yes = 1;
    setsockopt(listener_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    checked(bind(listener_, reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind");
    checked(listen(listener_, 64), "listen");
    std::cerr << "serving on port " << port << '\n';
  }

  void await(const char* address) {
    auto receiver = verbena::Receiver::listen(address);
    if (!receiver) throw std::runtime_error(receiver.error().message);
    std::cerr << "waiting at " << receiver->address() << '\n';
    const verbena::Report report = receiver->receive(
        {.place = [&](auto) { return std::vector<verbena::DestinationRegion>{{table_.memory()}}; },
         .load_state = [&](std::span<const std::byte> state) -> verbena::Result<> {
           if (state.size() != sizeof port_)
             return verbena::fail(verbena::ErrorCode::kApplication, "it is another program");
           std::memcpy(&port_, state.data(), sizeof port_);
           return {};
         },
         .resume = [this] { open(port_); }});
    if (report.error) throw std::runtime_error(report.error->message);
  }

  // Returns once the server has moved away.
  void run() {
    while (true) {
      std::vector<pollfd> events{{move_ ? move_->fd() : -1, POLLIN, 0}, {listener_, POLLIN, 0}};
      for (const auto& [client, input] : clients_) events.push_back({client, POLLIN, 0});
      poll(events.data(), events.size(), -1);
      for (const pollfd& event : std::span(events).subspan(2)) {
        if (event.revents != 0) serve(event.fd);
      }
      if (const int client = accept4(listener_, nullptr, nullptr, SOCK_NONBLOCK); client >= 0) {
        clients_[client] = "";
      }
      if (events[0].revents != 0 && has_moved()) return;
    }
  }

 private:
  bool has_moved() {
    const std::optional<verbena::Report> report = move_->poll();
    if (!report) return false;
    move_.reset();
    // Serving on could make two servers, so a real one would ask its operator.
    if (report->status == verbena::Status::kInDoubt)
      throw std::runtime_error(report->error->message);
    if (report->error) std::cerr << "staying here: " << report->error->message << '\n';
    if (!report->error)
      std::cerr << "moved, with a pause of " << report->downtime.count() / 1000 << " us\n";
    return !report->error;
  }

  bool start_moving(const std::string& address) {
    if (move_) return false;
    auto move = verbena::Migration::send(
        {.regions = {{.name = "table", .memory = table_.memory()}},
         .pause = [this] { return close_all(), verbena::Result<>(); },
         .save_state =
             [this] {
               const auto bytes = std::as_bytes(std::span(&port_, 1));
               return std::vector(bytes.begin(), bytes.end());
             },
         .resume = [this] { open(port_); },
         .tracking = verbena::Tracking::kBitmap,
         .collect_dirty =
             [this](auto, auto log) { return table_.take_written(log), verbena::Result<>(); }},
        address);
    if (move) move_ = std::move(*move);
    return move.has_value();
  }

  // With no client left, nothing is written or acknowledged any more.
  void close_all() {
    close(std::exchange(listener_, -1));
    for (const auto& [client, input] : std::exchange(clients_, {})) close(client);
  }

  void serve(int client) {
    std::array<char, 4096> bytes{};
    const ssize_t size = read(client, bytes.data(), bytes.size());
    std::string& input = clients_[client].append(bytes.data(), std::max<ssize_t>(size, 0));
    std::string output;
    for (std::size_t end = 0; (end = input.find('\n')) != std::string::npos;) {
      output += answer(std::istringstream(input.substr(0, end))) + '\n';
      input.erase(0, end + 1);
    }
    // A client that has left, sends no lines, or reads no answers is dropped.
    if (size <= 0 || input.size() > bytes.size() ||
        send(client, output.data(), output.size(), MSG_NOSIGNAL) != std::ssize(output)) {
      clients_.erase(client);
      close(client);
    }
  }

  std::string answer(std::istringstream line) {
    std::string verb;
    std::string key;
    std::string value;
    line >> verb >> key >> value;
    if (verb == "SET") return table_.set(key, value) ? "OK" : "ERROR it does not fit";
    if (verb == "GET") return table_.get(key).value_or("NONE");
    if (verb == "MOVE") return start_moving(key) ? "OK" : "ERROR it is moving already";
    return "ERROR say SET, GET or MOVE";
  }

  Table table_;
  std::uint16_t port_ = 0;
  int listener_ = -1;
  std::map<int, std::string> clients_;  // Each with its unfinished line.
  std::optional<verbena::Migration> move_;
};

}  // namespace

int main(int count, char** words) try {
  if (count != 3) throw std::invalid_argument("usage: kv_server serve PORT, or await ADDRESS");
  Server server;
  if (std::string_view(words[1]) == "await") {
    server.await(words[2]);
  } else {
    server.open(static_cast<std::uint16_t>(std::stoi(words[2])));
  }
  server.run();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
