/*
 * Usage: bare_memcpy BYTES CALLS
 *
 * Prints the mean time, in microseconds, of one memcpy. Like perftest, it uses the same two
 * page-aligned buffers each time.
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Volatile, so that the compiler makes every call. */
static void *(*volatile copy)(void *, const void *, size_t) = memcpy;

static void *filled_buffer(size_t bytes)
{
	void *memory;

	if (posix_memalign(&memory, getpagesize(), bytes))
		errx(1, "out of memory");
	return memset(memory, 1, bytes);
}

int main(int argc, char **argv)
{
	struct timespec start, end;

	if (argc != 3)
		errx(2, "usage: bare_memcpy BYTES CALLS");
	size_t bytes = atol(argv[1]);
	long calls = atol(argv[2]);
	void *source = filled_buffer(bytes), *target = filled_buffer(bytes);

	for (long i = 0; i < calls / 10; i++)
		copy(target, source, bytes);
	clock_gettime(CLOCK_MONOTONIC, &start);
	for (long i = 0; i < calls; i++)
		copy(target, source, bytes);
	clock_gettime(CLOCK_MONOTONIC, &end);
	printf("%f\n", ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / calls);
	return 0;
}
