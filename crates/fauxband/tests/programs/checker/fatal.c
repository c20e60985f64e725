/* The harness kills the daemon once this has printed "ready". */
#include "checker.h"

enum { RECEIVES = 5 };

SOLO(fatal, dead_daemon_is_a_fatal_event_and_errors) {
    struct end *end = LOOPBACK(.channel = true);
    verify_traffic(end);
    post_empty_receives(end, 0, RECEIVES);
    /* The other end has no receive, so this stays outstanding. */
    POST(end, .opcode = IBV_WR_SEND, .id = 9);
    OK(ibv_req_notify_cq(end->recv_cq, 0));
    struct waiter waiter;
    waiter_start(&waiter, end->channel);
    puts("ready");

    expect_async_event(IBV_EVENT_DEVICE_FATAL, NULL);
    waiter_join(&waiter);
    REQUIRE(waiter.cq == end->recv_cq || waiter.error == EIO, "the blocked read failed: %s",
            strerror(waiter.error));
    expect_receives(end, 0, RECEIVES, IBV_WC_WR_FLUSH_ERR);
    expect_sent(end, 9, IBV_WC_WR_FLUSH_ERR);
    struct ibv_wc wc;
    CHECK_LE(ibv_poll_cq(end->recv_cq, 1, &wc), 0);

    struct ibv_port_attr port;
    CHECK_EQ(ibv_query_port(end->pd->context, PORT, &port), EIO);
    CHECK_ERRNO(!ibv_alloc_pd(end->pd->context), EIO);
    CHECK_ERRNO(!ibv_reg_mr(end->pd, end->local.bytes, 8, 0), EIO);
    CHECK_EQ(end_modify(end, IBV_QPS_RESET, 0), EIO);
    CHECK_EQ(ibv_destroy_qp(end->qp), EIO);
    OK(ibv_close_device(end->pd->context));
}
