/* Two ranks time 8-byte messages, and check them. Rank 0 prints one JSON object. */

#include <mpi.h>
#include <stdio.h>

enum { kWarmUp = 2000, kRounds = 50000 };

static int ping_pong(int rank, long round) {
  long value = rank == 0 ? round : -1;
  if (rank == 0) MPI_Send(&value, 1, MPI_LONG, 1, 0, MPI_COMM_WORLD);
  MPI_Recv(&value, 1, MPI_LONG, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank == 0) return value == round + 1;
  ++value;
  return MPI_Send(&value, 1, MPI_LONG, 0, 0, MPI_COMM_WORLD) == MPI_SUCCESS;
}

static int allreduce(int rank, long round) {
  long value = round + rank;
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  return value == 2 * round + 1;
}

static double microseconds_of(int (*step)(int, long), int rank, int* is_right) {
  double start = 0;
  for (long round = -kWarmUp; round < kRounds; ++round) {
    if (round == 0) start = MPI_Wtime();
    *is_right &= step(rank, round);
  }
  return (MPI_Wtime() - start) / kRounds * 1e6;
}

int main(void) {
  int rank = 0;
  int is_right = 1;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const double round_trip = microseconds_of(ping_pong, rank, &is_right);
  const double reduction = microseconds_of(allreduce, rank, &is_right);
  if (rank == 0) {
    printf("{\"verified\": %s, \"latency_us\": %f, \"allreduce_us\": %f}\n",
           is_right ? "true" : "false", round_trip / 2, reduction);
  }
  return MPI_Finalize();
}
