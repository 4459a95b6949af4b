libverbena(3)

# NAME

libverbena - move a running program's memory to another process over RDMA

# SYNOPSIS

```
#include <verbena/verbena.h>      /* C: pkg-config --cflags --libs verbena */
#include <verbena/verbena.hpp>    /* C++20: find_package(verbena) */
```

# DESCRIPTION

The source names its memory regions, and gives hooks to pause the workload, save
its state and resume it. The destination gives hooks to place the regions, load
the state and resume. The header describes each structure and field.

Clear a structure and set its *struct_size*; zero is always the default. One
thread at a time may use a handle. The library prints nothing and installs no
signal handler.

*verbena_listen*(), *verbena_receiver_address*(), *verbena_receiver_free*()
	Open an address for senders, tell it, and close it.

*verbena_send*(), *verbena_receive*()
	Migrate, and block until the outcome is known. The hooks of the source or
	the destination run on the calling thread. In postcopy, a receiver's
	progress and log hooks run on another.

*verbena_start_send*(), *verbena_start_receive*()
	Begin a migration, and return at once.

*verbena_migration_fd*(), *verbena_migration_poll*(), *verbena_migration_wait*()
	Watch the descriptor and poll when it is readable, or wait for the end. The
	hooks run inside these two calls.

*verbena_migration_cancel*()
	Cancels it, from any thread.

*verbena_migration_report*(), *verbena_migration_free*()
	Give its figures after the end, and release it.

*verbena_last_error*(), *verbena_last_code*()
	Give the latest failure on this thread.

*verbena_version*()
	Gives the library's version.

# RETURN VALUE

The status of a migration says who owns the workload.

*VERBENA_COMPLETED*
	The destination. The source is paused for good.

*VERBENA_FAILED*, *VERBENA_CANCELLED*
	The source, where it is running.

*VERBENA_IN_DOUBT*
	The source is paused and whole, and the destination may be running. Find
	out, and then resume or release the source.

*VERBENA_INCOMPLETE*
	In postcopy, the workload runs at the destination, where some pages are
	missing or wrong for good. The error says why.

# SEE ALSO

*verbena*(1), and docs/engine.md and the examples in share/doc/verbena.
