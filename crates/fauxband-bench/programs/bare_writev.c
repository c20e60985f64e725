/*
 * Usage: bare_writev BYTES CALLS
 *
 * Prints the mean time, in microseconds, of one process_vm_writev to another process. That
 * process sleeps, as the target of an RDMA write may.
 */
#define _GNU_SOURCE
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void write_repeatedly(pid_t target, const struct iovec *buffer, long calls)
{
	while (calls--)
		if (process_vm_writev(target, buffer, 1, buffer, 1, 0) != (ssize_t)buffer->iov_len)
			err(1, "process_vm_writev");
}

int main(int argc, char **argv)
{
	struct timespec start, end;
	int lifeline[2];

	if (argc != 3)
		errx(2, "usage: bare_writev BYTES CALLS");
	size_t bytes = atol(argv[1]);
	long calls = atol(argv[2]);
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (memory == MAP_FAILED || pipe(lifeline))
		err(1, "setting up");

	pid_t target = fork();
	if (target < 0)
		err(1, "fork");
	if (!target) {
		close(lifeline[1]);
		return read(lifeline[0], memory, 1);
	}

	struct iovec buffer = { memset(memory, 1, bytes), bytes };
	write_repeatedly(target, &buffer, calls / 10);
	clock_gettime(CLOCK_MONOTONIC, &start);
	write_repeatedly(target, &buffer, calls);
	clock_gettime(CLOCK_MONOTONIC, &end);
	printf("%f\n", ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / calls);

	close(lifeline[1]);
	return wait(NULL) != target;
}
