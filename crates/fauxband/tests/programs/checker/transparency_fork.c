/* A child gets a snapshot of registered memory, and the parent's keys stay with the parent. */
#include "checker.h"

#include "dma.h"

#include <spawn.h>

#define LENGTH (3 * page_size())

enum { AT_FORK = 1, LATER, OF_CHILD };

/* The child looks only after the parent and its peer have changed their side. */
static void verify_snapshot(struct ibv_mr *mr, pid_t make_child(void), bool may_be_withheld) {
    int go[2];
    char token = 0;
    OK(pipe(go));
    fill_pattern(mr->addr, mr->length, AT_FORK);
    pid_t child = SYS(make_child());
    if (child == 0) {
        OK(close(go[1]));
        CHECK_EQ(read(go[0], &token, 1), 1);
        if (may_be_withheld && !is_mapped(mr->addr))
            _exit(0);
        take_pattern(mr->addr, mr->length, AT_FORK);
        fill_pattern(mr->addr, mr->length, OF_CHILD);
        _exit(0);
    }
    verify_in_place(mr);
    dma_write_pattern(BY_RKEY, mr, 0, mr->length, LATER);
    CHECK_EQ(write(go[1], &token, 1), 1);
    expect_clean_exit(child);
    expect_pattern(mr->addr, mr->length, LATER, 0);
    verify_holds(mr, 0, mr->length, LATER);
    unpin(mr);
}

SOLO(transparency, child_has_a_snapshot_of_a_region) {
    dma_begin();
    verify_snapshot(pin(map_pages(NULL, LENGTH, 0), LENGTH), fork, false);
}

SOLO(transparency, child_has_a_snapshot_of_regions_on_the_heap_and_the_stack) {
    uint8_t on_stack[200], *on_heap = MADE(malloc(200));
    dma_begin();
    verify_snapshot(pin(on_heap, 200), fork, false);
    verify_snapshot(pin(on_stack, sizeof on_stack), fork, false);
    free(on_heap);
}

SOLO(transparency, child_made_without_fork_handlers_has_a_snapshot) {
    dma_begin();
    verify_snapshot(pin(map_pages(NULL, LENGTH, 0), LENGTH), _Fork, false);
}

/* libibverbs then withholds regions from children, unless it knows that it need not. */
SOLO(transparency, parent_keeps_its_region_after_ibv_fork_init) {
    OK(ibv_fork_init());
    dma_begin();
    verify_snapshot(pin(map_pages(NULL, LENGTH, 0), LENGTH), fork, true);
}

SOLO(transparency, memory_registered_after_a_fork_is_not_the_childs) {
    int go[2];
    char token;
    dma_begin();
    uint8_t *bytes = map_pages(NULL, LENGTH, 0);
    OK(pipe(go));
    pid_t child = fork_bound();
    if (child == 0) {
        CHECK_EQ(read(go[0], &token, 1), 1);
        expect_untouched(bytes, LENGTH);
        _exit(0);
    }
    dma_write_pattern(BY_RKEY, pin(bytes, LENGTH), 0, LENGTH, LATER);
    CHECK_EQ(write(go[1], "", 1), 1);
    expect_clean_exit(child);
    take_pattern(bytes, LENGTH, LATER);
}

static void expect_in_child(void expectation(uint8_t *), uint8_t *bytes) {
    pid_t child = fork_bound();
    if (child == 0) {
        expectation(bytes);
        _exit(0);
    }
    expect_clean_exit(child);
}

/* The advice is given before the first registration, and during the second. */
static void verify_advice_lasts(int advice, void expectation(uint8_t *)) {
    dma_begin();
    for (int is_late = 0; is_late < 2; is_late++) {
        uint8_t *bytes = map_secluded(LENGTH);
        if (!is_late)
            OK(madvise(bytes, LENGTH, advice));
        struct ibv_mr *mr = pin(bytes, LENGTH);
        if (is_late)
            OK(madvise(bytes, LENGTH, advice));
        expect_in_child(expectation, bytes);
        verify_in_place(mr);
        unpin(mr);
        expect_in_child(expectation, bytes);
        expect_untouched(bytes, LENGTH);
    }
}

static void expect_absent(uint8_t *bytes) {
    CHECK(!is_mapped(bytes));
}

SOLO(transparency, madv_dontfork_lasts) {
    verify_advice_lasts(MADV_DONTFORK, expect_absent);
}

static void expect_wiped(uint8_t *bytes) {
    expect_zeros(bytes, LENGTH);
}

SOLO(transparency, madv_wipeonfork_lasts) {
    verify_advice_lasts(MADV_WIPEONFORK, expect_wiped);
}

static void overwrite(uint8_t *bytes) {
    wipe(bytes, LENGTH);
}

SOLO(transparency, peer_loses_no_access_while_the_process_forks) {
    dma_begin();
    uint8_t *bytes = map_untouched(LENGTH);
    dma_start_adding(pin(bytes, LENGTH));
    REPEAT(round, 40)
        expect_in_child(overwrite, bytes);
    uint64_t additions = dma_stop_adding();
    CHECK_EQ(take_word(bytes), additions);
}

SOLO(transparency, system_popen_and_posix_spawn_leave_regions_alone) {
    uint8_t on_stack[200];
    dma_begin();
    struct ibv_mr *regions[] = {pin_pattern(on_stack, sizeof on_stack, 1),
                                pin_pattern(map_untouched(LENGTH), LENGTH, 1)};
    CHECK_EQ(system("exit 7"), W_EXITCODE(7, 0));
    CHECK_EQ(pclose(MADE(popen("exit 8", "r"))), W_EXITCODE(8, 0));
    pid_t child;
    OK(posix_spawn(&child, "/bin/sh", NULL, NULL, (char *[]){"sh", "-c", ":", NULL}, environ));
    expect_clean_exit(child);
    FOR_EACH(mr, regions) {
        verify_holds(*mr, 0, (*mr)->length, 1);
        verify_in_place(*mr);
        unpin(*mr);
    }
}
