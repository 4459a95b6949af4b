verbena(1)

# NAME

verbena - live migration over RDMA, and a software RDMA device

# SYNOPSIS

*verbena demo* [_options_]++
*verbena send* _file_ *rdma:*_host_*:*_port_ [_options_]++
*verbena receive* *rdma:*_host_*:*_port_ *--output* _file_ [_options_]++
*verbena receive* *rdma:*_host_*:*_port_ *--output-dir* _dir_ [_options_]++
*verbena tunnel* _from_ _to_ [_options_]++
*verbena inspect* _file_ [*--json*]++
*verbena run* [_options_] *--* _command_...++
*verbena doctor* [*--json*]++
*verbena keygen* _file_

# DESCRIPTION

*verbena* live-migrates, saves and restores QEMU guests over RDMA, and copies
files. It also runs other RDMA programs on a software device, where there is no
RDMA hardware.

# EXAMPLES

Try a live migration on this machine:

```
verbena demo --size 2G --report demo.html
```

Run an RDMA program on the software device:

```
verbena run -- rping -s -a 127.0.0.1
```

Copy a file to host-b, with a shared key that both hosts have. Run the first
command on host-b:

```
verbena receive rdma:0.0.0.0:4444 --output guest.mem --key-file key
verbena send guest.mem rdma:host-b:4444 --key-file key
```

Carry a live migration to a QEMU on host-b that waits on the socket
incoming.sock. Run the first command on host-b, and then have the
guest's QEMU migrate to unix:outgoing.sock:

```
verbena tunnel rdma:0.0.0.0:4444 unix:incoming.sock --key-file key
verbena tunnel unix:outgoing.sock rdma:host-b:4444 --key-file key
```

# COMMANDS

*demo*
	Moves a running workload to another process, which checks every byte.

*send*
	Sends a file to *verbena receive*, or a saved guest to a waiting QEMU. The
	file must not change during the transfer. The file - is standard input.

*receive*
	Waits for one *verbena send* or one migrating QEMU, and stores what it
	sends. The output file appears only when it is complete and synced.

*tunnel*
	Listens on _from_, and carries each connection to _to_. One of the two is
	*rdma:*_host_*:*_port_, and the other is *unix:*_path_ or
	*tcp:*_host_*:*_port_. A broken link only stalls the connections. It serves
	until it is stopped.

*inspect*
	Shows a saved guest's machine type, RAM blocks, share of zeros and devices,
	and the QEMU options that they imply. It takes the same files as *send --qemu*.

*run*
	Runs an unmodified RDMA program on the software device, *verbena0*. The
	device needs no adapter, kernel module or privilege.

*doctor*
	Shows what this machine supports, and how to enable the rest.

*keygen*
	Writes a new shared key to a file that only its owner can read.

Every command takes *--help*, and *verbena --version* prints the version.

A size uses powers of 1024, as in 512M or 1.5G. A rate is a size per second, or
a number of bits as in 10Gbit. A time needs a unit, as in 30ms.

# OPTIONS OF DEMO, SEND AND RECEIVE

*--device* auto|system|soft
	Chooses between the system's RDMA devices and the software device. The
	default, auto, takes a system device if the address belongs to one.

*--link* auto|tcp|roce
	tcp makes the software device use TCP even within one host. roce takes the
	software device, and makes it speak RoCE v2 on UDP port 4791, so that the peer
	can be on a kernel's RDMA stack.

*--mode* auto|precopy|postcopy
	precopy copies the memory while the workload still runs at the source.
	postcopy moves the workload first, and its memory afterwards. The default,
	auto, starts with precopy, and switches to postcopy if the amount of dirty
	memory stops shrinking.

*--key-file* _file_
	Authenticates the peer and encrypts the migration with the shared key in
	this file.

*--compress*
	Compresses data that shrinks, unless the link is faster than that. Either
	end can ask for it.

*--no-encryption*
	With a shared key, leaves the pages unencrypted. Both ends must give this
	option.

*--insecure*
	Allows an address other than loopback without a shared key. QEMU's protocol
	needs this, because it cannot use a shared key.

*--pin-all*
	Registers all memory with the device at the start.

*--timeout* _time_
	Gives up after this long without progress. The default is 30s.

*--json*
	Prints the result as one JSON object on standard output.

*--progress* auto|json|none
	Shows progress on standard error. auto draws a bar on a terminal, and json
	writes a line of JSON for each update.

*--report* _file_
	Writes an HTML page that shows the migration's phases, throughput and page
	faults.

