/* Queues that are full, flushed, reset or shared by threads. */
#include "checker.h"

enum { DEPTH = 64, THREADS = 2 };

static atomic_bool finished;

SOLO(data, full_queues_refuse_work_until_completions_are_polled) {
    struct end *end = CONNECTED(.depth = DEPTH, .cq_entries = 8 * DEPTH);
    struct ibv_send_wr send = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
    struct ibv_send_wr *bad_send;
    struct ibv_recv_wr receive = {0}, *bad_receive;
    post_empty_receives(end, 0, end->cap.max_recv_wr);
    CHECK_EQ(ibv_post_recv(end->qp, &receive, &bad_receive), ENOMEM);
    for (unsigned i = 0; i < end->cap.max_send_wr; i++)
        OK(ibv_post_send(end->qp, &send, &bad_send));
    CHECK_EQ(ibv_post_send(end->qp, &send, &bad_send), ENOMEM);
    expect_sent(end, 0, IBV_WC_SUCCESS);
    OK(ibv_post_send(end->qp, &send, &bad_send));
    for (unsigned i = 0; i < end->cap.max_send_wr; i++)
        expect_sent(end, 0, IBV_WC_SUCCESS);
    expect_empty(end->send_cq);
}

SOLO(errors, work_behind_a_failure_is_flushed_once) {
    struct end *end = LOOPBACK();
    struct region nowhere = {end->peer.exposed.address, end->peer.exposed.rkey ^ 0x55};
    post_empty_receives(end, 10, 3);
    post_list(end, (struct work[]){{.id = 1, .length = 1, .remote = &nowhere}, {.id = 2}}, 2);
    WAIT_UNTIL(end_query(end).qp_state == IBV_QPS_ERR);
    /* HiSilicon's adapters flush when told to, which libhns does on seeing the failure. */
    if (!has(CONNECTX))
        expect_empty(end->recv_cq);
    expect_sent(end, 1, IBV_WC_REM_ACCESS_ERR);
    expect_sent(end, 2, IBV_WC_WR_FLUSH_ERR);
    expect_receives(end, 10, 3, IBV_WC_WR_FLUSH_ERR);
    POST(end, .id = 3);
    post_empty_receives(end, 13, 1);
    expect_sent(end, 3, IBV_WC_WR_FLUSH_ERR);
    expect_received(end, 13, IBV_WC_WR_FLUSH_ERR);
    expect_empty(end->send_cq);
    expect_empty(end->recv_cq);
}

SOLO(data, a_reset_or_destroyed_qp_leaves_its_room_in_a_cq) {
    struct ibv_cq *cq = MADE(ibv_create_cq(adapter()->context, DEPTH - 1, NULL, NULL, 0));
    for (unsigned round = 0; round < 6; round++) {
        struct end *end = CONNECTED(.recv_cq = cq);
        post_empty_receives(end, 0, DEPTH - 2);
        send_empty_messages(end, DEPTH - 2);
        if (round == 5)
            expect_receives(end, 0, DEPTH - 2, IBV_WC_SUCCESS);
        else if (round % 2)
            end_move(end, IBV_QPS_RESET);
        else
            end_destroy_qp(end);
    }
    expect_empty(cq);
    expect_no_async_event();
}

static void *keep_polling(void *cq) {
    /* libhns forgets a QP before it cleans the CQs, and a poll in between fails. */
    for (struct ibv_wc wc; !finished; sched_yield())
        CHECK(ibv_poll_cq(cq, 1, &wc) >= 0 || !has(CONNECTX));
    return NULL;
}

SOLO(data, qps_are_destroyed_while_other_threads_poll_both_their_cqs) {
    struct end *end = UNCONNECTED(.cq_entries = 16 * DEPTH);
    struct ibv_cq *cqs[THREADS] = {end->send_cq, end->recv_cq};
    pthread_t threads[THREADS];
    for (unsigned i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, keep_polling, cqs[i]));
    REPEAT(round, 200) {
        /* In turn the other way round, so that the locks must be ordered. */
        struct ibv_qp_init_attr attr = {.send_cq = cqs[round % 2], .recv_cq = cqs[1 - round % 2]};
        attr.cap = (struct ibv_qp_cap){DEPTH, DEPTH, 1, 1, 0};
        attr.qp_type = IBV_QPT_RC;
        end_destroy_qp(end);
        end->qp = MADE(ibv_create_qp(end->pd, &attr));
        end_connect(end);
        post_empty_receives(end, 0, 4);
        for (unsigned i = 0; i < 4; i++)
            POST(end, .opcode = IBV_WR_SEND);
    }
    finished = true;
    for (unsigned i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
    expect_no_async_event();
}

static void *post_half(void *end) {
    post_empty_receives(end, 0, 16 * DEPTH / THREADS);
    return NULL;
}

SOLO(data, threads_post_to_one_srq) {
    struct end *end = CONNECTED(.srq = srq_create(16 * DEPTH, 1));
    pthread_t threads[THREADS];
    for (unsigned i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, post_half, end));
    for (unsigned i = 0; i < 16 * DEPTH; i++) {
        struct ibv_wc wc;
        PERFORM(end, .opcode = IBV_WR_SEND);
        WAIT_UNTIL(poll_one(end->recv_cq, &wc));
        check_status(&wc, IBV_WC_SUCCESS);
    }
    for (unsigned i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
}

SOLO(data, small_messages_arrive_by_either_kind_of_cq_and_posting) {
    for (unsigned kind = 0; kind < 4; kind++) {
        struct end *end = CONNECTED(.pieces = 4, .inline_bytes = 64, .builders = kind & 1,
                                    .wc_flags = kind & 2 ? IBV_WC_STANDARD_FLAGS : 0);
        for (uint32_t length = 1; length <= 64; length++) {
            unsigned flags = length <= end->cap.max_inline_data ? IBV_SEND_INLINE : 0;
            fill_pattern(end->local.bytes, length, length);
            post_receive(end, length, 0, 64);
            PERFORM(end, .opcode = IBV_WR_SEND, .length = length, .flags = flags);
            CHECK_EQ(expect_received(end, length, IBV_WC_SUCCESS).byte_len, length);
            take_pattern(end->exposed.bytes, length, length);
        }
        expect_clean(&end->exposed);
    }
}
