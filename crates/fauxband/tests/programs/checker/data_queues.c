/* Many requests at once: order, signalling, and counters that wrap. */
#include "checker.h"

enum { SLOT = 16, LONG_LIST = 1000 };

/* Sends `count` small messages by one doorbell, of which only the last is signalled. */
static void verify_burst(struct end *end, uint64_t first, unsigned count) {
    note("burst of %u sends from number %llu", count, (unsigned long long)first);
    TARGET {
        for (unsigned i = 0; i < count; i++)
            post_receive(end, first + i, i * SLOT, SLOT);
    }
    INITIATOR {
        struct work list[count];
        for (unsigned i = 0; i < count; i++) {
            fill_pattern(end->local.bytes + i * SLOT, 11, first + i);
            list[i] = (struct work){.opcode = IBV_WR_SEND,
                                    .id = first + i,
                                    .length = 11,
                                    .local_offset = i * SLOT,
                                    .unsignalled = i + 1 < count};
        }
        post_list(end, list, count);
        expect_sent(end, first + count - 1, IBV_WC_SUCCESS);
        expect_empty(end->send_cq);
    }
    TARGET {
        for (unsigned i = 0; i < count; i++) {
            CHECK_EQ(expect_received(end, first + i, IBV_WC_SUCCESS).byte_len, 11);
            take_pattern(end->exposed.bytes + i * SLOT, 11, first + i);
        }
        expect_clean(&end->exposed);
    }
}

static void verify_counter_wrap(struct end *end) {
    for (uint64_t sent = 0; sent < 70000; sent += LONG_LIST)
        verify_burst(end, sent, LONG_LIST);
}

PAIR(data, queue_counters_wrap_at_16_bits) {
    verify_counter_wrap(CONNECTED(.depth = 1024));
}

PAIR(data, srq_counter_wraps_at_16_bits) {
    verify_counter_wrap(CONNECTED(.depth = 1024, .builders = true, .srq = srq_create(1023, 1)));
}

PAIR(data, full_queues_drain_and_fill_again) {
    struct end *end = CONNECTED(.depth = 8);
    for (unsigned round = 0; round < 20; round++)
        verify_burst(end, round * 8, round % 3 ? 8 : 5);
}

/* Requests of several 64-byte blocks come to straddle the end of a short ring. */
PAIR(data, long_requests_wrap_round_the_ring) {
    for (int variant = 0; variant < 4; variant += has(UD) ? 1 : 2) {
        struct end *end = CONNECTED(.type = variant & 1 ? IBV_QPT_UD : IBV_QPT_RC, .depth = 2,
                                    .builders = variant & 2, .pieces = 12, .inline_bytes = 200);
        for (int round = 0; round < 40; round++) {
            struct transfer transfer = {.flags = round % 2 ? IBV_SEND_INLINE : 0};
            transfer.length = random_below(201);
            transfer.local_pieces = 1 + random_below(12);
            transfer.remote_pieces = 1 + random_below(12);
            verify_opcodes(end, transfer);
        }
    }
}

PAIR(data, psn_wraps_at_24_bits_inside_a_message) {
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    enum { FIRST_PSN = PSN_MASK - 4, PACKETS = 20 };
    FOR_EACH(opcode, opcodes) {
        struct end *end = UNCONNECTED();
        end->attr.sq_psn = FIRST_PSN;
        end->attr.path_mtu = IBV_MTU_256;
        end_connect(end);
        TRANSFER(end, .opcode = *opcode, .length = PACKETS * 256 - 1);
        struct ibv_qp_attr attr = end_query(end);
        CHECK_EQ(plays(ROLE_INITIATOR) ? attr.sq_psn : attr.rq_psn,
                 (FIRST_PSN + PACKETS) & PSN_MASK);
        verify_traffic(end);
    }
}

