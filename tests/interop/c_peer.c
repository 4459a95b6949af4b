// c_peer send|receive ADDRESS precopy|postcopy|auto [KEY_FILE [no-encryption]]
//
// One end of a live migration. It uses only the first release's C API, so that it builds and runs
// with any release. It exits with 0 if every byte is right, and prints a report as JSON.

#define _GNU_SOURCE
#include <err.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <verbena/verbena.h>

// Step N rewrites page N % kLap * kStride. The page after each of those stays zero.
enum { kPage = 4096, kWords = kPage / 8, kPages = 8192, kStride = 4, kLap = kPages / kStride };

static uint64_t (*memory)[kWords];
static _Atomic uint64_t steps;
static atomic_bool is_running;
static pthread_t writer;
static verbena_mode mode;

static uint64_t word_after(uint64_t step, uint64_t page, uint64_t word) {
  if (page % kStride == 1) return 0;
  const uint64_t writes = page % kStride == 0 ? (step + kLap - 1 - page / kStride) / kLap : 0;
  return (writes << 40 | page << 16 | (word + 1)) * 0x9e3779b97f4a7c15;
}

static void write_page(uint64_t step, uint64_t page) {
  for (uint64_t word = 0; word < kWords; ++word) memory[page][word] = word_after(step, page, word);
}

static void check_page(uint64_t step, uint64_t page) {
  for (uint64_t word = 0; word < kWords; ++word) {
    if (memory[page][word] != word_after(step, page, word)) errx(1, "page %d is wrong", (int)page);
  }
}

static void* rewrite(void* unused) {
  while (is_running) {
    const uint64_t step = steps;
    check_page(step, step % kLap * kStride);
    write_page(step + 1, step % kLap * kStride);
    if (++steps % 64 == 0) usleep(500);
  }
  return unused;
}

static void resume(void* user) {
  is_running = true;
  if (pthread_create(&writer, NULL, rewrite, user) != 0) errx(1, "cannot start the writer");
}

static const char* stop(void* user) {
  if (atomic_exchange(&is_running, false)) pthread_join(writer, NULL);
  return user;
}

static void await_steps(uint64_t count) {
  for (const uint64_t goal = steps + count; is_running && steps < goal;) usleep(500);
}

// However busy the host is, each round sees writes, and in `auto` too many to converge.
static const char* collect_dirty(void* user, size_t region, uint64_t* bitmap, size_t words) {
  (void)region, (void)words;
  const uint64_t first = steps;
  await_steps(mode == VERBENA_MODE_AUTO ? kLap : 64);
  for (uint64_t step = first, end = steps; step < end; ++step) {
    const uint64_t page = step % kLap * kStride * kPage / getpagesize();
    bitmap[page / 64] |= UINT64_C(1) << page % 64;
  }
  return user;
}

static const char* save_state(void* user, const void** bytes, size_t* size) {
  static uint64_t state;
  state = steps;
  *bytes = &state;
  *size = sizeof state;
  return user;
}

static const char* load_state(void* user, const void* bytes, size_t size) {
  uint64_t state = 0;
  if (size != sizeof state) return "the state has another size";
  memcpy(&state, bytes, size);
  steps = state;
  return user;
}

static const char* place(void* user, verbena_region* const* regions, size_t count) {
  if (count != 1 || regions[0]->size != kPages * kPage) return "the regions do not match";
  memset(memory, 0xee, kPages * kPage);  // So that a zero page has to arrive too.
  regions[0]->memory = memory;
  return user;
}

static verbena_migration* start_sending(const char* address, const verbena_options* options) {
  for (uint64_t page = 0; page < kPages; ++page) write_page(0, page);
  resume(NULL);
  const verbena_region region = {
      .struct_size = sizeof region, .name = "ram", .memory = memory, .size = kPages * kPage};
  const verbena_source source = {.struct_size = sizeof source,
                                 .regions = &region,
                                 .region_count = 1,
                                 .writes_only_in_user_mode = true,
                                 .pause = stop,
                                 .save_state = save_state,
                                 .resume = resume,
                                 .collect_dirty = collect_dirty};
  verbena_migration* migration = NULL;
  verbena_start_send(&source, address, options, &migration);
  return migration;
}

static verbena_migration* start_receiving(const char* address, const verbena_options* options) {
  verbena_receiver* receiver = NULL;
  if (verbena_listen(address, options, &receiver) != VERBENA_OK) return NULL;
  fprintf(stderr, "Listening on %s\n", verbena_receiver_address(receiver));
  const verbena_destination destination = {.struct_size = sizeof destination,
                                           .touches_only_in_user_mode = true,
                                           .place = place,
                                           .load_state = load_state,
                                           .resume = resume};
  verbena_migration* migration = NULL;
  verbena_start_receive(receiver, &destination, &migration);
  verbena_receiver_free(receiver);
  return migration;
}

static int name_library(struct dl_phdr_info* library, size_t size, void* unused) {
  (void)size, (void)unused;
  if (strstr(library->dlpi_name, "libverbena")) fprintf(stderr, "loaded %s\n", library->dlpi_name);
  return 0;
}

int main(int count, char** words) {
  if (count < 4) errx(2, "too few arguments");
  if (strcmp(words[3], "postcopy") == 0) mode = VERBENA_MODE_POSTCOPY;
  if (strcmp(words[3], "auto") == 0) mode = VERBENA_MODE_AUTO;
  const verbena_options options = {.struct_size = sizeof options,
                                   .mode = mode,
                                   .key_file = words[4],
                                   .no_encryption = count > 5,
                                   .max_downtime_us = mode == VERBENA_MODE_AUTO ? 10000 : 10000000,
                                   .max_bandwidth = 128 << 20};
  memory = mmap(NULL, kPages * kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) err(1, "mmap");

  const bool sends = strcmp(words[1], "send") == 0;
  verbena_migration* migration = (sends ? start_sending : start_receiving)(words[2], &options);
  if (!migration || verbena_migration_wait(migration) != VERBENA_COMPLETED) {
    errx(1, "%s", verbena_last_error());
  }
  if (is_running == sends) errx(1, "the workload runs at the wrong end");
  await_steps(kLap / 2);
  stop(NULL);
  for (uint64_t page = 0; page < kPages; ++page) check_page(steps, page);

  dl_iterate_phdr(name_library, NULL);
  const verbena_report* report = verbena_migration_report(migration);
  const char* const securities[] = {"none", "authenticated", "encrypted"};
  printf("{\"mode\": \"%s\", \"security\": \"%s\", \"link\": \"%s\", \"passes\": %.4f}\n",
         report->mode == VERBENA_MODE_POSTCOPY ? "postcopy" : "precopy",
         securities[report->security], report->link,
         (double)(report->normal_pages + report->zero_pages) * getpagesize() / (kPages * kPage));
  verbena_migration_free(migration);
  return 0;
}
