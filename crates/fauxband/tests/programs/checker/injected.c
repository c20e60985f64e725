/* What a program sees of faults that it has `fauxband fault` inject. */
#include "checker.h"

#include <stdarg.h>

__attribute__((format(printf, 1, 2))) static void fault(const char *format, ...) {
    char words[160], command[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(words, sizeof words, format, arguments);
    va_end(arguments);
    snprintf(command, sizeof command, "fauxband fault %s >/dev/null", words);
    REQUIRE(system(command) == 0, "`%s` failed", command);
}

SOLO(injected, only_the_named_qp_goes_into_error) {
    struct end *end = LOOPBACK(), *bystander = LOOPBACK();
    post_empty_receives(end, 0, 3);
    fault("add qp-error --on node1 --qp %u", end->qp->qp_num);
    expect_async_event(IBV_EVENT_QP_FATAL, end->qp);
    expect_state(end, IBV_QPS_ERR);
    expect_receives(end, 0, 3, IBV_WC_WR_FLUSH_ERR);
    expect_state(end->target, IBV_QPS_RTS);
    verify_traffic(bystander);
    expect_no_async_event();
}

SOLO(injected, every_status_strikes_the_counted_request_and_its_responder) {
    enum { NONE = -1 };
    static const struct {
        const char *name;
        enum ibv_wc_status status;
        int event;
    } statuses[] = {
        {"LOC_LEN_ERR", IBV_WC_LOC_LEN_ERR, NONE},
        {"LOC_QP_OP_ERR", IBV_WC_LOC_QP_OP_ERR, NONE},
        {"LOC_PROT_ERR", IBV_WC_LOC_PROT_ERR, NONE},
        {"MW_BIND_ERR", IBV_WC_MW_BIND_ERR, NONE},
        {"BAD_RESP_ERR", IBV_WC_BAD_RESP_ERR, NONE},
        {"REM_INV_REQ_ERR", IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR},
        {"REM_ACCESS_ERR", IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR},
        {"REM_OP_ERR", IBV_WC_REM_OP_ERR, IBV_EVENT_QP_FATAL},
        {"RETRY_EXC_ERR", IBV_WC_RETRY_EXC_ERR, NONE},
        {"RNR_RETRY_EXC_ERR", IBV_WC_RNR_RETRY_EXC_ERR, NONE},
    };
    struct end *bystander = LOOPBACK();
    FOR_EACH(it, statuses) {
        note("%s", it->name);
        struct end *end = LOOPBACK();
        fault("add status --on node1 --qp %u --status %s --after-messages 2", end->qp->qp_num,
              it->name);
        PERFORM(bystander, .length = 8);
        struct work list[4];
        for (unsigned id = 0; id < COUNT(list); id++)
            list[id] = (struct work){.id = id, .length = 5000};
        post_list(end, list, COUNT(list));
        expect_sent(end, 0, IBV_WC_SUCCESS);
        expect_sent(end, 1, IBV_WC_SUCCESS);
        expect_sent(end, 2, it->status);
        expect_sent(end, 3, IBV_WC_WR_FLUSH_ERR);
        if (it->event != NONE)
            expect_async_event(it->event, end->target->qp);
        expect_state(end->target, it->event == NONE ? IBV_QPS_RTS : IBV_QPS_ERR);
        PERFORM(bystander, .length = 8);
    }
}

SOLO(injected, a_datagram_qp_is_spared_what_only_a_reliable_one_can_get) {
    struct end *datagrams = LOOPBACK(.type = IBV_QPT_UD);
    fault("add status --status RETRY_EXC_ERR");
    PERFORM(datagrams, .opcode = IBV_WR_SEND);
    fault("clear");
    fault("add status --status LOC_PROT_ERR");
    POST(datagrams, .opcode = IBV_WR_SEND, .id = 1);
    expect_sent(datagrams, 1, IBV_WC_LOC_PROT_ERR);
    expect_state(datagrams, IBV_QPS_SQE);
    end_move(datagrams, IBV_QPS_RTS);
    PERFORM(datagrams, .opcode = IBV_WR_SEND);
}

SOLO(injected, a_count_of_packets_can_end_within_a_message) {
    struct end *end = LOOPBACK();
    const size_t mtu = 128u << end->attr.path_mtu, arrives = 3 * mtu;
    memset(end->local.bytes, 1, 8 * mtu);
    memset(end->target->exposed.bytes, 0, 8 * mtu);
    fault("add qp-error --on node1 --qp %u --after-packets 3", end->qp->qp_num);
    POST(end, .id = 1, .length = 8 * mtu);
    expect_sent(end, 1, IBV_WC_WR_FLUSH_ERR);
    CHECK_EQ(end->target->exposed.bytes[arrives - 1], 1);
    CHECK_EQ(end->target->exposed.bytes[arrives], 0);
    expect_async_event(IBV_EVENT_QP_FATAL, end->qp);
}

SOLO(injected, a_failed_post_names_its_request_and_posts_nothing) {
    struct end *end = LOOPBACK();
    fault("add call --verb ibv_post_send --errno ENOMEM --nth 2 --times 2");
    PERFORM(end, .id = 1);
    struct ibv_send_wr *refused, send = {.wr_id = 2, .send_flags = IBV_SEND_SIGNALED};
    for (int tries = 0; tries < 2; tries++) {
        refused = NULL;
        CHECK_EQ(ibv_post_send(end->qp, &send, &refused), ENOMEM);
        CHECK(refused == &send);
    }
    PERFORM(end, .id = 3);
    expect_empty(end->send_cq);

    struct ibv_recv_wr *unposted = NULL, receive = {0};
    fault("add call --verb ibv_post_srq_recv --errno EINVAL");
    struct ibv_srq *srq = srq_create(4, 1);
    CHECK_EQ(ibv_post_srq_recv(srq, &receive, &unposted), EINVAL);
    CHECK(unposted == &receive);
    OK(ibv_post_srq_recv(srq, &receive, &unposted));
}

SOLO(injected, a_failed_batch_is_taken_back) {
    struct end *end = LOOPBACK(.builders = true);
    fault("add call --on node1 --qp %u --verb ibv_post_send --errno EIO", end->qp->qp_num);
    PERFORM(end->target, .id = 1);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
    ibv_wr_start(qp);
    qp->wr_id = 2;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, 0, 0);
    ibv_wr_set_sge_list(qp, 0, NULL);
    CHECK_EQ(ibv_wr_complete(qp), EIO);
    PERFORM(end, .id = 3);
    expect_empty(end->send_cq);
}

