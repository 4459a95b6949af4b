libverbena(3)

# NAME

libverbena - move a running program's memory to another process over RDMA

# SYNOPSIS

```
#include <verbena/verbena.h>      /* C: pkg-config --cflags --libs verbena */
#include <verbena/verbena.hpp>    /* C++20: find_package(verbena) */
```

# DESCRIPTION

The library migrates a running workload from one process, the source, to
another, the destination.

At the source, list the regions of memory to move. Supply hooks, which are
functions that the library calls to pause the workload, to save its state, and
to resume it if the migration fails. Then call *verbena_send*().

At the destination, call *verbena_listen*(). Supply hooks that say where each
region goes, load the state, and start the workload. Then call
*verbena_receive*().

The header describes every structure and field. Fill each structure with zeros,
which are the defaults, and set its *struct_size*.

A region is memory or, with *has_file*, a range of an open file. A destination
with *accepts_qemu* also takes the guest of a QEMU, and saves it in a file.

Only one thread at a time may use a receiver or a migration, except to cancel
the migration. The library prints nothing, and installs no signal handler.

# FUNCTIONS

*verbena_listen*(), *verbena_receiver_address*(), *verbena_receiver_free*()
	These start listening for senders, return the address on which the receiver
	listens, and stop listening.

*verbena_send*(), *verbena_receive*()
	These migrate, and block until the outcome is known. The hooks of the source
	or the destination run on the calling thread. During postcopy, a receiver's
	hooks for progress and for the log run on another thread.

*verbena_send_to_qemu*()
	This starts a saved guest in a QEMU that waits for an incoming migration,
	and blocks until the outcome is known.

*verbena_last_report*()
	This returns the report of the last of those three blocking calls on this
	thread, or NULL if there was none. The report lasts until the next such call
	returns, or until the thread ends.

*verbena_start_send*(), *verbena_start_receive*()
	These begin a migration, and return a handle for it at once.

*verbena_migration_fd*(), *verbena_migration_poll*(), *verbena_migration_wait*()
	In an event loop, watch the migration's file descriptor, and poll whenever
	it is readable. Otherwise, wait for the migration to end. The hooks run
	inside the calls that poll, wait for or free the migration, so a hook must
	not make those calls.

*verbena_migration_cancel*()
	This cancels the migration. Any thread may call it.

*verbena_migration_report*(), *verbena_migration_free*()
	These give the figures of a migration that has ended, and free its handle.

*verbena_steering_create*(), *verbena_steering_free*()
	These make and free a steering. Put it in the options of a migration, and
	any thread or hook can then use the calls below. What they ask for stays in
	force, so make a new steering for each migration. Creating one fails with
	*VERBENA_ERROR_INVALID_ARGUMENT* if its argument is NULL, and with
	*VERBENA_ERROR_SYSTEM* for lack of memory.

*verbena_steering_cancel*()
	This cancels the migration, even one that runs in a blocking call. If the
	steering was given to *verbena_listen*(), it cancels every migration of that
	receiver, including later ones.

*verbena_steering_set_max_bandwidth*(), *verbena_steering_set_max_downtime*()
	These replace the source's limits, in bytes a second and in microseconds.
	Zero is the default: no limit on the bandwidth, and 30 ms of downtime. The
	bandwidth changes at once, and the downtime from the end of the current
	round. A restore to QEMU follows only the bandwidth limit.

*verbena_steering_start_postcopy*()
	This cuts the current round short, and switches to postcopy. The call is the
	source's consent, whatever its mode, but the destination's mode must allow
	postcopy too. If postcopy is not possible, the log says why, and precopy
	goes on.

*verbena_key_generate*()
	This writes the text of a new shared key into a buffer, for which
	*VERBENA_KEY_TEXT_SIZE* bytes are enough. It fails with
	*VERBENA_ERROR_INVALID_ARGUMENT* if the buffer is NULL or too small, and
	with *VERBENA_ERROR_SYSTEM* if the system gives no random bytes.

*verbena_last_error*(), *verbena_last_code*()
	These return the message and the code of the latest failure on this thread.
	Messages use the C++ names of fields. In C, *key* is *key_file*, and
	*encrypt_pages* is the opposite of *no_encryption*.

*verbena_version*()
	This returns the library's version.

# RETURN VALUE

The status of a migration tells you which end owns the workload.

*VERBENA_COMPLETED*
	The workload runs at the destination. At the source it is paused for good.

*VERBENA_FAILED*, *VERBENA_CANCELLED*
	The workload runs at the source.

*VERBENA_IN_DOUBT*
	The workload is paused at the source, with its memory intact, and may be
	running at the destination. Find out whether it is, and then free or resume
	the copy at the source.

*VERBENA_INCOMPLETE*
	Postcopy failed. The workload runs at the destination, but some of its pages
	are permanently missing or wrong. The error says why.

# SEE ALSO

*verbena*(1). The guide to the library is share/doc/verbena/docs/engine.md, and
complete programs are in share/doc/verbena/examples.
