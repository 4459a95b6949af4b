/* Verbena's C API: live migration of a program's memory over RDMA. It wraps the C++ API, whose
 * headers say more about each field. Link with `pkg-config --libs verbena`.
 *
 * Structures start with their own size, so that later releases can add fields. Clear one, set
 * `struct_size` to its sizeof, and fill in what you need: zero is always the default.
 *
 * A call that fails leaves its cause for verbena_last_error on the calling thread. Structures and
 * strings are copied, but regions and `user` must last as long as the migration or receiver. One
 * thread at a time may use a handle. Later releases may add error codes, but no status. The library
 * prints nothing and installs no signal handler.
 */
#ifndef VERBENA_VERBENA_H
#define VERBENA_VERBENA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Rises whenever a function or a field is added. */
#define VERBENA_API_LEVEL 2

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

/* The library fills these two in, and owns them. */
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
} verbena_report;

typedef struct verbena_options {
  size_t struct_size;
  verbena_device device;
  verbena_mode mode;
  /* At most one of these: a file from `verbena keygen`, or its text. */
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
} verbena_options;

typedef struct verbena_region {
  size_t struct_size;
  const char* name;
  bool zeroed; /* At the destination: it holds only zeros, so zero pages need not be written. */
  void* memory;
  uint64_t size;
} verbena_region;

/* Hooks may be NULL, but for `place`. One that returns text gives NULL for success, and otherwise a
 * message, which is copied at once and reaches both ends. None may unwind or longjmp. */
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
  /* Sets `memory` in each region, which has the sender's name and size. Check both. */
  const char* (*place)(void* user, verbena_region* const* regions, size_t count);
  /* The workload must not run yet; this may be called again with a later state. */
  const char* (*load_state)(void* user, const void* bytes, size_t size);
  /* The source has given the workload up. It now runs here. */
  void (*resume)(void* user);
} verbena_destination;

typedef struct verbena_receiver verbena_receiver;
typedef struct verbena_migration verbena_migration;

/* Any thread may call these three. The version is such as "0.1.0". The other two give the latest
 * failure on this thread: one line that names the cause and the remedy, valid until the next. */
const char* verbena_version(void);
const char* verbena_last_error(void);
verbena_code verbena_last_code(void);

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
