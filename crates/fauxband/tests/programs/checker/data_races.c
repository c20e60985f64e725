/* Work that overlaps with what other threads and processes do. */
#include "checker.h"

enum { LIST = 16, LENGTH = 2048 };

static atomic_bool finished;
static _Atomic uint64_t binds, landings;

static void join(pthread_t thread) {
    finished = true;
    OK(pthread_join(thread, NULL));
}

static void *keep_rebinding(void *argument) {
    struct end *end = argument;
    struct ibv_mw *window = MADE(ibv_alloc_mw(end->pd, IBV_MW_TYPE_1));
    for (; !finished; binds++)
        bind_window(end, window, 0, KIB, IBV_ACCESS_REMOTE_WRITE);
    return NULL;
}

SOLO(data, queries_succeed_while_another_thread_rebinds_a_window) {
    NEEDS(WINDOWS);
    pthread_t thread;
    OK(pthread_create(&thread, NULL, keep_rebinding, CONNECTED()));
    WAIT_UNTIL(binds > 0);
    REPEAT(round, 50000) {
        struct ibv_port_attr port = {0};
        OK(ibv_query_port(adapter()->context, PORT, &port));
        CHECK_EQ(port.lid, adapter()->port.lid);
    }
    join(thread);
}

/* Clears the byte as a program clears a flag, which a repeated write would set again. */
static void count_landing(uint8_t *byte) {
    if (has_landed(byte) && __atomic_exchange_n(byte, GUARD, __ATOMIC_SEQ_CST) != GUARD)
        landings++;
}

static void *keep_counting(void *byte) {
    while (!finished)
        count_landing(byte);
    return NULL;
}

/* The first write, of one byte, must land once. The others give time to see it land. */
static void write_list(struct end *end, size_t last_offset, enum ibv_wc_status status) {
    struct work list[LIST];
    for (size_t i = 0; i < LIST; i++)
        list[i] = (struct work){
            .length = i ? LENGTH : 1, .remote_offset = i * LENGTH, .unsignalled = true};
    list[LIST - 1] = (struct work){.id = 1, .length = 1, .remote_offset = last_offset};
    fill_pattern(end->local.bytes, 1, 1);
    uint64_t before = landings;
    post_list(end, list, LIST);
    expect_sent(end, 1, status);
    count_landing(end->target->exposed.bytes);
    WAIT_UNTIL(landings > before);
    REQUIRE(landings == before + 1, "a write landed twice");
}

PAIR(data, listed_writes_land_once_while_another_process_deregisters) {
    struct end *end = LOOPBACK();
    rendezvous();
    if (plays(ROLE_TARGET)) {
        while (!is_readable(peer_socket()))
            buffer_register(&end->local, end->pd, end->local.iova, FULL_ACCESS);
        return;
    }
    pthread_t thread;
    OK(pthread_create(&thread, NULL, keep_counting, end->target->exposed.bytes));
    REPEAT(round, 100000)
        write_list(end, LIST * LENGTH, IBV_WC_SUCCESS);
    join(thread);
}

SOLO(data, listed_writes_land_once_when_a_later_one_faults) {
    NEEDS(CONNECTX);
    size_t page = page_size(), faulty = (LIST * LENGTH / page + 1) * page;
    struct end *end = LOOPBACK(.bytes = faulty + page), *target = end->target;
    /* Unlike a read-only page, one past the end of its file cannot be written by any means. */
    int file = SYS(memfd_create("shrinking", MFD_CLOEXEC));
    OK(ftruncate(file, page));
    CHECK(mmap(target->exposed.bytes + faulty, page, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
               file, 0) != MAP_FAILED);
    /* On demand, or the key would keep the page. */
    buffer_register(&target->exposed, target->pd, target->exposed.iova,
                    IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_ON_DEMAND);
    OK(ftruncate(file, 0));

    pthread_t thread;
    OK(pthread_create(&thread, NULL, keep_counting, target->exposed.bytes));
    REPEAT(round, 200) {
        end_move(end, IBV_QPS_RESET);
        end_move(target, IBV_QPS_RESET);
        end_loop_back(end, target);
        write_list(end, faulty, IBV_WC_REM_ACCESS_ERR);
        expect_async_event(IBV_EVENT_QP_ACCESS_ERR, target->qp);
    }
    join(thread);
}

/* In other allocators than glibc's, a small block can end with a page, as a mapped one does. */
SOLO(data, freeing_a_neighbour_leaves_a_region_alone) {
    enum { BLOCKS = 16, BYTES = 2048 };
    struct end *end = CONNECTED();
    void *blocks[BLOCKS];
    REPEAT(index, BLOCKS) {
        blocks[index] = MADE(calloc(1, BYTES));
    }
    struct ibv_mr *kept[BLOCKS] = {0};
    REPEAT(index, BLOCKS) {
        if ((uintptr_t)blocks[index] % page_size() < BYTES)
            kept[index] = MADE(ibv_reg_mr(end->pd, blocks[index], BYTES, FULL_ACCESS));
    }
    REPEAT(index, BLOCKS) {
        if (!kept[index])
            free(blocks[index]);
    }
    REPEAT(index, BLOCKS) {
        if (kept[index]) {
            struct region region = {(uintptr_t)blocks[index], kept[index]->rkey};
            PERFORM(end, .length = BYTES, .remote = &region);
        }
    }
}
