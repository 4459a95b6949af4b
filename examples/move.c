// The simplest migration in C: memory at rest moves to another process.
//
//   cc move.c $(pkg-config --cflags --libs verbena) -o move_c
//   ./move_c receive 127.0.0.1:4444 &
//   ./move_c send 127.0.0.1:4444

#include <stdio.h>
#include <string.h>
#include <verbena/verbena.h>

static char memory[1 << 20];

static verbena_status send_to(const char* address) {
  snprintf(memory, sizeof memory, "a greeting from the other process");
  const verbena_region region = {
      .struct_size = sizeof region, .name = "memory", .memory = memory, .size = sizeof memory};
  const verbena_source source = {.struct_size = sizeof source,
                                 .regions = &region,
                                 .region_count = 1,
                                 .tracking = VERBENA_TRACKING_NONE};
  return verbena_send(&source, address, NULL);
}

static const char* place(void* user, verbena_region* const* regions, size_t count) {
  if (count != 1 || regions[0]->size != sizeof memory) return "it is another program";
  regions[0]->memory = user;
  return NULL;
}

static verbena_status receive_at(const char* address) {
  verbena_receiver* receiver = NULL;
  if (verbena_listen(address, NULL, &receiver) != VERBENA_OK) return VERBENA_FAILED;
  const verbena_destination destination = {
      .struct_size = sizeof destination, .user = memory, .place = place};
  const verbena_status status = verbena_receive(receiver, &destination);
  verbena_receiver_free(receiver);
  return status;
}

int main(int count, char** words) {
  if (count != 3) {
    fputs("usage: move_c send|receive ADDRESS\n", stderr);
    return 2;
  }
  const bool sends = strcmp(words[1], "send") == 0;
  if ((sends ? send_to(words[2]) : receive_at(words[2])) != VERBENA_COMPLETED) {
    fprintf(stderr, "%s\n", verbena_last_error());
    return 1;
  }
  printf("%s %.100s\n", sends ? "sent" : "received", memory);
  return 0;
}
