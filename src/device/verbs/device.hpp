#pragma once

#include <memory>

#include "device/os/fork.hpp"
#include "device/os/settings.hpp"
#include "device/verbs/provider.hpp"

namespace verbena::device {

inline constexpr int kGidCount = 2;
inline constexpr std::uint16_t kDefaultPartition = 0xffff;

// verbena0 in this process: its settings, its one port with its GIDs, and its provider. It never
// changes once it is made, so any thread may use it.
class Device {
 public:
  // The first call in a process reads the settings, and so may refuse.
  static const Device& instance();
  // Does nothing unless this process has used the device.
  static void on_exit();

  // All but `port_attributes` need no settings, so that listing devices never fails.
  static ibv_device* c();
  static ibv_device_attr_ex attributes();
  static void check_port(std::uint32_t port);
  static ibv_port_attr port_attributes(std::uint32_t port);
  // The index that suits traffic from an address of this family.
  static std::uint8_t gid_index_for(const SocketAddress& address);

  [[nodiscard]] Gid gid_at(std::uint32_t index) const;
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] Provider& provider() const { return *provider_; }

 private:
  const Origin origin_;
  const Settings settings_ = Settings::read();
  const std::unique_ptr<Provider> provider_ = make_provider(settings_);
};

}  // namespace verbena::device