PAIR(data, only_signalled_requests_complete) {
    for (int signal_all = 0; signal_all < 2; signal_all++) {
        struct end *end = CONNECTED(.signal_all = signal_all);
        INITIATOR {
            fill_pattern(end->local.bytes, 30 * 100, 1);
            for (int i = 0; i < 30; i++)
                POST(end, .id = i, .length = 100, .local_offset = i * 100, .remote_offset = i * 100,
                     .unsignalled = i % 5 != 4);
            for (int i = 0; i < 30; i++)
                if (signal_all || i % 5 == 4)
                    expect_sent(end, i, IBV_WC_SUCCESS);
            expect_empty(end->send_cq);
        }
        TARGET {
            take_pattern(end->exposed.bytes, 30 * 100, 1);
            expect_clean(&end->exposed);
        }
    }
}

PAIR(data, fenced_write_sends_what_the_read_before_it_fetched) {
    enum { LENGTH = MIB + 5 };
    for (int builders = 0; builders < 2; builders++) {
        struct end *end = CONNECTED(.bytes = 2 * LENGTH, .builders = builders);
        TARGET {
            fill_pattern(end->exposed.bytes, LENGTH, 1);
        }
        INITIATOR {
            const struct work list[] = {
                {.opcode = IBV_WR_RDMA_READ, .length = LENGTH, .unsignalled = true},
                {.id = 1, .length = LENGTH, .remote_offset = LENGTH, .flags = IBV_SEND_FENCE},
            };
            post_list(end, list, COUNT(list));
            expect_sent(end, 1, IBV_WC_SUCCESS);
        }
        TARGET {
            take_pattern(end->exposed.bytes + LENGTH, LENGTH, 1);
        }
    }
}

PAIR(data, mixed_list_runs_in_order) {
    static const struct work list[] = {
        {.id = 0, .length = 8},
        {.id = 1, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .local_offset = 8, .compare_add = 5},
        {.id = 2,
         .opcode = IBV_WR_ATOMIC_CMP_AND_SWP,
         .local_offset = 16,
         .compare_add = 105,
         .swap = 7},
        {.id = 3, .opcode = IBV_WR_RDMA_READ, .local_offset = 24, .length = 8},
        {.id = 4, .opcode = IBV_WR_SEND, .local_offset = 24, .length = 8, .flags = IBV_SEND_FENCE},
    };
    for (int builders = 0; builders < 2; builders++) {
        struct end *end = CONNECTED(.builders = builders);
        TARGET {
            post_receive(end, 0, 64, 8);
        }
        INITIATOR {
            put_word(end->local.bytes, 100);
            post_list(end, list, COUNT(list));
            FOR_EACH(work, list) {
                expect_sent(end, work->id, IBV_WC_SUCCESS);
            }
            CHECK_EQ(take_word(end->local.bytes + 8), 100);
            CHECK_EQ(take_word(end->local.bytes + 16), 105);
        }
        TARGET {
            expect_received(end, 0, IBV_WC_SUCCESS);
            CHECK_EQ(take_word(end->exposed.bytes), 7);
            CHECK_EQ(take_word(end->exposed.bytes + 64), 7);
            expect_clean(&end->exposed);
        }
    }
}

PAIR(data, more_reads_than_the_read_depth_all_complete) {
    enum { READS = 50, LENGTH = 1001 };
    struct end *end = UNCONNECTED();
    end->attr.max_rd_atomic = end->attr.max_dest_rd_atomic = 2;
    fill_pattern(end->exposed.bytes, READS * LENGTH, 1);
    end_connect(end);
    /* Both sides at once. */
    for (int i = 0; i < READS; i++)
        POST(end, .opcode = IBV_WR_RDMA_READ, .id = i, .length = LENGTH, .local_offset = i * LENGTH,
             .remote_offset = i * LENGTH);
    for (int i = 0; i < READS; i++)
        expect_sent(end, i, IBV_WC_SUCCESS);
    take_pattern(end->local.bytes, READS * LENGTH, 1);
    expect_clean(&end->local);
}

