/* Limits on locked memory, address space and file size. */
#include "checker.h"

#include "dma.h"

#include <sys/resource.h>

SOLO(pinning, lowered_lock_limit_counts_every_page_of_every_region) {
    limit_locked_memory(MIB);
    uint8_t *bytes = map_pages(NULL, 2 * MIB, 0);
    CHECK_ERRNO(!try_pin(bytes, MIB + 1, 0), ENOMEM);
    CHECK_ERRNO(!try_pin(bytes + 1, MIB, 0), ENOMEM);
    /* Linux charges a page once for each region that has it. */
    struct ibv_mr *first = pin(bytes, MIB / 2), *second = pin(bytes, MIB / 2);
    CHECK_ERRNO(!try_pin(bytes, 1, 0), ENOMEM);
    unpin(first);
    unpin(second);
    unpin(pin(bytes, MIB));
    expect_untouched(bytes, 2 * MIB);
}

SOLO(pinning, unmapped_region_counts_against_the_lock_limit_until_it_is_deregistered) {
    limit_locked_memory(MIB);
    uint8_t *bytes = map_pages(NULL, 2 * MIB, 0);
    struct ibv_mr *mr = pin(bytes + MIB, MIB);
    OK(munmap(bytes + MIB, MIB));
    CHECK_ERRNO(!try_pin(bytes, 1, 0), ENOMEM);
    unpin(mr);
    unpin(pin(bytes, MIB));
}

SOLO(pinning, lock_limit_of_zero_forbids_registration) {
    uint8_t *bytes = map_pages(NULL, page_size(), 0);
    unpin(pin(bytes, 1));
    limit_locked_memory(0);
    CHECK_ERRNO(!try_pin(bytes, 1, 0), EPERM);
}

SOLO(pinning, queues_count_against_the_lock_limit) {
    limit_locked_memory(MIB);
    uint8_t *bytes = map_pages(NULL, MIB, 0);
    CHECK_ERRNO(!ibv_create_cq(adapter()->context, 60000, NULL, NULL, 0), ENOMEM);
    struct ibv_cq *cq = MADE(ibv_create_cq(adapter()->context, 100, NULL, NULL, 0));
    CHECK_ERRNO(!try_pin(bytes, MIB, 0), ENOMEM);
    unpin(pin(bytes, MIB / 2));
    OK(ibv_destroy_cq(cq));
}

SOLO(pinning, on_demand_region_does_not_count_against_the_lock_limit) {
    NEEDS(CONNECTX);
    limit_locked_memory(MIB);
    uint8_t *bytes = map_untouched(2 * MIB);
    MADE(try_pin(bytes, 2 * MIB, IBV_ACCESS_ON_DEMAND));
    unpin(pin(bytes, MIB));
}

/* Unlike a card: a user without root could not raise it. */
SOLO(pinning, lock_limit_that_the_machine_set_does_not_bind) {
    struct rlimit limit;
    OK(getrlimit(RLIMIT_MEMLOCK, &limit));
    SKIP_UNLESS(limit.rlim_cur < GIB, "the machine sets no low limit on locked memory");
    limit_locked_memory(limit.rlim_cur);
    size_t length = limit.rlim_cur + MIB;
    unpin(pin(map_untouched(length), length));
}

SOLO(pinning, half_of_an_address_space_of_1_gib_can_be_pinned) {
    enum { LENGTH = 512 * MIB, STRIDE = 4 * MIB, PIECE = 100 };
    SKIP_UNLESS(!is_sanitized(), "AddressSanitizer needs terabytes of address space");
    OK(setrlimit(RLIMIT_AS, &(struct rlimit){GIB, GIB}));
    dma_begin();
    uint8_t *bytes = map_untouched(LENGTH);
    struct ibv_mr *mr = pin(bytes, LENGTH);
    for (size_t offset = 0; offset < LENGTH; offset += STRIDE)
        fill_pattern_from(bytes + offset, PIECE, 1, offset);
    OK(munmap(bytes, LENGTH));
    for (size_t offset = 0; offset < LENGTH; offset += STRIDE)
        verify_holds(mr, offset, PIECE, 1);
    unpin(mr);
}

/* A write to a file past that limit raises SIGXFSZ. Only pinned pages outlast munmap. */
SOLO(pinning, lowered_limit_on_file_size_does_not_keep_memory_from_being_pinned) {
    enum { LENGTH = 128 * KIB };
    dma_begin();
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){KIB, KIB}));
    uint8_t *bytes = map_secluded(LENGTH);
    unpin(pin_pattern(bytes, LENGTH, 1));
    struct ibv_mr *mr = pin(bytes, LENGTH);
    verify_in_place(mr);
    OK(munmap(bytes, LENGTH));
    verify_holds(mr, 0, LENGTH, 1);
    unpin(mr);
}
