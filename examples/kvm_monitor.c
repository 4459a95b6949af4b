// A small KVM monitor whose running guest moves to another process. KVM's dirty log finds the
// written pages, and the registers of the one vCPU are the state.
//
//   kvm_monitor receive 127.0.0.1:4444 &
//   kvm_monitor send 127.0.0.1:4444

#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier): the C library's own switch.

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <verbena/verbena.h>

#define MEMORY_SIZE (16 << 20)
#define CODE 0x1000
#define COUNTERS 0x8000  // Eight of them, each on its own page.
#define LAPS 1000

// In real mode, it counts its laps in a register, and each lap in one of the counters too.
static const unsigned char guest[] = {
    0x66, 0x40,              // lap: inc eax
    0x89, 0xc3,              //      mov bx, ax
    0xc1, 0xe3, 0x0c,        //      shl bx, 12
    0x81, 0xcb, 0x00, 0x80,  //      or bx, COUNTERS
    0x66, 0xff, 0x07,        //      inc dword [bx]
    0xf4,                    //      hlt
    0xeb, 0xef,              //      jmp lap
};

struct Registers {
  struct kvm_regs general;
  struct kvm_sregs special;
};

struct Machine {
  int vm;
  int vcpu;
  struct kvm_run* exit;
  unsigned char* memory;
  bool is_running;
  struct Registers saved;
};

static int checked(int result, const char* action) {
  if (result < 0) err(1, "%s", action);
  return result;
}

static void* map(size_t size, int flags, int fd) {
  void* start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (start == MAP_FAILED) err(1, "mmap");
  return start;
}

static struct Machine create_machine(void) {
  const int kvm = checked(open("/dev/kvm", O_RDWR), "/dev/kvm");
  struct Machine machine = {.vm = checked(ioctl(kvm, KVM_CREATE_VM, 0), "/dev/kvm: create a VM"),
                            .memory = map(MEMORY_SIZE, MAP_PRIVATE | MAP_ANONYMOUS, -1)};
  const struct kvm_userspace_memory_region slot = {.flags = KVM_MEM_LOG_DIRTY_PAGES,
                                                   .memory_size = MEMORY_SIZE,
                                                   .userspace_addr = (uintptr_t)machine.memory};
  checked(ioctl(machine.vm, KVM_SET_USER_MEMORY_REGION, &slot), "add memory");
  machine.vcpu = checked(ioctl(machine.vm, KVM_CREATE_VCPU, 0), "create a vCPU");
  machine.exit = map(sizeof *machine.exit, MAP_SHARED, machine.vcpu);
  return machine;
}

static bool get_registers(const struct Machine* machine, struct Registers* registers) {
  return ioctl(machine->vcpu, KVM_GET_REGS, &registers->general) == 0 &&
         ioctl(machine->vcpu, KVM_GET_SREGS, &registers->special) == 0;
}

static bool set_registers(const struct Machine* machine, const struct Registers* registers) {
  return ioctl(machine->vcpu, KVM_SET_SREGS, &registers->special) == 0 &&
         ioctl(machine->vcpu, KVM_SET_REGS, &registers->general) == 0;
}

static void boot(struct Machine* machine) {
  memset(machine->memory, 0xcc, MEMORY_SIZE);
  memset(machine->memory + COUNTERS, 0, 8 << 12);
  memcpy(machine->memory + CODE, guest, sizeof guest);
  struct Registers registers;
  if (!get_registers(machine, &registers)) err(1, "read the registers");
  registers.special.cs.base = registers.special.cs.selector = 0;
  registers.general = (struct kvm_regs){.rip = CODE, .rflags = 2};
  if (!set_registers(machine, &registers)) err(1, "set the registers");
  machine->is_running = true;
}

static void run_laps(const struct Machine* machine, int laps) {
  for (; laps > 0; --laps) {
    int result = 0;
    do {  // Stopping the process, as a debugger does, interrupts the guest.
      result = ioctl(machine->vcpu, KVM_RUN, 0);
    } while (result < 0 && errno == EINTR);
    checked(result, "run the guest");
    if (machine->exit->exit_reason != KVM_EXIT_HLT) errx(1, "the guest has crashed");
  }
}

// A stale page or register would break the sum.
static unsigned checked_laps(const struct Machine* machine) {
  struct Registers registers;
  if (!get_registers(machine, &registers)) err(1, "read the registers");
  uint32_t sum = 0;
  for (int page = 0; page < 8; ++page)
    sum += *(uint32_t*)(machine->memory + COUNTERS + (page << 12));
  if (sum != registers.general.rax) errx(1, "the guest's memory and registers disagree");
  return sum;
}

