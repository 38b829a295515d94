/* An MPI job that checks every byte that it moves. */
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 1 << 18 };

static int rank, ranks, *out, *in;

static int pattern(int from, int at)
{
	return from * 1000003 + at * 7;
}

static void expect(const char *step, int at, int wanted)
{
	if (in[at] != wanted) {
		fprintf(stderr, "%s: rank %d has %d at %d, not %d\n", step, rank, in[at], at, wanted);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
	in[at] = -1;
}

static void exchange_with_each(int count)
{
	for (int distance = 1; distance < ranks; distance++) {
		int to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;
		MPI_Sendrecv(out, count, MPI_INT, to, 0, in, count, MPI_INT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		for (int at = 0; at < count; at++)
			expect("sendrecv", at, pattern(from, at));
	}
}

static void reduce(int count)
{
	MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	for (int at = 0; at < count; at++) {
		int sum = 0;
		for (int from = 0; from < ranks; from++)
			sum += pattern(from, at);
		expect("allreduce", at, sum);
	}
}

static void transpose(int count)
{
	MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, MPI_COMM_WORLD);
	for (int at = 0; at < count * ranks; at++)
		expect("alltoall", at, pattern(at / count, rank * count + at % count));
}

/* The old buffers go back to the system, and the new ones get their addresses. A registration cache must notice. */
static void renew_buffers(void)
{
	free(out);
	free(in);
	out = calloc(MOST, sizeof(int));
	in = calloc(MOST, sizeof(int));
	for (int at = 0; at < MOST; at++)
		out[at] = pattern(rank, at);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	mallopt(M_MMAP_THRESHOLD, MOST);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	renew_buffers();
	/* From inline sends, through eager ones, to rendezvous. */
	for (int count = 1; count <= MOST; count *= 64) {
		exchange_with_each(count);
		reduce(count);
		transpose(count / ranks);
	}
	for (int round = 0; round < 4; round++) {
		renew_buffers();
		exchange_with_each(MOST);
	}
	MPI_Barrier(MPI_COMM_WORLD);
	printf("rank %d of %d verified\n", rank, ranks);
	MPI_Finalize();
}