SOLO(injected, a_failed_poll_or_arming_loses_nothing) {
    struct end *end = LOOPBACK(.channel = true);
    fault("add call --on node2 --verb ibv_poll_cq --errno EPERM");
    fault("add call --on node1 --verb ibv_poll_cq --errno EIO");
    fault("add call --verb ibv_req_notify_cq --errno EBUSY");
    POST(end, .id = 1);
    struct ibv_wc wc;
    CHECK_EQ(ibv_poll_cq(end->send_cq, 1, &wc), -EIO);
    CHECK_EQ(ibv_req_notify_cq(end->send_cq, 0), EBUSY);
    expect_sent(end, 1, IBV_WC_SUCCESS);
    fault("clear");
}

SOLO(injected, a_command_counts_once_and_a_failed_one_changes_nothing) {
    struct ibv_context *context = adapter()->context;
    fault("add call --verb ibv_create_cq --errno ENOSPC --nth 3");
    fault("add call --verb ibv_dealloc_pd --errno EBUSY");
    for (int call = 1; call <= 4; call++) {
        errno = 0;
        struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, NULL, 0);
        CHECK_EQ(cq ? 0 : errno, call == 3 ? ENOSPC : 0);
    }
    struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
    CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_dealloc_pd(pd));
}

SOLO(injected, locked_memory_counts_whole_pages_of_regions_and_queues) {
    struct ibv_pd *pd = adapter()->pd;
    const size_t page = getpagesize();
    char *pages = MADE(aligned_alloc(page, 8 * page));
    fault("add memlock --limit %zu", 8 * page);
    struct ibv_mr *six = MADE(ibv_reg_mr(pd, pages, 6 * page, 0));
    MADE(ibv_reg_mr(pd, pages + page - 1, 2, 0));
    CHECK_ERRNO(!ibv_reg_mr(pd, pages, 1, 0), ENOMEM);
    CHECK_ERRNO(!ibv_create_cq(pd->context, 8, NULL, NULL, 0), ENOMEM);
    OK(ibv_rereg_mr(six, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
    OK(ibv_dereg_mr(six));
    struct ibv_cq *cq = MADE(ibv_create_cq(pd->context, 8, NULL, NULL, 0));
    CHECK_ERRNO(!ibv_reg_mr(pd, pages, 6 * page, 0), ENOMEM);
    OK(ibv_destroy_cq(cq));
    fault("add memlock --limit 0");
    CHECK_ERRNO(!ibv_reg_mr(pd, pages, 1, 0), EPERM);
    fault("clear");
    MADE(ibv_reg_mr(pd, pages, 8 * page, 0));
}

SOLO(injected, a_failed_device_lets_objects_be_stopped_and_destroyed) {
    struct end *end = LOOPBACK();
    struct ibv_context *context = adapter()->context;
    post_empty_receives(end, 0, 3);
    fault("add fatal --on node1");
    expect_async_event(IBV_EVENT_DEVICE_FATAL, NULL);
    expect_receives(end, 0, 3, IBV_WC_WR_FLUSH_ERR);
    CHECK_ERRNO(!ibv_open_device(context->device), EIO);
    fault("clear");

    expect_no_async_event();
    CHECK_ERRNO(!ibv_alloc_pd(context), EIO);
    OK(end_modify(end, IBV_QPS_RESET, 0));
    CHECK_EQ(end_modify(end, IBV_QPS_INIT, required_attributes(end, IBV_QPS_INIT)), EIO);
    end_destroy(end);
    adapter_close();
    verify_traffic(LOOPBACK());
}

SOLO(injected, a_removed_device_fails_every_command_and_ends_every_wait) {
    struct end *end = LOOPBACK(.channel = true);
    struct ibv_context *context = adapter()->context;
    struct waiter waiter;
    waiter_start(&waiter, end->channel);
    fault("add remove --on node1");
    waiter_join(&waiter);
    CHECK_EQ(waiter.error, EIO);
    expect_async_event(IBV_EVENT_DEVICE_FATAL, NULL);
    struct ibv_async_event event;
    CHECK_ERRNO(ibv_get_async_event(context, &event), EIO);
    CHECK(!MADE(ibv_get_device_list(NULL))[0]);
    fault("clear");

    CHECK_ERRNO(!ibv_alloc_pd(context), EIO);
    const int destroyed = getenv("RDMAV_ALLOW_DISASSOC_DESTROY") ? 0 : EIO;
    CHECK_EQ(ibv_destroy_qp(end->qp), destroyed);
    CHECK_EQ(ibv_destroy_cq(end->send_cq), destroyed);
    OK(ibv_close_device(context));
    adapter_forget();
    verify_traffic(LOOPBACK());
}

SOLO(injected, a_failed_device_can_then_be_removed) {
    struct ibv_context *context = adapter()->context;
    fault("add fatal --on node1");
    expect_async_event(IBV_EVENT_DEVICE_FATAL, NULL);
    fault("add remove --on node1");
    expect_async_event(IBV_EVENT_DEVICE_FATAL, NULL);
    struct ibv_async_event event;
    CHECK_ERRNO(ibv_get_async_event(context, &event), EIO);
    CHECK_EQ(ibv_dealloc_pd(adapter()->pd), EIO);
    fault("clear");
}

SOLO(injected, a_late_device_keeps_order_and_is_done_before_a_command) {
    struct end *end = LOOPBACK();
    fault("add late --delay 1h");
    for (unsigned round = 0; round < 50; round++) {
        POST(end, .id = 1, .length = 8);
        POST(end, .id = 2, .length = 8);
        expect_empty(end->send_cq);
        expect_sent(end, 1, IBV_WC_SUCCESS);
        expect_sent(end, 2, IBV_WC_SUCCESS);
    }
    POST(end, .id = 4, .length = 8);
    for (unsigned yields = 0; yields < 20; yields++)
        sched_yield();
    struct ibv_wc wc;
    CHECK_EQ(ibv_poll_cq(end->send_cq, 1, &wc), 1);

    POST(end, .id = 3, .length = 8);
    end_move(end, IBV_QPS_ERR);
    expect_sent(end, 3, IBV_WC_SUCCESS);
    fault("clear");
}

/* The polls that each of some writes takes, with the highest bit set if its data came earlier. */
static void time_writes(unsigned seed, unsigned polls[16]) {
    struct end *end = LOOPBACK();
    fault("add late --delay 1h --seed %u", seed);
    for (unsigned id = 0; id < 16; id++) {
        end->local.bytes[0] = 1;
        end->target->exposed.bytes[0] = 0;
        POST(end, .id = id, .length = 1);
        struct ibv_wc wc;
        for (polls[id] = 1; ibv_poll_cq(end->send_cq, 1, &wc) == 0; polls[id]++)
            polls[id] |= (unsigned)end->target->exposed.bytes[0] << 31;
    }
    fault("clear");
}

SOLO(injected, a_seed_decides_how_late_each_request_and_completion_is) {
    unsigned first[16], again[16], other[16], held = 0;
    time_writes(1, first);
    time_writes(1, again);
    time_writes(2, other);
    CHECK(!memcmp(first, again, sizeof first));
    CHECK(memcmp(first, other, sizeof first));
    FOR_EACH(polls, first) {
        CHECK_LE(2, *polls);
        held += *polls >> 31;
    }
    CHECK(0 < held && held < COUNT(first));
}