/* The writes overlap, so only the right order gives the right bytes. `bad` may be out of range. */
static void verify_tiny_writes(bool builders, unsigned bad) {
    struct end *end = CONNECTED(.depth = 1024, .builders = builders, .inline_bytes = SLOT);
    struct region wrong = {end->peer.exposed.address, end->peer.exposed.rkey ^ 0x80};
    struct work list[LONG_LIST];
    uint8_t expected[2000 + SLOT];
    wipe(expected, sizeof expected);
    fill_pattern(end->local.bytes, LONG_LIST * SLOT, random_key());
    for (unsigned i = 0; i < LONG_LIST; i++) {
        struct work *work = &list[i];
        *work =
            (struct work){.id = i, .local_offset = i * SLOT, .remote = i == bad ? &wrong : NULL};
        work->length = 1 + random_below(SLOT);
        work->remote_offset = random_below(sizeof expected - SLOT);
        work->flags = random_below(4) ? 0 : IBV_SEND_INLINE;
        work->unsignalled = i % 10 != 9;
        if (i < bad)
            memcpy(expected + work->remote_offset, end->local.bytes + i * SLOT, work->length);
    }
    INITIATOR {
        post_list(end, list, LONG_LIST);
        for (unsigned i = 0; i < LONG_LIST; i++) {
            if (i >= bad)
                expect_sent(end, i, i == bad ? IBV_WC_REM_ACCESS_ERR : IBV_WC_WR_FLUSH_ERR);
            else if (!list[i].unsignalled)
                expect_sent(end, i, IBV_WC_SUCCESS);
        }
        expect_empty(end->send_cq);
    }
    TARGET {
        for (size_t i = 0; i < sizeof expected; i++)
            REQUIRE(end->exposed.bytes[i] == expected[i], "byte %zu is %#04x, expected %#04x", i,
                    end->exposed.bytes[i], expected[i]);
        wipe(end->exposed.bytes, sizeof expected);
        expect_clean(&end->exposed);
    }
}

PAIR(data, long_list_of_tiny_writes_lands_in_order) {
    verify_tiny_writes(false, LONG_LIST);
    verify_tiny_writes(true, LONG_LIST);
}

PAIR(data, long_list_stops_exactly_at_a_bad_rkey) {
    verify_tiny_writes(false, 503);
    verify_tiny_writes(true, 1 + random_below(LONG_LIST - 2));
}

PAIR(data, aborted_builders_send_nothing) {
    struct end *end = CONNECTED(.builders = true);
    INITIATOR {
        struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
        ibv_wr_start(qp);
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_rdma_write(qp, end->peer.exposed.rkey, end->peer.exposed.address + 50000);
        ibv_wr_set_inline_data(qp, "abort", 5);
        ibv_wr_abort(qp);
    }
    verify_traffic(end);
}

PAIR(data, srq_hands_its_receives_to_several_qps_in_order) {
    enum { QPS = 4, MESSAGES = 32, LENGTH = 300 };
    struct ibv_srq *srq = srq_create(MESSAGES, 1);
    struct end *ends[QPS] = {CONNECTED(.srq = srq)}, *first = ends[0];
    for (int i = 1; i < QPS; i++)
        ends[i] = CONNECTED(.srq = srq, .recv_cq = first->recv_cq);
    TARGET {
        for (int i = 0; i < MESSAGES; i++)
            post_receive(first, i, i * LENGTH, LENGTH);
    }
    for (int i = 0; i < MESSAGES; i++) {
        struct end *end = ends[random_below(QPS)];
        INITIATOR {
            fill_pattern(end->local.bytes, LENGTH, i);
            PERFORM(end, .opcode = IBV_WR_SEND, .length = LENGTH);
        }
        TARGET {
            expect_received(end, i, IBV_WC_SUCCESS);
            take_pattern(first->exposed.bytes + i * LENGTH, LENGTH, i);
            expect_clean(&first->exposed);
        }
    }
}
