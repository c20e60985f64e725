/* Asynchronous events that are not errors. */
#include "checker.h"

static void consume(struct end *end, uint64_t first_id, unsigned count) {
    INITIATOR {
        send_empty_messages(end, count);
    }
    TARGET {
        expect_receives(end, first_id, count, IBV_WC_SUCCESS);
    }
}

PAIR(events, srq_limit_fires_once_and_disarms) {
    struct ibv_srq *srq = srq_create(16, 1);
    struct end *end = CONNECTED(.srq = srq);
    for (int round = 0; round < 2; round++) {
        struct ibv_srq_attr attr = {.srq_limit = 4};
        TARGET {
            post_empty_receives(end, 0, 8);
            OK(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
        }
        consume(end, 0, 3);
        expect_no_async_event();
        consume(end, 3, 2);
        TARGET {
            expect_async_event(IBV_EVENT_SRQ_LIMIT_REACHED, srq);
            OK(ibv_query_srq(srq, &attr));
            CHECK_EQ(attr.srq_limit, 0);
        }
        consume(end, 5, 3);
        expect_no_async_event();
    }
}

PAIR(events, failed_qp_reaches_its_last_wqe_and_leaves_the_srq_to_others) {
    struct ibv_srq *srq = srq_create(16, 1);
    struct end *failing = CONNECTED(.srq = srq), *other = CONNECTED(.srq = srq);
    post_empty_receives(other, 0, 4);
    consume(failing, 0, 1);
    end_move(failing, IBV_QPS_ERR);
    expect_async_event(IBV_EVENT_QP_LAST_WQE_REACHED, failing->qp);
    expect_empty(failing->recv_cq);
    consume(other, 1, 3);
    expect_no_async_event();
}

PAIR(events, first_packet_in_rtr_establishes_communication) {
    FOR_EACH_TYPE(type, IBV_QPT_UC) {
        struct end *end = UNCONNECTED(.type = type);
        end_meet(end);
        end_raise(end, plays(ROLE_TARGET) ? IBV_QPS_RTR : IBV_QPS_RTS);
        expect_no_async_event();
        verify_traffic(end);
        TARGET {
            expect_async_event(IBV_EVENT_COMM_EST, end->qp);
            expect_state(end, IBV_QPS_RTR);
        }
        expect_no_async_event();
    }
}

SOLO(events, destroying_a_qp_withdraws_its_unread_events) {
    struct ibv_srq *srq = srq_create(4, 1);
    struct end *ends[3];
    FOR_EACH(end, ends) {
        *end = CONNECTED(.srq = srq);
        end_move(*end, IBV_QPS_ERR);
    }
    wait_readable(adapter()->context->async_fd);
    end_destroy(ends[0]);
    expect_async_event(IBV_EVENT_QP_LAST_WQE_REACHED, ends[1]->qp);
    wait_readable(adapter()->context->async_fd);
    end_destroy(ends[2]);
    expect_no_async_event();
    end_destroy(ends[1]);
}
