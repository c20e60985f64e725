/* Whoever writes to a buffer while it is registered or deregistered loses nothing. */
#include "checker.h"

#include "dma.h"

#include <linux/aio_abi.h>
#include <sys/socket.h>
#include <sys/syscall.h>

/* Even half of the pages are too many to stay in the page file between registrations. */
enum { PAGES = 136, CYCLES = 60, MESSAGE = 12 * KIB };

#define LENGTH (PAGES * page_size())

static uint8_t *_Atomic buffer;
static atomic_bool stopping;
static atomic_ulong passes;

static void *repeat(void *pass) {
    while (!stopping) {
        ((void (*)(void))pass)();
        passes++;
    }
    return NULL;
}

static void cycle(void) {
    unpin(pin(buffer, LENGTH));
}

/* Another thread makes passes, and is seen to get on between any two interruptions. */
static void interrupt_passes(void pass(void), void interruption(void)) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, repeat, pass));
    REPEAT(round, CYCLES) {
        unsigned long before = passes;
        WAIT_UNTIL(passes != before);
        interruption();
    }
    stopping = true;
    OK(pthread_join(thread, NULL));
}

static volatile uint64_t *counter(int page) {
    return (uint64_t *)(buffer + page * page_size());
}

static void count(void) {
    for (int page = 0; page < PAGES; page++)
        ++*counter(page);
}

static void expect_every_pass_counted(void) {
    for (int page = 0; page < PAGES; page++)
        CHECK_EQ(*counter(page), passes);
}

SOLO(transparency, thread_loses_no_store) {
    buffer = map_untouched(LENGTH);
    interrupt_passes(count, cycle);
    expect_every_pass_counted();
}

static void fork_and_overwrite(void) {
    pid_t child = fork_bound();
    if (child == 0) {
        wipe(buffer, LENGTH);
        _exit(0);
    }
    expect_clean_exit(child);
}

SOLO(transparency, thread_loses_no_store_while_another_forks) {
    buffer = map_untouched(LENGTH);
    pin(buffer, LENGTH);
    interrupt_passes(count, fork_and_overwrite);
    expect_every_pass_counted();
}

static void *count_once(void *unused) {
    count();
    return unused;
}

static void count_in_new_thread(void) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, count_once, NULL));
    OK(pthread_join(thread, NULL));
}

SOLO(transparency, threads_that_come_and_go_lose_no_store) {
    buffer = map_untouched(LENGTH);
    interrupt_passes(count_in_new_thread, cycle);
    expect_every_pass_counted();
}

static void count_while_registered(void) {
    struct ibv_mr *mr = pin(buffer + LENGTH / 4, LENGTH / 2);
    count();
    unpin(mr);
}

SOLO(transparency, two_threads_may_register_the_same_pages_at_once) {
    buffer = map_untouched(LENGTH);
    adapter();
    interrupt_passes(count_while_registered, cycle);
    expect_every_pass_counted();
}

static void count_in_handler(int signal) {
    (void)signal;
    count();
    passes++;
}

SOLO(transparency, signal_handler_loses_no_store) {
    buffer = map_untouched(LENGTH);
    adapter();
    struct sigaction action = {.sa_handler = count_in_handler, .sa_flags = SA_RESTART};
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    struct timespec period = {.tv_nsec = 200 * MICROSECOND};
    timer_t timer;
    OK(sigaction(SIGUSR1, &action, NULL));
    OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
    OK(timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL));
    while (passes < 10 * CYCLES)
        cycle();
    OK(timer_delete(timer));
    CHECK(signal(SIGUSR1, SIG_IGN) != SIG_ERR);
    expect_every_pass_counted();
}

static int ends[2];

static void send_message(void) {
    uint8_t message[MESSAGE];
    fill_pattern(message, MESSAGE, passes);
    CHECK_EQ(write(ends[1], message, MESSAGE), MESSAGE);
}

static void read_message(void) {
    send_message();
    CHECK_EQ(read(ends[0], buffer + 1, MESSAGE), MESSAGE);
    take_pattern(buffer + 1, MESSAGE, passes);
}

SOLO(transparency, read_loses_no_byte) {
    buffer = map_pages(NULL, LENGTH, 0);
    OK(pipe(ends));
    interrupt_passes(read_message, cycle);
    expect_untouched(buffer, LENGTH);
}

static void receive_message(void) {
    send_message();
    CHECK_EQ(recv(ends[0], buffer + 1, MESSAGE, 0), MESSAGE);
    take_pattern(buffer + 1, MESSAGE, passes);
}

SOLO(transparency, recv_loses_no_byte) {
    buffer = map_pages(NULL, LENGTH, 0);
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    interrupt_passes(receive_message, cycle);
    expect_untouched(buffer, LENGTH);
}

static void read_from_disk(void) {
    CHECK_EQ(pread(ends[0], buffer, LENGTH, 0), LENGTH);
    take_pattern(buffer, LENGTH, 1);
}

/* The disk then writes to the pages, not to the addresses. */
static void prepare_direct_reads(void) {
    buffer = map_untouched(LENGTH);
    ends[0] = disk_file(LENGTH);
    SKIP_UNLESS(fcntl(ends[0], F_SETFL, O_DIRECT) == 0, "/var/tmp has no direct I/O");
    fill_pattern(buffer, LENGTH, 1);
    CHECK_EQ(pwrite(ends[0], buffer, LENGTH, 0), LENGTH);
    wipe(buffer, LENGTH);
}

SOLO(transparency, direct_read_loses_no_byte) {
    prepare_direct_reads();
    interrupt_passes(read_from_disk, cycle);
}

SOLO(transparency, asynchronous_direct_read_loses_no_byte) {
    aio_context_t context = 0;
    SKIP_UNLESS(syscall(SYS_io_setup, 1, &context) == 0, "the kernel has no AIO");
    prepare_direct_reads();
    struct iocb request = {.aio_lio_opcode = IOCB_CMD_PREAD,
                           .aio_fildes = ends[0],
                           .aio_buf = (uintptr_t)buffer,
                           .aio_nbytes = LENGTH};
    REPEAT(round, CYCLES) {
        struct io_event done;
        CHECK_EQ(syscall(SYS_io_submit, context, 1, &(struct iocb *){&request}), 1);
        cycle();
        CHECK_EQ(syscall(SYS_io_getevents, context, 1, 1, &done, NULL), 1);
        CHECK_EQ(done.res, LENGTH);
        take_pattern(buffer, LENGTH, 1);
    }
}

/* The thread's own calls then run on the pages that are registered. */
static void *count_on_stack(void *unused) {
    uint8_t *frame = __builtin_alloca(LENGTH);
    buffer = memset(frame, 0, LENGTH);
    repeat(count);
    expect_every_pass_counted();
    return unused;
}

SOLO(transparency, running_thread_may_have_its_stack_registered_by_another) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, count_on_stack, NULL));
    WAIT_UNTIL(passes > 0);
    REPEAT(round, CYCLES)
        cycle();
    stopping = true;
    OK(pthread_join(thread, NULL));
}

SOLO(transparency, peer_loses_no_access_while_an_overlapping_region_comes_and_goes) {
    dma_begin();
    buffer = map_untouched(LENGTH);
    dma_start_adding(pin((void *)counter(1), sizeof(uint64_t)));
    REPEAT(round, CYCLES)
        cycle();
    uint64_t additions = dma_stop_adding();
    CHECK_EQ(*counter(1), additions);
}
