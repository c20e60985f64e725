/* Regions that are paged on demand. */
#include "checker.h"

enum { ON_DEMAND = FULL_ACCESS | IBV_ACCESS_ON_DEMAND, LENGTH = 1000 };

/* Far from where the kernel places mappings, so that nothing else comes to lie there. */
static uint8_t *const SECLUDED = (uint8_t *)(UINT64_C(3) << 37);

static struct ibv_mr *register_on_demand(bool implicit, void *bytes, size_t length) {
    return MADE(ibv_reg_mr(adapter()->pd, implicit ? NULL : bytes, implicit ? SIZE_MAX : length,
                           ON_DEMAND));
}

static uint8_t *map_untouched(size_t pages) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    CHECK(mmap(SECLUDED, pages * page_size(), PROT_READ | PROT_WRITE, flags, -1, 0) == SECLUDED);
    return SECLUDED;
}

/* A bit for each of the first eight pages. */
static unsigned resident(uint8_t *bytes) {
    unsigned char pages[8];
    OK(mincore(bytes, COUNT(pages) * page_size(), pages));
    unsigned bits = 0;
    for (size_t page = 0; page < COUNT(pages); page++)
        bits |= (pages[page] & 1) << page;
    return bits;
}

static int prefetch(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags,
                    uint32_t key, const uint8_t *bytes, uint32_t length) {
    return ibv_advise_mr(pd, advice, flags, &(struct ibv_sge){(uintptr_t)bytes, length, key}, 1);
}

PAIR(memory, on_demand_regions_carry_traffic_on_every_transport) {
    struct ibv_device_attr_ex device;
    OK(ibv_query_device_ex(adapter()->context, NULL, &device));
    CHECK_EQ(device.odp_caps.general_caps, IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT);
    CHECK(device.odp_caps.per_transport_caps.rc_odp_caps & IBV_ODP_SUPPORT_ATOMIC);
    CHECK(device.odp_caps.per_transport_caps.uc_odp_caps & IBV_ODP_SUPPORT_WRITE);
    CHECK(device.odp_caps.per_transport_caps.ud_odp_caps & IBV_ODP_SUPPORT_RECV);
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++) {
        for (int implicit = 0; implicit < 2; implicit++) {
            struct end *end = UNCONNECTED(.type = type);
            struct buffer *buffers[] = {&end->local, &end->exposed};
            FOR_EACH(buffer, buffers) {
                buffer_deregister(*buffer);
                (*buffer)->mr = register_on_demand(implicit, (*buffer)->bytes, (*buffer)->length);
            }
            verify_traffic(end_connect(end));
        }
    }
}

PAIR(memory, on_demand_key_reaches_whatever_is_mapped_now) {
    for (int implicit = 0; implicit < 2; implicit++) {
        struct end *end = CONNECTED();
        struct ibv_mr *mr = register_on_demand(implicit, SECLUDED, MIB);
        struct region region = {(uintptr_t)SECLUDED, mr->rkey};
        SHARE_FROM_TARGET(region);
        for (int round = 0; round < 3; round++) {
            uint8_t *bytes = map_pages(SECLUDED, page_size(), MAP_FIXED_NOREPLACE);
            INITIATOR {
                fill_pattern(end->local.bytes, LENGTH, round);
                PERFORM(end, .length = LENGTH, .remote = &region);
                wipe(end->local.bytes, LENGTH);
            }
            TARGET {
                take_pattern(bytes, LENGTH, round);
            }
            expect_untouched(bytes, page_size());
            OK(munmap(bytes, page_size()));
        }
        struct work write = {.length = LENGTH, .remote = &region};
        verify_refusal(end, write, IBV_WC_REM_ACCESS_ERR);
        OK(ibv_dereg_mr(mr));
    }
}

SOLO(memory, on_demand_buffer_with_nothing_mapped_is_a_protection_error) {
    struct end *end = LOOPBACK();
    struct ibv_sge hole = {(uintptr_t)SECLUDED, LENGTH, register_on_demand(true, NULL, 0)->lkey};
    verify_failure(end, (struct work){.pieces = &hole, .piece_count = 1}, IBV_WC_LOC_PROT_ERR);
    verify_target_unaffected(end);
}

