/*
 * Usage: registration untouched|in-use|held-twice|small|small-once
 *
 * untouched: prints the milliseconds to register 10 GiB that was never touched, and the MiB of it
 * that are then resident.
 * in-use: prints the milliseconds to register 1 GiB in use, and those that it took to fault it in.
 * held-twice: prints by how many MiB the memory in use peaks while that 1 GiB is registered.
 * small: prints the mean microseconds to register and deregister 4 KiB.
 * small-once: the same with another page each time.
 */
#include <err.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(action) ((action) ? (void)0 : err(1, "%s", #action))
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

enum { SMALL_BYTES = 4096, SMALL_CYCLES = 3000 };

static struct ibv_pd *pd;

static double milliseconds(void)
{
	struct timespec now;

	MUST(!clock_gettime(CLOCK_MONOTONIC, &now));
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static void *map(size_t bytes, int flags)
{
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);

	MUST(memory != MAP_FAILED);
	return memory;
}

static char *map_in_use(size_t bytes)
{
	char *memory = map(bytes, MAP_PRIVATE);

	for (size_t offset = 0, page = getpagesize(); offset < bytes; offset += page)
		memory[offset] = 1;
	return memory;
}

static struct ibv_mr *register_memory(void *memory, size_t bytes)
{
	struct ibv_mr *mr;

	MUST(mr = ibv_reg_mr(pd, memory, bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	return mr;
}

static double time_to_register(void *memory, size_t bytes)
{
	double start = milliseconds();

	register_memory(memory, bytes);
	return milliseconds() - start;
}

static void print_untouched(void)
{
	size_t bytes = 10 * GIB, pages = bytes / getpagesize(), resident = 0;
	char *memory = map(bytes, MAP_PRIVATE | MAP_NORESERVE);
	unsigned char *states = map(pages, MAP_PRIVATE);
	double time = time_to_register(memory, bytes);

	MUST(!mincore(memory, bytes, states));
	for (size_t i = 0; i < pages; i++)
		resident += states[i] & 1;
	printf("%f %f\n", time, (double)resident * getpagesize() / MIB);
}

static void print_in_use(void)
{
	double start = milliseconds();
	char *memory = map_in_use(GIB);
	double faulting = milliseconds() - start;

	printf("%f %f\n", time_to_register(memory, GIB), faulting);
}

static double mebibytes_in(const char *path, const char *format)
{
	char line[256];
	double kibibytes;
	FILE *file = fopen(path, "r");

	MUST(file);
	do
		MUST(fgets(line, sizeof(line), file));
	while (sscanf(line, format, &kibibytes) != 1);
	fclose(file);
	return kibibytes / 1024;
}

/*
 * The machine's shared memory and the process's private memory. The one that grows is read first,
 * so that a delay between the two cannot count a page twice.
 */
static double memory_in_use(pid_t process)
{
	char status[64];
	double shared = mebibytes_in("/proc/meminfo", "Shmem: %lf");

	snprintf(status, sizeof(status), "/proc/%d/status", process);
	return shared + mebibytes_in(status, "RssAnon: %lf");
}

/* The watcher is a process, because threads are stopped while the pages move. */
static void print_held_twice(void)
{
	enum { FILLING, FILLED, WATCHING, REGISTERED };
	atomic_int *stage = map(sizeof(*stage), MAP_SHARED);
	pid_t process = getpid(), watcher = fork();
	int status;

	MUST(watcher >= 0);
	if (!watcher) {
		while (*stage == FILLING)
			MUST(getppid() == process);
		double before = memory_in_use(process), peak = before;
		for (*stage = WATCHING; *stage == WATCHING;) {
			double now = memory_in_use(process);
			peak = now > peak ? now : peak;
		}
		printf("%f\n", peak - before);
		exit(0);
	}

	char *memory = map_in_use(GIB);
	for (*stage = FILLED; *stage == FILLED;)
		MUST(!waitpid(watcher, NULL, WNOHANG));
	register_memory(memory, GIB);
	*stage = REGISTERED;
	MUST(waitpid(watcher, &status, 0) == watcher && !status);
}

static void cycle(char *memory, size_t stride, int cycles)
{
	for (; cycles--; memory += stride) {
		/* As a program does that uses the buffer between its registrations. */
		++*(volatile char *)memory;
		MUST(!ibv_dereg_mr(register_memory(memory, SMALL_BYTES)));
	}
}

static void print_small(size_t stride)
{
	char *memory = map_in_use(MIB + stride * SMALL_CYCLES) + MIB / 2;

	cycle(memory, stride, SMALL_CYCLES / 10);
	double start = milliseconds();
	cycle(memory, stride, SMALL_CYCLES);
	printf("%f\n", (milliseconds() - start) * 1e3 / SMALL_CYCLES);
}

int main(int argc, char **argv)
{
	struct ibv_device **devices;
	struct ibv_context *context;

	if (argc != 2)
		errx(2, "usage: registration untouched|in-use|held-twice|small|small-once");
	MUST((devices = ibv_get_device_list(NULL)) && devices[0]);
	MUST(context = ibv_open_device(devices[0]));
	MUST(pd = ibv_alloc_pd(context));
	/* So that what only the first registration does is not counted. */
	cycle(map_in_use(SMALL_BYTES), 0, 1);

	if (!strcmp(argv[1], "untouched"))
		print_untouched();
	else if (!strcmp(argv[1], "in-use"))
		print_in_use();
	else if (!strcmp(argv[1], "held-twice"))
		print_held_twice();
	else if (!strcmp(argv[1], "small"))
		print_small(0);
	else if (!strcmp(argv[1], "small-once"))
		print_small(SMALL_BYTES);
	else
		errx(2, "unknown mode %s", argv[1]);
	return 0;
}
