/* Verbena's C API: live migration of a program's memory over RDMA. It wraps the C++ API, whose
 * headers say more about each field. Link with `pkg-config --libs verbena`.
 *
 * Structures start with their own size, so that later releases can add fields. Clear one, set
 * `struct_size` to its sizeof, and fill in what you need: zero is always the default.
 *
 * A call that fails leaves its cause for verbena_last_error on the calling thread. Structures and
 * strings are copied, but regions and `user` must last as long as the migration or receiver. One
 * thread at a time may use a receiver or a migration. Later releases may add error codes, but no
 * status. The library prints nothing and installs no signal handler.
 */
#ifndef VERBENA_VERBENA_H
#define VERBENA_VERBENA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Rises whenever a function or a field is added. */
#define VERBENA_API_LEVEL 3

/* Room for the text of a key, with its NUL. */
#define VERBENA_KEY_TEXT_SIZE 128

#ifdef __cplusplus
extern "C" {
#endif

typedef enum verbena_code {
  VERBENA_OK = 0,
  VERBENA_ERROR_INVALID_ARGUMENT = 1, /* The caller asked for something impossible. */
  VERBENA_ERROR_UNSUPPORTED = 2,      /* This kernel or device lacks a feature. */
  VERBENA_ERROR_SYSTEM = 3,           /* A resource ran out, or a system call failed. */
  VERBENA_ERROR_UNREACHABLE = 4,      /* The address does not resolve, is in use, or is deaf. */
  VERBENA_ERROR_REFUSED = 5,          /* The peer declined, or its regions do not match. */
  VERBENA_ERROR_PEER_FAILED = 6,      /* The link broke, or the peer failed. */
  VERBENA_ERROR_TIMED_OUT = 7,
  VERBENA_ERROR_NOT_CONVERGING = 8, /* Memory is dirtied faster than the link carries it. */
  VERBENA_ERROR_CANCELLED = 9,
  VERBENA_ERROR_APPLICATION = 10 /* A hook failed. */
} verbena_code;

/* Who owns the workload. All but the first and the last come with an error. */
typedef enum verbena_status {
  VERBENA_COMPLETED = 0,  /* The destination. */
  VERBENA_FAILED = 1,     /* The source, where it is running. */
  VERBENA_CANCELLED = 2,  /* Likewise. */
  VERBENA_IN_DOUBT = 3,   /* The source is paused and whole; the destination may be running. */
  VERBENA_INCOMPLETE = 4, /* The destination, which lacks pages for good. */
  VERBENA_UNDER_WAY = 100 /* Only from verbena_migration_poll. */
} verbena_status;

typedef enum verbena_device {
  VERBENA_DEVICE_AUTO = 0,
  VERBENA_DEVICE_SYSTEM = 1,
  VERBENA_DEVICE_SOFT = 2
} verbena_device;

/* How the software device reaches its peer. */
typedef enum verbena_link {
  VERBENA_LINK_AUTO = 0, /* As VERBENA_LINK says; without that, by shared memory or TCP. */
  VERBENA_LINK_ROCE = 1  /* By RoCE v2 on UDP, so the peer may be on a kernel's RDMA stack. */
} verbena_link;

/* Postcopy needs the consent of both ends, because losing the source then loses the workload. */
typedef enum verbena_mode {
  VERBENA_MODE_PRECOPY = 0,
  VERBENA_MODE_POSTCOPY = 1,
  VERBENA_MODE_AUTO = 2
} verbena_mode;

typedef enum verbena_tracking {
  VERBENA_TRACKING_AUTO = 0,
  VERBENA_TRACKING_ASYNCHRONOUS = 1,
  VERBENA_TRACKING_SYNCHRONOUS = 2,
  VERBENA_TRACKING_BITMAP = 3, /* `collect_dirty` alone, as with KVM's dirty log. */
  VERBENA_TRACKING_NONE = 4    /* The memory does not change. */
} verbena_tracking;

typedef enum verbena_security {
  VERBENA_SECURITY_NONE = 0,
  VERBENA_SECURITY_AUTHENTICATED = 1, /* Pages travelled plain. */
  VERBENA_SECURITY_ENCRYPTED = 2
} verbena_security;

typedef enum verbena_protocol {
  VERBENA_PROTOCOL_VERBENA = 0,
  VERBENA_PROTOCOL_QEMU = 1
} verbena_protocol;

typedef struct verbena_receiver verbena_receiver;
typedef struct verbena_migration verbena_migration;
typedef struct verbena_steering verbena_steering;

/* The library fills these four in, and owns them. */
typedef struct verbena_progress {
  size_t struct_size;
  bool is_postcopy;
  uint32_t round;      /* The first is 1. */
  uint64_t round_size; /* Bytes that this round covers, */
  uint64_t round_done; /* and those of them that are in place. */
  double rate;         /* Both in bytes a second. */
  double dirty_rate;
  int64_t time_left_ms; /* -1 while it is unknown. */
  uint64_t elapsed_ns;
  uint64_t payload_bytes;
} verbena_progress;

/* One round. Postcopy counts as one. */
typedef struct verbena_pass {
  size_t struct_size;
  uint64_t began_ns; /* From the connection on. */
  uint64_t duration_ns;
  uint64_t dirty_bytes;   /* The memory that it covered, */
  uint64_t payload_bytes; /* and of that the part that was not zeros. */
} verbena_pass;

/* This many waits for a page were shorter than `below_ns`, and too long for the bucket before. It
 * will never gain a field. */
typedef struct verbena_fault_bucket {
  uint64_t below_ns;
  uint64_t count;
} verbena_fault_bucket;

typedef struct verbena_report {
  size_t struct_size;
  verbena_status status;
  verbena_code code;
  const char* error; /* Empty if there is none. */
  verbena_mode mode; /* As it ended. */
  verbena_security security;
  const char* device;
  const char* link;
  uint64_t total_ns;
  uint64_t downtime_ns;
  uint32_t rounds;
  uint32_t reconnections;
  uint64_t normal_pages;
  uint64_t zero_pages;
  uint64_t requested_pages;
  uint64_t missing_pages;
  uint64_t payload_bytes;
  uint64_t control_bytes;
  /* From level 2. At the source: the pages that were verified, and those that were sent again. */
  uint64_t compared_pages;
  uint64_t mismatched_pages;

  /* From level 3. */
  verbena_protocol protocol;
  uint32_t page_size;
  const char* tracker;   /* How written pages were found; empty at the destination. */
  uint64_t resent_bytes; /* Payload in flight when the link broke. */
  uint64_t setup_ns;     /* These four phases add up to `total_ns`. */
  uint64_t precopy_ns;
  uint64_t handover_ns;
  uint64_t postcopy_ns;
  const verbena_pass* const* history; /* Of the first 1,000 rounds. */
  size_t history_count;
  const verbena_fault_bucket* fault_histogram; /* The buckets that are not empty, shortest first. */
  size_t fault_bucket_count;
  uint64_t fault_blocked_ns; /* The sum of all waits. */
  uint64_t saved_bytes;      /* What compression took off the payload and the state. */
} verbena_report;

typedef struct verbena_options {
  size_t struct_size;
  verbena_device device;
  verbena_mode mode;
  /* At most one of these: a file from `verbena keygen`, or its text, as verbena_key_generate
   * gives it. */
  const char* key_file;
  const char* key;
  bool no_encryption; /* With a key, lets pages travel plain. Both ends must say so. */
  bool insecure;      /* Allows an address beyond loopback without a key. */
  bool pin_all;
  uint64_t timeout_ms;      /* Without progress; the default is 30 s. */
  uint64_t max_downtime_us; /* For the source; the default is 30 ms. */
  uint64_t max_bandwidth;   /* For the source, in bytes a second; the default is no limit. Pages
                             * that a thread waits for are exempt. */

  /* For the hooks below. In postcopy, verbena_receive runs them on a thread of the engine's, even
   * while `resume` runs on the caller's. */
  void* user;
  void (*on_progress)(void* user, const verbena_progress* progress);
  void (*on_log)(void* user, const char* line);
  /* In postcopy, after the link has been down for the time-out. Returns the address to try for
   * another time-out, "" for the same, or NULL to give up. It may always run on a thread of the
   * engine's. */
  const char* (*on_outage)(void* user, const char* cause, uint64_t missing_pages);

  /* From level 2, for the source. If not zero, the paused memory is compared with a checksum of
   * each page as it was sent, and what differs is sent again. */
  uint64_t verify;

  /* From level 3. Lets any thread cancel or change the migration. Given to verbena_listen, it can
   * only cancel, and does so for every migration of that receiver. */
  verbena_steering* steering;
  uint64_t link; /* A verbena_link. */
  /* If not zero, pages that shrink are compressed, unless the link is faster than that. Either end
   * can ask for it. */
  uint64_t compress;
} verbena_options;

typedef struct verbena_region {
  size_t struct_size;
  const char* name;
  bool zeroed; /* At the destination: it holds only zeros, so zero pages need not be written. */
  void* memory;
  uint64_t size;

  /* From level 3. If `has_file` is not zero and `memory` is NULL, the region is the `size` bytes at
   * `file_offset` in the open file `fd`, which at the source must not change. With `memory` too,
   * the file is the one behind that memory, so that the source can find its holes. */
  uint32_t has_file;
  int fd;
  uint64_t file_offset;
} verbena_region;

/* Hooks may be NULL, but a destination needs `place` or `accepts_qemu`. A hook that returns text
 * gives NULL for success, and otherwise a message, which is copied at once and reaches both ends.
 * None may unwind or longjmp. */
typedef struct verbena_source {
  size_t struct_size;
  const verbena_region* regions;
  size_t region_count;
  verbena_tracking tracking;
  bool writes_only_in_user_mode;

  void* user;
  /* From its return until `resume`, nothing may write to the regions, not even your event loop. */
  const char* (*pause)(void* user);
  /* Called while paused. The bytes are copied when it has returned, so not from its own stack. */
  const char* (*save_state)(void* user, const void** bytes, size_t* size);
  /* Undoes `pause`, when the migration fails or must try again. */
  void (*resume)(void* user);
  /* Lets the workload run at only this share of its speed. */
  void (*throttle)(void* user, double share);
  /* Sets a bit in the cleared bitmap for each page written since the last call, as KVM does. */
  const char* (*collect_dirty)(void* user, size_t region, uint64_t* bitmap, size_t words);

  /* From level 2. If not zero, `collect_dirty` reports all that direct I/O, io_uring and devices
   * write to the regions, so the engine need not verify the pages at risk in the pause. */
  uint64_t reports_pinned_writes;
} verbena_source;

typedef struct verbena_destination {
  size_t struct_size;
  bool touches_only_in_user_mode; /* Allows postcopy without privilege. */
  uint64_t max_size;              /* Of all regions; the default is 16 TiB. */
  uint64_t max_state_size;        /* The default is 4 GiB. */

  void* user;
  /* Sets `memory`, or the file, in each region, which has the sender's name and size. Check both.
   */
  const char* (*place)(void* user, verbena_region* const* regions, size_t count);
  /* The workload must not run yet; this may be called again with a later state. */
  const char* (*load_state)(void* user, const void* bytes, size_t size);
  /* The source has given the workload up. It now runs here. */
  void (*resume)(void* user);

  /* From level 3. If `accepts_qemu` is not zero, and there is no key, a QEMU may be the sender. Its
   * guest is written to `qemu_fd` as an ordinary migration file, from the descriptor's position on,
   * and synced. No hook above is called. */
  uint32_t accepts_qemu;
  int qemu_fd;
  /* Called when that file is whole, for instance to give it its name. If QEMU has a return path, a
   * failure here leaves its guest running. */
  const char* (*keep_qemu_file)(void* user);
} verbena_destination;

/* Any thread may call these three. The version is such as "0.1.0". The other two give the latest
 * failure on this thread: one line that names the cause and the remedy, valid until the next. */
const char* verbena_version(void);
const char* verbena_last_error(void);
verbena_code verbena_last_code(void);

/* Writes a new shared key as one line with no newline, for `verbena_options.key` or a key file.
 * `size` is the room at `text`; VERBENA_KEY_TEXT_SIZE is enough. Fails with INVALID_ARGUMENT or
 * SYSTEM, and then writes nothing. Any thread may call it. */
verbena_code verbena_key_generate(char* text, size_t size);

/* A steering cancels or changes the migration whose options name it, blocking or not. Any thread or
 * hook may use one, but no signal handler. What it is told stays in force, also in a migration that
 * starts later, so make a new one for each. Creating fails with INVALID_ARGUMENT or SYSTEM, and
 * then gives NULL, with which the other calls do nothing. */
verbena_code verbena_steering_create(verbena_steering** steering);
/* As verbena_migration_cancel. */
void verbena_steering_cancel(verbena_steering* steering);
/* These replace the options of the same names, and zero is again the default. The bandwidth changes
 * at once, and the downtime from the end of the current round. */
void verbena_steering_set_max_bandwidth(verbena_steering* steering, uint64_t bytes_per_second);
void verbena_steering_set_max_downtime(verbena_steering* steering, uint64_t microseconds);
/* Cuts the current round short and switches to postcopy. The call is the source's consent, whatever
 * its mode. If postcopy is not possible, the log says why, and precopy goes on. */
void verbena_steering_start_postcopy(verbena_steering* steering);
/* A migration or receiver that has already taken it from its options goes on. */
void verbena_steering_free(verbena_steering* steering);

/* Addresses are "rdma:HOST:PORT", "HOST:PORT" or "[IPv6]:PORT"; port 0 takes a free one. `options`
 * may be NULL. Fails with INVALID_ARGUMENT, UNREACHABLE or UNSUPPORTED, and then gives NULL. */
verbena_code verbena_listen(const char* address, const verbena_options* options,
                            verbena_receiver** receiver);
/* Where it was opened, as the sender takes it. It lasts as long as the receiver. */
const char* verbena_receiver_address(const verbena_receiver* receiver);
/* A migration that it has goes on. NULL is allowed. */
void verbena_receiver_free(verbena_receiver* receiver);

/* These block until the outcome is known, and run the hooks of the source or the destination on
 * the calling thread. */
verbena_status verbena_send(const verbena_source* source, const char* address,
                            const verbena_options* options);
verbena_status verbena_receive(verbena_receiver* receiver, const verbena_destination* destination);
/* Starts the guest of the migration file `fd` in the QEMU that waits with `-incoming rdma:` at
 * `address`. With VERBENA_MODE_POSTCOPY the guest starts at once, and its memory follows. A
 * steering can cancel it, or change its bandwidth limit. */
verbena_status verbena_send_to_qemu(int fd, const char* address, const verbena_options* options);
/* The report of the last of those three calls to return on this thread, even if it failed; NULL
 * before the first. It lasts until the next one returns, or the thread ends. */
const verbena_report* verbena_last_report(void);

/* These return at once, with a migration that can be watched, cancelled and asked for its figures.
 * Its hooks run inside poll, wait and free, none of which a hook may call. They fail with
 * INVALID_ARGUMENT or SYSTEM, and then give NULL. A receiver takes one migration at a time. */
verbena_code verbena_start_send(const verbena_source* source, const char* address,
                                const verbena_options* options, verbena_migration** migration);
verbena_code verbena_start_receive(verbena_receiver* receiver,
                                   const verbena_destination* destination,
                                   verbena_migration** migration);

/* A NULL migration, as a failed start gives, counts as one that has failed, with a descriptor of
 * -1. */

/* Readable while poll has something to do, and for good after the end. Do not read or close it. */
int verbena_migration_fd(const verbena_migration* migration);
/* Runs the hooks that are due, and never waits. */
verbena_status verbena_migration_poll(verbena_migration* migration);
/* Polls until the end. The other end must not need this thread meanwhile. */
verbena_status verbena_migration_wait(verbena_migration* migration);
/* Any thread or hook may call it, but no signal handler. After the handover it undoes nothing. */
void verbena_migration_cancel(verbena_migration* migration);
/* NULL until poll or wait has seen the end. It lasts as long as the migration. */
const verbena_report* verbena_migration_report(const verbena_migration* migration);
/* Cancels it if it has not ended, and waits for that, which in postcopy means for every page. It
 * may have completed all the same: to learn who owns the workload, cancel and wait before you free.
 */
void verbena_migration_free(verbena_migration* migration);

#ifdef __cplusplus
}
#endif

#endif