/* The data path has such addresses for the adapters' own memory. */
SOLO(memory, on_demand_key_does_not_reach_addresses_that_no_process_has) {
    for (uint64_t top = 4; top < 8; top++) {
        for (int implicit = 0; implicit < 2; implicit++) {
            struct end *end = LOOPBACK();
            struct ibv_mr *mr = register_on_demand(implicit, (void *)(top << 61), GIB);
            struct region region = {top << 61, mr->rkey};
            struct work read = {.opcode = IBV_WR_RDMA_READ, .length = 8, .remote = &region};
            verify_refusal(end, read, IBV_WC_REM_ACCESS_ERR);
        }
    }
}

SOLO(memory, pages_come_in_by_traffic_and_by_prefetch_only) {
    struct end *end = LOOPBACK();
    size_t page = page_size();
    uint8_t *bytes = map_untouched(8);
    struct ibv_mr *mr = register_on_demand(false, bytes, 8 * page);
    CHECK_EQ(resident(bytes), 0);
    OK(prefetch(end->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, IBV_ADVISE_MR_FLAG_FLUSH, mr->lkey,
                bytes, 8 * page));
    CHECK_EQ(resident(bytes), 0);
    struct ibv_sge two[] = {{(uintptr_t)bytes + page, 1, mr->lkey},
                            {(uintptr_t)bytes + 3 * page - 1, page, mr->lkey}};
    OK(ibv_advise_mr(end->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, two,
                     2));
    CHECK_EQ(resident(bytes), 0x0e);
    OK(prefetch(end->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, 0, mr->lkey, bytes + 5 * page, 1));
    WAIT_UNTIL(resident(bytes) == 0x2e);
    PERFORM(end, .length = 1, .remote = &(struct region){(uintptr_t)bytes + 7 * page, mr->rkey});
    CHECK_EQ(resident(bytes), 0xae);
}

SOLO(memory, prefetch_is_refused_as_linux_refuses_it) {
    const enum ibv_advise_mr_advice read = IBV_ADVISE_MR_ADVICE_PREFETCH;
    const uint32_t flush = IBV_ADVISE_MR_FLAG_FLUSH;
    struct ibv_pd *pd = adapter()->pd, *other = MADE(ibv_alloc_pd(adapter()->context));
    size_t page = page_size();
    uint8_t *bytes = map_untouched(1);
    uint32_t pinned = MADE(ibv_reg_mr(pd, bytes, page, 0))->lkey;
    uint32_t key = MADE(ibv_reg_mr(pd, bytes, 2 * page, IBV_ACCESS_ON_DEMAND))->lkey;
    OK(prefetch(pd, read, flush, key, bytes, page));
    CHECK_EQ(prefetch(pd, read, flush, pinned, bytes, 1), ENOENT);
    CHECK_EQ(prefetch(pd, read, 0, key ^ 1, bytes, 1), ENOENT);
    CHECK_EQ(prefetch(other, read, 0, key, bytes, 1), EPERM);
    CHECK_EQ(prefetch(pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, 0, key, bytes, 1), EPERM);
    CHECK_EQ(prefetch(pd, 3, flush, key, bytes, 1), EOPNOTSUPP);
    CHECK_EQ(prefetch(pd, read, 2, key, bytes, 1), EINVAL);
    CHECK_EQ(prefetch(pd, read, flush, key, bytes - 1, 2), EFAULT);
    CHECK_EQ(prefetch(pd, read, flush, key, bytes + page, 1), EFAULT);
    OK(prefetch(pd, read, 0, key, bytes + page, 1));

    CHECK_ERRNO(!ibv_reg_mr_iova2(pd, NULL, SIZE_MAX, page, IBV_ACCESS_ON_DEMAND), EINVAL);
    CHECK_ERRNO(!ibv_reg_mr(pd, NULL, SIZE_MAX, IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB), EINVAL);
}