# OPTIONS OF DEMO AND SEND

*--max-downtime* _time_
	Pauses the workload only when the remaining dirty memory can be sent within
	this time. The default is 30ms.

*--max-bandwidth* _rate_
	Sends no faster than this. In postcopy, pages that a thread is waiting for
	are exempt.

*--verify*
	During the pause, compares each page with a checksum of what was sent, and
	resends the pages that differ.

# OPTIONS OF SEND

*--qemu*
	Says that the file is a saved guest, and that the receiver is a QEMU. The
	file may come from QEMU, also with mapped-ram, or from *virsh save*, and may
	be compressed with gzip, zstd, xz or bzip2. A file of *-* is standard input.
	The address may also be *unix:*_path_, which QEMU 11.1 needs for
	*--mode postcopy*.

*--connect-wait* _time_
	If no receiver listens yet, keeps trying for this long.

# OPTIONS OF RECEIVE

*-o*, *--output* _file_
	Names the file to write. The file - is standard output.

*--output-dir* _dir_
	Keeps serving, and writes each transfer to a new file in this folder.

*--max-size* _size_
	Refuses a file or guest that is larger than this. The default is 16T.

# OPTIONS OF TUNNEL

*--device*, *--link*, *--key-file*, *--no-encryption*, *--compress* and
*--progress* are those of *send*.

*--timeout* _time_
	Closes a connection when its outage has lasted this long. The default is 30s.

*--max-bandwidth* _rate_
	Limits all connections together, in both directions.

*--socket-mode* _mode_
	Gives the permissions, in octal, of a unix socket to listen on. The default
	is 600.

*--insecure*
	Allows an rdma: address beyond loopback without a shared key, or a tcp:
	address beyond loopback.

*--json*
	Prints one JSON object for each connection that ends.

*--report* _file_
	Writes an HTML page whenever the last open connection ends.

# OPTIONS OF DEMO

*--size* _size_
	Sets the size of the workload's memory. The default is 1G.

*--mapping* _size_
	Migrates a mapping of this size, of which the workload uses only the start.

*--dirty-set* _size_
	Sets how much of its memory the workload rewrites. The default is 64M.

*--dirty-rate* _rate_
	Sets how fast the workload rewrites it. The default is 100M.

*--tracker* auto|async|sync|bitmap
	Chooses how dirty pages are found: by asynchronous or synchronous write
	protection, or by the workload's own bitmap. auto takes the first that works.

*--throttle*
	Slows the workload down until precopy converges.

*--spoil* stale|damaged
	Corrupts one page on arrival, to show that the check notices.

*--wait*
	Starts the workload, and then waits for Enter before migrating.

# OPTIONS OF RUN

*--link* auto|tcp|roce
	tcp makes the software device use TCP even within one host. roce makes it
	speak RoCE v2 on UDP port 4791.

*--pcap* _file_
	With *--link* roce, records the packets in a file that Wireshark opens.

*--address* _ip_
	Gives this host's address. It is needed when programs on different hosts
	connect without the connection manager.

*--fault* _spec_
	Injects a fault. For example, cut,nth=10 cuts the connection at the tenth
	request. You can give this option several times.

*--seed* _n_
	Repeats the faults' random choices from the run that printed this seed.

*--check*
	Explains why each request, call or connection fails. The run ends with a line
	of totals: processes, queue pairs, operations and bytes.

*--require-use*
	Fails the run if no process opened the device, and prints the same totals.

*--trace* _file_
	Writes a timeline that you can open in Perfetto.

*--rnr-grace* _time_
	When a SEND arrives before a receive is posted, holds it for up to this long.

# EXIT STATUS

*0*
	Success.

*1*
	The migration failed or was cancelled.

*2*
	The command line is wrong.

*3*
	The outcome is in doubt. The source gave up the workload, but the
	destination never confirmed that it has all of it.

*run* exits with the status of its command. If it cannot execute the command it
exits with 126, and if it cannot find it, with 127.

# ENVIRONMENT

*NO_COLOR*
	Turns colour off.

*TMPDIR*
	Names the folder in which *send --qemu* and *inspect* unpack a compressed
	file or a pipe. The default is /var/tmp.

*VERBENA_DISCOVERY*
	With the value off, *run* does not show the device in /sys and /dev, or give
	it to *dlopen*(3).

*VERBENA_DEVICE_LIBRARY*
	Gives the path of libverbena-device.so, if it is not where it was installed.

# SEE ALSO

*libverbena*(3). The full manual is in share/doc/verbena/docs.
