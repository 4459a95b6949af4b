// Checks the results of MPI's messages, collectives and one-sided operations. Rank 0 prints how
// many bytes the ring alone has moved, which is the least that the device must have carried.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { kLongest = 1 << 18, kBlock = 1024, kTurns = 5 };

static int rank, ranks;

static void expect(long found, long wanted, const char* what) {
  if (found == wanted) return;
  fprintf(stderr, "rank %d: %s gave %ld, not %ld\n", rank, what, found, wanted);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static long value_of(int owner, long index) { return owner * 1000003L + index; }
static int right(void) { return (rank + 1) % ranks; }
static int left(void) { return (rank + ranks - 1) % ranks; }
static long sum_of_ranks(void) { return ranks * (ranks - 1L) / 2; }

static long pass_round_the_ring(const long* own, long* in) {
  long bytes = 0;
  for (int count = 1; count <= kLongest; count *= 8) {
    MPI_Sendrecv(own, count, MPI_LONG, right(), 0, in, count, MPI_LONG, left(), 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < count; ++i) expect(in[i], value_of(left(), i), "MPI_Sendrecv");
    bytes += ranks * count * (long)sizeof(long);
  }
  return bytes;
}

static void check_collectives(long* own, long* in) {
  MPI_Bcast(rank == 1 ? own : in, kLongest, MPI_LONG, 1, MPI_COMM_WORLD);
  for (int i = 0; rank != 1 && i < kLongest; ++i) expect(in[i], value_of(1, i), "MPI_Bcast");

  MPI_Allreduce(own, in, kLongest, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  for (long i = 0; i < kLongest; ++i) {
    expect(in[i], sum_of_ranks() * value_of(1, 0) + ranks * i, "MPI_Allreduce");
  }

  MPI_Alltoall(own, kBlock, MPI_LONG, in, kBlock, MPI_LONG, MPI_COMM_WORLD);
  for (int i = 0; i < ranks * kBlock; ++i) {
    expect(in[i], value_of(i / kBlock, rank * kBlock + i % kBlock), "MPI_Alltoall");
  }

  MPI_Allgather(own, kBlock, MPI_LONG, in, kBlock, MPI_LONG, MPI_COMM_WORLD);
  for (int i = 0; i < ranks * kBlock; ++i) {
    expect(in[i], value_of(i / kBlock, i % kBlock), "MPI_Allgather");
  }
}

static void check_transfers(const long* own, long* in, const long* exposed, MPI_Win window) {
  MPI_Win_fence(0, window);
  MPI_Put(own, kLongest, MPI_LONG, right(), 0, kLongest, MPI_LONG, window);
  MPI_Win_fence(0, window);
  for (int i = 0; i < kLongest; ++i) expect(exposed[i], value_of(left(), i), "MPI_Put");

  MPI_Get(in, kLongest, MPI_LONG, right(), 0, kLongest, MPI_LONG, window);
  MPI_Win_fence(0, window);
  for (int i = 0; i < kLongest; ++i) expect(in[i], own[i], "MPI_Get");

  MPI_Accumulate(own, kBlock, MPI_LONG, right(), 0, kBlock, MPI_LONG, MPI_SUM, window);
  MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
  for (int i = 0; i < kBlock; ++i) expect(exposed[i], 2 * value_of(left(), i), "MPI_Accumulate");
}

// On two words of rank 0, which start as zero.
static void check_atomics(MPI_Win window) {
  const long one = 1;
  const long zero = 0;
  long drawn = 0;  // The sum of this rank's tickets.
  long before = 0;
  MPI_Win_lock_all(0, window);
  for (int turn = 0; turn < kTurns; ++turn) {
    MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, kLongest, MPI_SUM, window);
    MPI_Win_flush(0, window);
    drawn += before;
  }
  MPI_Compare_and_swap(&one, &zero, &before, MPI_LONG, 0, kLongest + 1, window);
  MPI_Win_unlock_all(window);

  long sums[] = {drawn, before == 0};
  MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  const long tickets = ranks * (long)kTurns;
  expect(sums[0], tickets * (tickets - 1) / 2, "MPI_Fetch_and_op");
  expect(sums[1], 1, "MPI_Compare_and_swap");
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  static long own[kLongest];
  static long in[kLongest];
  static long exposed[kLongest + 2];
  for (int i = 0; i < kLongest; ++i) own[i] = value_of(rank, i);

  const long bytes = pass_round_the_ring(own, in);
  check_collectives(own, in);

  MPI_Win window;
  MPI_Win_create(exposed, sizeof exposed, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  check_transfers(own, in, exposed, window);
  check_atomics(window);
  MPI_Win_free(&window);

  if (rank == 0) printf("%d ranks are right; the ring moved %ld bytes\n", ranks, bytes);
  MPI_Finalize();
  return 0;
}
