/* A peer that sleeps, stops, dies or becomes another program. */
#include "checker.h"

enum { LENGTH = 5000, WRITTEN = 0, READ = 8192, SENT = 16384, COUNTER = 24576 };

static void verify_served_without_running(bool stopped) {
    struct end *end = CONNECTED();
    uint8_t *exposed = end->exposed.bytes, *local = end->local.bytes;
    TARGET {
        fill_pattern(exposed + READ, LENGTH, 1);
        put_word(exposed + COUNTER, 40);
        post_receive(end, 0, SENT, LENGTH);
    }
    /* Throughout a step, the other side sleeps in a system call. */
    INITIATOR {
        if (stopped)
            stop_child(peer_pid());
        PERFORM(end, .opcode = IBV_WR_RDMA_READ, .length = LENGTH, .remote_offset = READ);
        PERFORM(end, .opcode = IBV_WR_RDMA_WRITE, .length = LENGTH, .remote_offset = WRITTEN);
        PERFORM(end, .opcode = IBV_WR_SEND, .length = LENGTH);
        take_pattern(local, LENGTH, 1);
        PERFORM(end, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 2,
                .remote_offset = COUNTER);
        CHECK_EQ(take_word(local), 40);
        OK(kill(peer_pid(), SIGCONT));
    }
    TARGET {
        expect_received(end, 0, IBV_WC_SUCCESS);
        for (size_t offset = WRITTEN; offset <= SENT; offset += READ)
            take_pattern(exposed + offset, LENGTH, 1);
        CHECK_EQ(take_word(exposed + COUNTER), 42);
        expect_clean(&end->exposed);
    }
}

PAIR(process, sleeping_target_is_served) {
    verify_served_without_running(false);
}

PAIR(process, stopped_target_is_served) {
    verify_served_without_running(true);
}

static const enum ibv_wr_opcode after_death[] = {IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ,
                                                 IBV_WR_ATOMIC_FETCH_AND_ADD};

static struct buffer memory_at_agreed_address(void) {
    uint8_t *bytes = map_pages((void *)(UINT64_C(1) << 37), LENGTH, MAP_FIXED_NOREPLACE);
    return (struct buffer){.bytes = bytes, .length = LENGTH};
}

/* One connection for each opcode, all aimed at the same memory. */
static void connect_doomed(struct end **ends) {
    struct buffer shared = memory_at_agreed_address();
    buffer_register(&shared, adapter()->pd, (uintptr_t)shared.bytes, FULL_ACCESS);
    for (size_t i = 0; i < COUNT(after_death); i++) {
        ends[i] = watchful_end((struct options){0});
        ends[i]->exposed = shared;
        end_connect(ends[i]);
        post_receive(ends[i], 0, 0, LENGTH);
        /* So that whatever the device remembers about a peer is in place. */
        INITIATOR {
            PERFORM(ends[i], .length = LENGTH);
        }
    }
}

static void expect_retries_exceeded(struct end **ends) {
    for (size_t i = 0; i < COUNT(after_death); i++) {
        fill_pattern(ends[i]->local.bytes, LENGTH, 1);
        POST(ends[i], .opcode = after_death[i], .id = i, .length = LENGTH, .compare_add = 1);
    }
    for (size_t i = 0; i < COUNT(after_death); i++) {
        expect_sent(ends[i], i, IBV_WC_RETRY_EXC_ERR);
        expect_received(ends[i], 0, IBV_WC_WR_FLUSH_ERR);
        take_pattern(ends[i]->local.bytes, LENGTH, 1);
    }
}

PAIR(process, killed_target_exceeds_retries) {
    struct end *ends[COUNT(after_death)];
    connect_doomed(ends);
    INITIATOR {
        kill_child(peer_pid());
        peer_forget();
        expect_retries_exceeded(ends);
    }
}

/* What the target becomes: it has the same process id, and memory at the same address. */
ROUTINE(process, successor) {
    peer_begin(NULL);
    struct buffer memory = memory_at_agreed_address();
    INITIATOR {
    }
    expect_untouched(memory.bytes, memory.length);
    peer_finish();
}

PAIR(process, target_that_execs_exceeds_retries_and_is_not_written_to) {
    struct end *ends[COUNT(after_death)];
    connect_doomed(ends);
    if (plays(ROLE_TARGET))
        exec_routine("process/successor", peer_socket(), run_seed());
    INITIATOR {
        expect_retries_exceeded(ends);
    }
}

PAIR(process, main_thread_exit_ends_a_process_with_no_other_thread_of_its_own) {
    struct end *end = CONNECTED(.channel = true);
    verify_traffic(end);
    rendezvous();
    if (plays(ROLE_TARGET))
        pthread_exit(NULL);
    expect_clean_exit(peer_pid());
    peer_forget();
}

static void *carry_on(void *end) {
    WAIT_UNTIL(thread_state(getpid()) == 'Z');
    verify_both_ways(end);
    peer_finish();
    return NULL;
}

PAIR(process, traffic_goes_on_after_the_main_thread_exits) {
    struct end *end = CONNECTED();
    if (plays(ROLE_TARGET)) {
        pthread_t thread;
        OK(pthread_create(&thread, NULL, carry_on, end));
        pthread_exit(NULL);
    }
    verify_both_ways(end);
}
