/* A key stays with its addresses while other threads are in calls that move or release pages. */
#include "checker.h"

#include "dma.h"

#include <malloc.h>
#include <semaphore.h>
#include <sys/prctl.h>

static void (*amid_fork)(void);

static void prepare_fork(void) {
    if (amid_fork)
        amid_fork();
}

/* Before any library's constructor, since the handler that is installed first runs last. */
static void install_handler(void) {
    OK(pthread_atfork(prepare_fork, NULL, NULL));
}
static void (*const installer)(void)
    __attribute__((used, section(".preinit_array"))) = install_handler;

static void fork_around(void action(void)) {
    amid_fork = action;
    pid_t child = fork_bound();
    if (child == 0)
        _exit(0);
    expect_clean_exit(child);
}

static struct {
    uint8_t *bytes;
    _Atomic pid_t id;
    atomic_bool may_start, has_returned;
} shrinker;

static void *shrink_when_told(void *unused) {
    shrinker.id = gettid();
    /* It must not be seen asleep before it is in the call. */
    while (!shrinker.may_start)
        sched_yield();
    MAPPED(mremap(shrinker.bytes, 2 * page_size(), page_size(), 0));
    shrinker.has_returned = true;
    return unused;
}

/* The call may also wait until the fork is over. */
static void let_shrinker_in(void) {
    shrinker.may_start = true;
    WAIT_UNTIL(shrinker.has_returned || thread_state(shrinker.id) == 'S');
}

SOLO(pinning, key_stays_with_a_mapping_that_shrinks_while_another_thread_forks) {
    pthread_t thread;
    dma_begin();
    shrinker.bytes = map_secluded(2 * page_size());
    struct ibv_mr *mr = pin(shrinker.bytes, page_size());
    OK(pthread_create(&thread, NULL, shrink_when_told, NULL));
    WAIT_UNTIL(shrinker.id != 0);
    fork_around(let_shrinker_in);
    OK(pthread_join(thread, NULL));
    verify_in_place(mr);
}

/* Too large to stay in the page file between registrations. */
enum { BLOCK = 400 * KIB };

static uint8_t *_Atomic block_to_free;
static sem_t has_block;
static atomic_bool stopping;

static void *free_blocks(void *unused) {
    /* Once it has to wait for the lock on the pins, it is late to try again. */
    OK(prctl(PR_SET_TIMERSLACK, 2 * MILLISECOND));
    for (;;) {
        OK(TEMP_FAILURE_RETRY(sem_wait(&has_block)));
        if (stopping)
            return unused;
        free(block_to_free);
        block_to_free = NULL;
    }
}

/* A heap of a thread's arena begins with the arena, the heap before it and its own size. */
static size_t size_of_heap(uintptr_t address) {
    return ((volatile size_t *)(address & -(uintptr_t)(64 * MIB)))[2];
}

static void *register_blocks(void *unused) {
    /* Room below the blocks for what the libraries allocate, so that each is the heap's last. */
    void *volatile room = MADE(malloc(BLOCK / 2)), *volatile fence = MADE(malloc(BLOCK));
    uintptr_t heap = (uintptr_t)fence;
    free(room);
    uint8_t *block = MADE(malloc(BLOCK));
    REPEAT(round, 50) {
        size_t before = size_of_heap(heap);
        block_to_free = block;
        OK(sem_post(&has_block));
        WAIT_SPINNING(size_of_heap(heap) < before || !block_to_free, MILLISECOND);
        block = MADE(malloc(BLOCK));
        struct ibv_mr *mr = pin(block, BLOCK);
        WAIT_UNTIL(!block_to_free);
        verify_same_memory(mr, BLOCK - 8, block + BLOCK - 8, 8);
        unpin(mr);
    }
    stopping = true;
    OK(sem_post(&has_block));
    return unused;
}

SOLO(pinning, key_stays_with_a_block_where_another_thread_has_just_shrunk_the_heap) {
    pthread_t owner, freer;
    SKIP_UNLESS(has_glibc_allocator(), "the case lays out a heap of glibc's");
    CHECK(mallopt(M_MMAP_THRESHOLD, 16 * MIB) && mallopt(M_TRIM_THRESHOLD, 128 * KIB));
    dma_begin();
    uint8_t *other = pin(map_secluded(page_size()), page_size())->addr;
    OK(sem_init(&has_block, false, 0));
    OK(pthread_create(&freer, NULL, free_blocks, NULL));
    OK(pthread_create(&owner, NULL, register_blocks, NULL));
    /* These calls compete with the end of each free for the lock on the pins, and so delay it. */
    while (!stopping)
        OK(madvise(other, page_size(), MADV_NORMAL));
    OK(pthread_join(owner, NULL));
    OK(pthread_join(freer, NULL));
}

static _Atomic enum { STARTED, REGISTERED, FORKING, FREED, FORKED } stage;

static void let_owner_free(void) {
    stage = FORKING;
    WAIT_UNTIL(stage == FREED);
}

static void *free_region_amid_fork(void *unused) {
    enum { LARGE = 4 * MIB };
    void *volatile room = MADE(malloc(LARGE)), *volatile fence = MADE(malloc(LARGE));
    uint8_t *block = MADE(malloc(LARGE));
    free(room);
    struct ibv_mr *mr = pin_pattern(page_of(block + LARGE / 2), page_size(), 1);
    stage = REGISTERED;
    WAIT_UNTIL(stage == FORKING);
    free(block);
    stage = FREED;
    WAIT_UNTIL(stage == FORKED);
    block = MADE(malloc(2 * LARGE));
    REQUIRE((uintptr_t)mr->addr - (uintptr_t)block < LARGE, "the heap did not grow back");
    wipe(block, 2 * LARGE);
    verify_holds(mr, 0, page_size(), 1);
    expect_untouched(block, 2 * LARGE);
    free(fence);
    return unused;
}

SOLO(pinning, key_keeps_its_pages_when_free_shrinks_a_heap_while_another_thread_forks) {
    pthread_t owner;
    SKIP_UNLESS(has_glibc_allocator(), "the case lays out a heap of glibc's");
    CHECK(mallopt(M_MMAP_THRESHOLD, 16 * MIB) && mallopt(M_TRIM_THRESHOLD, 128 * KIB));
    dma_begin();
    OK(pthread_create(&owner, NULL, free_region_amid_fork, NULL));
    WAIT_UNTIL(stage == REGISTERED);
    fork_around(let_owner_free);
    stage = FORKED;
    OK(pthread_join(owner, NULL));
}
