/* Resizing a CQ, and its clock. */
#include "checker.h"

#include <time.h>

static void fill_cq(struct end *end, uint64_t *next_id, unsigned count) {
    TARGET {
        for (unsigned i = 0; i < count; i++)
            post_receive(end, *next_id + i, (*next_id + i) * 64, 64);
    }
    INITIATOR {
        for (unsigned i = 0; i < count; i++) {
            fill_pattern(end->local.bytes, 20, *next_id + i);
            PERFORM(end, .opcode = IBV_WR_SEND, .length = 20);
        }
    }
    *next_id += count;
}

PAIR(events, resized_cq_keeps_its_entries_in_order) {
    NEEDS(CONNECTX);
    static const int sizes[] = {100, 15, 31, 1000, 15};
    for (uint32_t cqe_bytes = 64; cqe_bytes <= 128; cqe_bytes *= 2) {
        struct end *end = CONNECTED(.cq_entries = 15, .cqe_bytes = cqe_bytes);
        uint64_t sent = 0, taken = 0;
        FOR_EACH(size, sizes) {
            fill_cq(end, &sent, 7);
            TARGET {
                OK(ibv_resize_cq(end->recv_cq, *size));
                CHECK_LE(*size, end->recv_cq->cqe);
            }
            fill_cq(end, &sent, *size > 15 ? 20 : 4);
            TARGET {
                for (; taken < sent; taken++) {
                    expect_received(end, taken, IBV_WC_SUCCESS);
                    take_pattern(end->exposed.bytes + taken * 64, 20, taken);
                }
                expect_empty(end->recv_cq);
            }
        }
        expect_no_async_event();
    }
}

static uint64_t read_ticks(void) {
    struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
    OK(ibv_query_rt_values_ex(adapter()->context, &values));
    CHECK_EQ(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK);
    return values.raw_clock.tv_sec * SECOND + values.raw_clock.tv_nsec;
}

static uint64_t real_time(void) {
    struct timespec time;
    OK(clock_gettime(CLOCK_REALTIME, &time));
    return time.tv_sec * SECOND + time.tv_nsec;
}

PAIR(events, timestamps_follow_the_device_clock_and_real_time) {
    NEEDS(CONNECTX);
    struct end *end = CONNECTED(.wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                                            IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK);
    struct ibv_cq_ex *cq = (void *)(plays(ROLE_INITIATOR) ? end->send_cq : end->recv_cq);
    post_empty_receives(end, 0, 20);
    for (uint64_t id = 0; id < 20; id++) {
        uint64_t ticks_before = read_ticks(), time_before = real_time();
        INITIATOR {
            POST(end, .opcode = IBV_WR_SEND, .id = id);
        }
        WAIT_UNTIL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == 0);
        CHECK_EQ(cq->status, IBV_WC_SUCCESS);
        CHECK_EQ(cq->wr_id, id);
        uint64_t ticks = ibv_wc_read_completion_ts(cq);
        uint64_t time = ibv_wc_read_completion_wallclock_ns(cq);
        ibv_end_poll(cq);
        CHECK_LE(ticks_before, ticks);
        CHECK_LE(ticks, read_ticks());
        CHECK_LE(time_before - SECOND, time);
        CHECK_LE(time, real_time() + SECOND);
    }
}

SOLO(events, device_clock_ticks_at_its_stated_rate) {
    NEEDS(CONNECTX);
    struct ibv_device_attr_ex attr;
    OK(ibv_query_device_ex(adapter()->context, NULL, &attr));
    CHECK(attr.hca_core_clock > 0 && attr.completion_timestamp_mask > 0);
    uint64_t start = now(), first = read_ticks();
    sleep_for(200 * MILLISECOND);
    uint64_t milliseconds = (read_ticks() - first) / attr.hca_core_clock;
    CHECK_LE(180, milliseconds);
    CHECK_LE(milliseconds, (now() - start) * 11 / 10 / MILLISECOND);
}
