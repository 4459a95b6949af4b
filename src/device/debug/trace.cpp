#include "device/debug/trace.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "base/system_error.hpp"
#include "device/debug/trace_file.hpp"
#include "device/os/diagnostics.hpp"
#include "device/os/reactor.hpp"
#include "device/os/settings.hpp"

namespace verbena::device::trace {
namespace {

// About what Perfetto can still open.
constexpr off_t kLargestFile = off_t{1} << 30;
constexpr unsigned kEventsBetweenChecks = 1024;

std::string in_quotes(std::string_view text) {
  std::string result = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') result += '\\';
    result += letter < ' ' || letter > '~' ? '?' : letter;
  }
  return result + '"';
}

class File {
 public:
  File() {
    const std::string path(environment("VERBENA_TRACE"));
    if (path.empty()) return;
    fd_ = PrivateFd(
        [&] { return open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666); });
    if (!fd_ || !join_writers(fd_.get())) {
      say(concat("cannot trace to ", path, ": ", error_text()));
      return;
    }
    is_open_ = true;
    name("process_name", kProcessTrack, program_invocation_short_name);
    name("thread_name", kProcessTrack, "connections and faults");
  }

  [[nodiscard]] bool is_open() const { return is_open_; }

  void name(std::string_view kind, std::uint32_t track, std::string_view text) {
    add('M', track, kind, concat(R"("args":{"name":)", in_quotes(text), "}"));
  }

  void add(char phase, std::uint32_t track, std::string_view name, std::string_view fields) {
    const std::chrono::nanoseconds now = Clock::now().time_since_epoch();
    // To viewers, thread 0 is the kernel's idle task.
    if (track == kProcessTrack) track = static_cast<std::uint32_t>(process_);
    append(concat(R"({"ph":")", std::string_view(&phase, 1), R"(","name":)", in_quotes(name),
                  R"(,"pid":)", process_, R"(,"tid":)", track, R"(,"ts":)", now.count() / 1000, ".",
                  std::to_string(1000 + now.count() % 1000).substr(1), ",", fields, "},\n"));
  }

 private:
  void append(std::string_view line) {
    if (!is_open_) return;
    const bool is_full =
        events_++ % kEventsBetweenChecks == 0 && lseek(fd_.get(), 0, SEEK_END) > kLargestFile;
    if (!is_full && write_whole(fd_.get(), line)) return;
    if (is_open_.exchange(false)) {
      say(concat("the trace ends here: ", is_full ? "it has reached 1 GiB" : error_text()));
    }
  }

  const pid_t process_ = getpid();
  PrivateFd fd_;
  std::atomic<bool> is_open_ = false;
  std::atomic<unsigned> events_ = 0;
};

void add_span_end(char phase, std::string_view name, std::uint64_t number, std::string_view key,
                  std::string_view value) {
  per_process<File>().add(phase, kProcessTrack, name,
                          concat(R"("cat":"request","id2":{"local":")", Hex{number},
                                 R"("},"args":{")", key, "\":", in_quotes(value), "}"));
}

}  // namespace

bool is_on() { return per_process<File>().is_open(); }

void name_track(std::uint32_t track, std::string_view name) {
  if (is_on()) per_process<File>().name("thread_name", track, name);
}

void mark(std::uint32_t track, std::string_view category, std::string_view name,
          std::string_view detail) {
  if (!is_on()) return;
  per_process<File>().add('i', track, name,
                          concat(R"("s":"t","cat":)", in_quotes(category), R"(,"args":{"detail":)",
                                 in_quotes(detail), "}"));
}

void begin(std::string_view name, std::uint64_t number, std::string_view detail) {
  add_span_end('b', name, number, "detail", detail);
}

void end(std::string_view name, std::uint64_t number, std::string_view outcome) {
  add_span_end('e', name, number, "status", outcome);
}

}  // namespace verbena::device::trace
