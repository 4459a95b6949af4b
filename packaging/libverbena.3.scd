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

Only one thread at a time may use a handle, except to cancel a migration. The
library prints nothing, and installs no signal handler.

# FUNCTIONS

*verbena_listen*(), *verbena_receiver_address*(), *verbena_receiver_free*()
	These start listening for senders, return the address on which the receiver
	listens, and stop listening.

*verbena_send*(), *verbena_receive*()
	These migrate, and block until the outcome is known. The hooks of the source
	or the destination run on the calling thread. During postcopy, a receiver's
	hooks for progress and for the log run on another thread.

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
