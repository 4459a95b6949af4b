verbena(1)

# NAME

verbena - live migration over RDMA, and a software RDMA device

# SYNOPSIS

*verbena demo* [_options_]++
*verbena send* _file_ *rdma:*_host_*:*_port_ [_options_]++
*verbena receive* *rdma:*_host_*:*_port_ *--output* _file_ [_options_]++
*verbena run* [_options_] *--* _command_...++
*verbena doctor* [*--json*]++
*verbena keygen* _file_

# COMMANDS

*demo*
	Moves a running workload to another process, which checks every byte.

*send*
	Sends a file at rest to *verbena receive*, or a saved guest to a QEMU.

*receive*
	Waits for one *verbena send* or one migrating QEMU, and stores what it
	sends. The output appears whole and synced, or not at all.

*run*
	Runs an unmodified RDMA program on the software device, *verbena0*. It
	needs no adapter, kernel module or privilege.

*doctor*
	Shows what this machine allows, and how to mend the rest.

*keygen*
	Writes a new key that only its owner can read.

Each takes *--help*, and *verbena --version* prints the version. Sizes are powers
of 1024, as in 512M or 1.5G. Rates are sizes a second, or bits as in 10Gbit. Times
have a unit, as in 30ms.

# OPTIONS OF DEMO, SEND AND RECEIVE

*--device* auto|system|soft
	The system's RDMA stack or the software device. auto goes by the address.

*--link* auto|tcp
	tcp forbids the software device's path within one host.

*--mode* auto|precopy|postcopy
	Precopy moves memory while the workload runs here, and postcopy after it
	has moved. auto is precopy while it gains.

*--key-file* _file_
	Authenticates and encrypts. With *--no-encryption* at both ends, pages
	travel plain.

*--insecure*
	Allows an address beyond loopback without a key, as QEMU needs.

*--pin-all*
	Registers all memory at the start.

*--timeout* _time_
	Gives up after this long without progress; 30s.

*--max-downtime* _time_, *--max-bandwidth* _rate_
	At the sender: the longest pause, 30ms; and the highest rate, from which
	the pages that a fault waits for are exempt.

*--verify*
	At the sender: in the pause, compares each page with a checksum of what was
	sent, and sends again what differs.

*--max-size* _size_
	At the receiver: the largest file or guest; 16T.

*--qemu*
	At the sender: the file is a saved guest, and the receiver a QEMU.

*--json*
	Prints the result as one JSON object on standard output.

*--progress* auto|json|none
	A bar on a terminal, or a line of JSON for each update, on standard error.

*--report* _file_
	Writes the migration's phases, throughput and faults as one HTML page.

# OPTIONS OF DEMO

*--size* _size_, *--mapping* _size_
	The workload's memory, 1G; and the mapping around it.

*--dirty-set* _size_, *--dirty-rate* _rate_
	The part that it rewrites, 64M; and how fast, 100M.

*--tracker* auto|async|sync|bitmap
	How written pages are found.

*--throttle*
	Slows the workload until precopy converges.

*--spoil* stale|damaged
	Spoils one page on arrival, to see the check fail.

*--wait*
	Starts the workload, and then waits for Enter.

# OPTIONS OF RUN

*--link* auto|tcp
	As above.

*--address* _ip_
	This host's address, for queue pairs that other hosts connect by hand.

*--fault* _spec_, *--seed* _n_
	Injects a fault, such as cut,nth=10; and repeats an earlier run's choices.

*--check*
	Says why each request, call and connection fails.

*--trace* _file_
	Writes a timeline that Perfetto opens.

*--rnr-grace* _time_
	Holds a SEND that finds no receive for this long.

# EXIT STATUS

0 is done, 1 failed or cancelled, and 2 wrong usage. 3 is in doubt: the source
gave the workload up, and the destination never confirmed. *run* exits as its
command does.

# ENVIRONMENT

*NO_COLOR*
	Turns colour off.

*VERBENA_DEVICE_LIBRARY*
	The path of libverbena-device.so, if it is not where it was installed.

# EXAMPLES

```
verbena demo --size 2G --report demo.html
verbena run -- rping -s -a 127.0.0.1
verbena receive rdma:0.0.0.0:4444 --output guest.mem --key-file key
verbena send guest.mem rdma:host-b:4444 --key-file key
```

# SEE ALSO

*libverbena*(3), and the manual in share/doc/verbena/docs.
