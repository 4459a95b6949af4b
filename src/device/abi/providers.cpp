// The one place outside a provider's folder that names it.

#include "device/stream/provider.hpp"

namespace verbena::device {

std::unique_ptr<Provider> make_provider(const Settings& /*settings*/) {
  return std::make_unique<StreamProvider>();
}

}  // namespace verbena::device
