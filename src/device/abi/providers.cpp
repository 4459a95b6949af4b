// The one place outside a provider's folder that names it.

#include "device/os/settings.hpp"
#include "device/roce/provider.hpp"
#include "device/stream/provider.hpp"

namespace verbena::device {

std::unique_ptr<Provider> make_provider(const Settings& settings) {
  if (settings.uses_roce) return roce::make_roce_provider();
  return std::make_unique<StreamProvider>();
}

}  // namespace verbena::device
