/* Memory that grows or is discarded shows zeros, and never the bytes of another region. */
#include "checker.h"

#include "dma.h"

#include <dlfcn.h>

#define LENGTH (4 * page_size())

enum { OWN = 1, OTHER, LARGE = 16 * MIB };

static void *cut_to_one_page(void *bytes) {
    return MAPPED(mremap(bytes, LARGE, page_size(), 0));
}

/* The pages that the other thread cuts off take a while to free once their addresses are gone. */
static void during_remap(void action(uint8_t *)) {
    adapter();
    REPEAT(round, 12) {
        pthread_t thread;
        uint8_t *large = map_secluded(LARGE), *own = map_secluded(LENGTH);
        uint8_t *other = map_secluded(LENGTH);
        struct ibv_mr *regions[] = {pin(large, page_size()), pin_pattern(own, LENGTH, OWN),
                                    pin_pattern(other, LENGTH, OTHER)};
        OK(pthread_create(&thread, NULL, cut_to_one_page, large));
        WAIT_UNTIL(!is_mapped(large + LARGE - 1));
        action(own);
        OK(pthread_join(thread, NULL));
        FOR_EACH(mr, regions)
            unpin(*mr);
        take_pattern(other, LENGTH, OTHER);
    }
}

static void grow(uint8_t *bytes) {
    bytes = MAPPED(mremap(bytes, LENGTH, 2 * LENGTH, MREMAP_MAYMOVE));
    take_pattern(bytes, LENGTH, OWN);
    expect_zeros(bytes + LENGTH, LENGTH);
    wipe(bytes + LENGTH, LENGTH);
}

SOLO(transparency, mapping_grows_with_zeros_while_another_thread_remaps) {
    during_remap(grow);
}

static void discard(uint8_t *bytes) {
    OK(madvise(bytes, LENGTH, MADV_DONTNEED));
    expect_zeros(bytes, LENGTH);
}

SOLO(transparency, madv_dontneed_gives_zeros_while_another_thread_remaps) {
    during_remap(discard);
}

/* The kernel does not join parts of a mapping that had their first stores while they were apart. */
SOLO(transparency, mapping_that_was_first_filled_round_a_region_can_grow_as_a_whole) {
    enum { WHOLE = MIB, PART = 64 * KIB };
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    for (int deregisters_first = 0; deregisters_first < 2; deregisters_first++) {
        uint8_t *bytes = MAPPED(mmap(map_secluded(WHOLE), WHOLE, READ_WRITE, flags, -1, 0));
        struct ibv_mr *mr = pin(bytes + PART, PART);
        fill_pattern(bytes, WHOLE, OWN);
        if (deregisters_first)
            unpin(mr);
        bytes = MAPPED(mremap(bytes, WHOLE, WHOLE + PART, MREMAP_MAYMOVE));
        if (!deregisters_first)
            unpin(mr);
        take_pattern(bytes, WHOLE, OWN);
        expect_zeros(bytes + WHOLE, PART);
    }
}

/* As for a library that is loaded with RTLD_DEEPBIND. glibc's own mremap passes no hook. */
SOLO(transparency, realloc_that_passes_no_hook_spares_other_regions) {
    SKIP_UNLESS(has_glibc_allocator(), "the case calls glibc's realloc");
    void *(*bare_realloc)(void *, size_t) = MADE(dlsym(RTLD_DEFAULT, "__libc_realloc"));
    uint8_t *block = MADE(malloc(MIB)), *other = MADE(malloc(MIB));
    struct ibv_mr *regions[] = {pin_pattern(block, MIB, OWN), pin_pattern(other, MIB, OTHER)};
    block = MADE(bare_realloc(block, 2 * MIB));
    fill_pattern_from(block + MIB, MIB, OWN, MIB);
    expect_pattern(other, MIB, OTHER, 0);
    FOR_EACH(mr, regions)
        unpin(*mr);
    take_pattern(block, 2 * MIB, OWN);
    take_pattern(other, MIB, OTHER);
    free(block);
    free(other);
}