// The hooks run on this thread, between two laps, so the vCPU is never inside KVM meanwhile.

static const char* pause_guest(void* machine) {
  ((struct Machine*)machine)->is_running = false;
  return NULL;
}

static void resume_guest(void* machine) { ((struct Machine*)machine)->is_running = true; }

static const char* collect_dirty(void* user, size_t region, uint64_t* bitmap, size_t words) {
  (void)words;
  const struct Machine* machine = user;
  const struct kvm_dirty_log log = {.slot = (uint32_t)region, .dirty_bitmap = bitmap};
  return ioctl(machine->vm, KVM_GET_DIRTY_LOG, &log) == 0 ? NULL : "cannot read the dirty log";
}

static const char* save_state(void* user, const void** bytes, size_t* size) {
  struct Machine* machine = user;
  *bytes = &machine->saved;
  *size = sizeof machine->saved;
  return get_registers(machine, &machine->saved) ? NULL : "cannot read the registers";
}

static const char* place(void* user, verbena_region* const* regions, size_t count) {
  if (count != 1 || regions[0]->size != MEMORY_SIZE) return "it is another machine";
  regions[0]->memory = ((struct Machine*)user)->memory;
  return NULL;
}

static const char* load_state(void* user, const void* bytes, size_t size) {
  struct Machine* machine = user;
  if (size != sizeof machine->saved) return "it is another monitor";
  memcpy(&machine->saved, bytes, size);
  return set_registers(machine, &machine->saved) ? NULL : "KVM refuses the registers";
}

static void send_guest(struct Machine* machine, const char* address) {
  boot(machine);
  const verbena_region ram = {
      .struct_size = sizeof ram, .name = "ram", .memory = machine->memory, .size = MEMORY_SIZE};
  const verbena_source source = {.struct_size = sizeof source,
                                 .regions = &ram,
                                 .region_count = 1,
                                 .tracking = VERBENA_TRACKING_BITMAP,
                                 .user = machine,
                                 .pause = pause_guest,
                                 .save_state = save_state,
                                 .resume = resume_guest,
                                 .collect_dirty = collect_dirty};
  verbena_migration* migration = NULL;
  if (verbena_start_send(&source, address, NULL, &migration) != VERBENA_OK) {
    errx(1, "%s", verbena_last_error());
  }
  struct pollfd event = {.fd = verbena_migration_fd(migration), .events = POLLIN};
  verbena_status status = VERBENA_UNDER_WAY;
  while (status == VERBENA_UNDER_WAY) {
    if (machine->is_running) run_laps(machine, 1);
    if (poll(&event, 1, machine->is_running ? 0 : -1) > 0)
      status = verbena_migration_poll(migration);
  }
  // In doubt, running on could make two guests: only an operator can tell.
  if (status == VERBENA_IN_DOUBT) errx(3, "%s", verbena_last_error());
  if (status != VERBENA_COMPLETED) {
    run_laps(machine, LAPS);  // The guest is still ours, for as long as we like.
    errx(1, "%s; the guest ran on here to %u laps", verbena_last_error(), checked_laps(machine));
  }
  printf("left after %u laps, in %u rounds\n", checked_laps(machine),
         verbena_migration_report(migration)->rounds);
  verbena_migration_free(migration);
}

static void receive_guest(struct Machine* machine, const char* address) {
  const verbena_destination destination = {.struct_size = sizeof destination,
                                           .user = machine,
                                           .place = place,
                                           .load_state = load_state,
                                           .resume = resume_guest};
  verbena_receiver* receiver = NULL;
  if (verbena_listen(address, NULL, &receiver) != VERBENA_OK ||
      verbena_receive(receiver, &destination) != VERBENA_COMPLETED) {
    errx(1, "%s", verbena_last_error());
  }
  verbena_receiver_free(receiver);
  const unsigned on_arrival = checked_laps(machine);
  run_laps(machine, LAPS);
  printf("arrived after %u laps, and ran on to %u\n", on_arrival, checked_laps(machine));
}

int main(int count, char** words) {
  if (count != 3) errx(2, "usage: kvm_monitor send|receive ADDRESS");
  struct Machine machine = create_machine();
  (strcmp(words[1], "send") == 0 ? send_guest : receive_guest)(&machine, words[2]);
  return 0;
}
