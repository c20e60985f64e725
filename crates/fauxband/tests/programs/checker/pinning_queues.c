/* Rings, doorbell records and posted buffers are pinned as regions are. */
#include "checker.h"

#include "dma.h"

enum { ARENA = MIB, LENGTH = 1000, MESSAGES = 3 };

static uint8_t *arena;

static void *allocate(struct ibv_pd *pd, void *context, size_t length, size_t alignment,
                      uint64_t type) {
    (void)pd, (void)context, (void)type;
    static size_t used;
    size_t offset = roundup(used, alignment);
    used = offset + length;
    CHECK_LE(used, ARENA);
    return memset(arena + offset, 0, length);
}

static void release(struct ibv_pd *pd, void *context, void *bytes, uint64_t type) {
    (void)pd, (void)context, (void)bytes, (void)type;
}

/* A sender whose target has its queues in the arena, and receives posted. */
static struct end *connect_to_arena(void) {
    NEEDS(CONNECTX);
    arena = map_secluded(ARENA);
    struct ibv_parent_domain_init_attr init = {
        .pd = adapter()->pd,
        .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS,
        .alloc = allocate,
        .free = release,
    };
    struct ibv_pd *domain = MADE(ibv_alloc_parent_domain(adapter()->context, &init));
    struct end *end = end_loop_back(UNCONNECTED(), UNCONNECTED(.parent_domain = domain));
    for (int i = 0; i < MESSAGES; i++)
        post_receive(end->target, i, i * LENGTH, LENGTH);
    return end;
}

static void verify_messages_land(struct end *end) {
    fill_pattern(end->local.bytes, MESSAGES * LENGTH, 1);
    for (int i = 0; i < MESSAGES; i++)
        PERFORM(end, .opcode = IBV_WR_SEND, .length = LENGTH, .local_offset = i * LENGTH);
    /* The responder serves a read only after all that came before it. */
    PERFORM(end, .opcode = IBV_WR_RDMA_READ, .length = LENGTH);
    take_pattern(end->target->exposed.bytes, MESSAGES * LENGTH, 1);
}

SOLO(pinning, queues_keep_their_pages_after_munmap) {
    struct end *end = connect_to_arena();
    OK(munmap(arena, ARENA));
    map_pages(arena, ARENA, MAP_FIXED_NOREPLACE);
    verify_messages_land(end);
    expect_untouched(arena, ARENA);
}

SOLO(pinning, queues_follow_their_pages_when_mremap_moves_them) {
    struct end *end = connect_to_arena();
    uint8_t *aside = map_secluded(ARENA);
    MAPPED(mremap(arena, ARENA, ARENA, MREMAP_MAYMOVE | MREMAP_FIXED, aside));
    map_pages(arena, ARENA, MAP_FIXED_NOREPLACE);
    verify_messages_land(end);
    expect_untouched(arena, ARENA);
    MAPPED(mremap(aside, ARENA, ARENA, MREMAP_MAYMOVE | MREMAP_FIXED, arena));
    expect_receives(end->target, 0, MESSAGES, IBV_WC_SUCCESS);
}

SOLO(pinning, posted_receive_and_atomic_land_in_the_old_pages) {
    struct end *end = LOOPBACK();
    struct buffer *exposed = &end->target->exposed;
    post_receive(end->target, 0, 8, LENGTH);
    put_word(exposed->bytes, 40);
    map_pages(exposed->bytes, exposed->length, MAP_FIXED);

    fill_pattern(end->local.bytes, LENGTH, 1);
    PERFORM(end, .opcode = IBV_WR_SEND, .length = LENGTH);
    expect_received(end->target, 0, IBV_WC_SUCCESS);
    PERFORM(end, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 2);
    wipe(end->local.bytes, LENGTH);
    PERFORM(end, .opcode = IBV_WR_RDMA_READ, .length = 8 + LENGTH);
    CHECK_EQ(take_word(end->local.bytes), 42);
    take_pattern(end->local.bytes + 8, LENGTH, 1);
    expect_clean(exposed);
}
