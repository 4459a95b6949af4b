#include "device/verbs/xrc_domain.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <string>

#include "device/os/random.hpp"
#include "device/verbs/queue_pair.hpp"

namespace verbena::device {
namespace {

// Far beyond any byte that the program might lock.
constexpr off_t kLockedByte = 0x7665'7262'656e'6100;

struct flock lock_of_type(short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = kLockedByte, .l_len = 1};
}

}  // namespace

ibv_xrcd* XrcDomain::open(ibv_context* context, const ibv_xrcd_init_attr& wish) {
  objects::find<Context>(context);
  require(wish.comp_mask < IBV_XRCD_INIT_ATTR_RESERVED, EOPNOTSUPP, "a comp_mask bit is unknown");
  require(wish.comp_mask == (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS), EINVAL,
          "both the descriptor and the flags must be given");
  auto domain = std::make_shared<XrcDomain>();
  domain->domain_.context = context;
  if (wish.fd == -1) {
    require((wish.oflags & O_CREAT) != 0, EINVAL, "a domain without a file needs O_CREAT");
    domain->id_ = {UINT64_MAX, random_value<std::uint64_t>()};
  } else {
    domain->join_file(wish.fd, wish.oflags);
  }
  return objects::add(domain, {context});
}

void XrcDomain::join_file(int fd, int flags) {
  struct stat status{};
  checked(fstat(fd, &status), "the domain's descriptor is not open");
  id_ = {status.st_dev, status.st_ino};
  // Opened anew, since the lock belongs to the opening, which a duplicate would share.
  const std::string path = "/proc/self/fd/" + std::to_string(fd);
  file_ = PrivateFd([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  checked(file_.get(), "cannot open the domain's file for reading");

  struct flock other = lock_of_type(F_WRLCK);
  checked(fcntl(file_.get(), F_OFD_GETLK, &other), "cannot ask for locks on the domain's file");
  const bool exists = other.l_type != F_UNLCK;
  require(exists || (flags & O_CREAT) != 0, EAGAIN, "the file has no domain, and O_CREAT is unset");
  require(!exists || (flags & O_EXCL) == 0, EINVAL, "the file has a domain, and O_EXCL is set");
  struct flock own = lock_of_type(F_RDLCK);
  checked(fcntl(file_.get(), F_OFD_SETLK, &own), "cannot lock the domain's file");
}

void XrcDomain::adopt(const std::shared_ptr<QueuePair>& queue_pair) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(queue_pairs_, [](const auto& known) { return known.expired(); });
  queue_pairs_.push_back(queue_pair);
}

void XrcDomain::retire() {
  if (origin_.is_inherited()) return;
  for (const auto& known : queue_pairs_) {
    if (const auto queue_pair = known.lock()) queue_pair->shut_down();
  }
  file_.reset();
  lease_.reset();
}

}  // namespace verbena::device
