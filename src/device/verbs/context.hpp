#pragma once

#include <memory>

#include <infiniband/verbs.h>

#include "device/os/event_queue.hpp"
#include "device/os/reactor.hpp"
#include "device/verbs/limits.hpp"
#include "device/verbs/objects.hpp"

namespace verbena::device {

class Context final : public Object, public std::enable_shared_from_this<Context> {
 public:
  static constexpr Kind kKind{"ibv_context"};

  explicit Context(const verbs_context& operations) : verbs_(operations) {
    // There is no kernel to command, but programs expect a descriptor that they can duplicate.
    c()->cmd_fd = c()->async_fd = events_.fd();
  }

  ibv_context* c() { return &verbs_.context; }

  // Lets it hear of a fault that takes the port down.
  void watch_port();
  void retire() override { lease_.reset(); }

  // The caller has read a token from the descriptor.
  std::optional<ibv_async_event> take_event() {
    const auto taken = events_.take([](const Event& event) {
      if (event.held != nullptr) event.held->add();
    });
    return taken ? std::optional(taken->event) : std::nullopt;
  }

 private:
  friend class AsyncEvents;
  struct Event {
    ibv_async_event event;
    UnacknowledgedEvents* held;  // Null for the port's.
  };

  verbs_context verbs_;
  EventQueue<Event> events_;
  std::optional<Reactor::Lease> lease_;
};

// With its table of operations, which abi/context_operations.cpp fills in.
ibv_context* open_context();

// One object's asynchronous events. Its owner stops raising them before it withdraws them.
class AsyncEvents {
 public:
  using Element = decltype(ibv_async_event::element);

  AsyncEvents(std::shared_ptr<Context> context, Element element)
      : context_(std::move(context)), element_(element) {}

  void raise(ibv_event_type type) { context_->events_.push({{element_, type}, &held_}); }
  void withdraw() {
    context_->events_.withdraw(
        [this](const Context::Event& event) { return event.held == &held_; });
  }
  UnacknowledgedEvents& held() { return held_; }

 private:
  std::shared_ptr<Context> context_;
  Element element_;
  UnacknowledgedEvents held_;
};

// Its handle is the number by which keys and queue pairs know it.
class ProtectionDomain final : public Object {
 public:
  static constexpr Kind kKind{"ibv_pd", limits::kDomains};

  static ibv_pd* create(ibv_context* context) {
    objects::find<Context>(context);
    auto domain = std::make_shared<ProtectionDomain>();
    domain->domain_.context = context;
    return objects::add(domain, {context});
  }

  ibv_pd* c() { return &domain_; }

 private:
  ibv_pd domain_{};
};

}  // namespace verbena::device
