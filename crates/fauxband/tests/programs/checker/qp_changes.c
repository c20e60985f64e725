/* What a QP's transitions set, ECE, and events that race with a destruction. */
#include "checker.h"

enum { MELLANOX = 0x15b3, OFFER = 0x30000002 };

PAIR(qp, init_to_init_changes_only_what_it_names) {
    struct end *end = UNCONNECTED();
    end->attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    end->attr.pkey_index = 1;
    end_raise(end, IBV_QPS_INIT);
    end->attr.qp_access_flags = 0;
    end->attr.pkey_index = 0;
    OK(end_modify(end, IBV_QPS_INIT, IBV_QP_PKEY_INDEX));
    CHECK_EQ(end_query(end).pkey_index, 0);
    CHECK_EQ(end_query(end).qp_access_flags, IBV_ACCESS_REMOTE_WRITE);
    end->attr.qp_access_flags = REMOTE_ACCESS;
    OK(end_modify(end, IBV_QPS_INIT, IBV_QP_ACCESS_FLAGS));
    end_meet(end);
    OK(end_modify(end, IBV_QPS_RTR, required_attributes(end, IBV_QPS_RTR)));
    OK(end_modify(end, IBV_QPS_RTS, required_attributes(end, IBV_QPS_RTS)));
    verify_traffic(end);
}

SOLO(qp, leaving_sqe_takes_a_new_qkey) {
    struct end *end = CONNECTED(.type = IBV_QPT_UD);
    verify_failure(end, (struct work){.opcode = IBV_WR_SEND, .length = 5000}, IBV_WC_LOC_LEN_ERR);
    end->peer.qkey = end->attr.qkey = QKEY + 1;
    OK(end_modify(end, IBV_QPS_RTS, IBV_QP_QKEY));
    CHECK_EQ(end_query(end).qkey, QKEY + 1);
    verify_traffic(end);
}

SOLO(qp, sqd_is_never_entered_and_so_cannot_be_left) {
    struct end *end = CONNECTED();
    CHECK_EQ(end_modify(end, IBV_QPS_SQD, 0), EINVAL);
    end->attr.cur_qp_state = IBV_QPS_SQD;
    CHECK_EQ(end_modify(end, IBV_QPS_RTS, IBV_QP_CUR_STATE), EINVAL);
    verify_traffic(end);
}

static uint32_t ece_of(const struct end *end) {
    struct ibv_ece ece = {0};
    OK(ibv_query_ece(end->qp, &ece));
    CHECK_EQ(ece.vendor_id, MELLANOX);
    return ece.options;
}

/* Returns the options that the transition gives back. */
static uint32_t move_with(struct end *end, enum ibv_qp_state state, int mask, uint32_t options) {
    OK(ibv_set_ece(end->qp, &(struct ibv_ece){.vendor_id = MELLANOX, .options = options}));
    OK(end_modify(end, state, mask));
    return ece_of(end);
}

static uint32_t raise_with(struct end *end, enum ibv_qp_state state, uint32_t options) {
    return move_with(end, state, required_attributes(end, state), options);
}

PAIR(qp, ece_is_narrowed_to_what_both_ends_have) {
    struct end *end = UNCONNECTED();
    end_meet(end);
    CHECK_EQ(ece_of(end), OFFER);
    uint32_t own = raise_with(end, IBV_QPS_INIT, plays(ROLE_TARGET) ? 0x2000000f : 0xf0000001);
    CHECK_EQ(own, plays(ROLE_TARGET) ? 0x20000002 : 0x30000000);
    trade(&own, sizeof own);
    CHECK_EQ(raise_with(end, IBV_QPS_RTR, own), 0x20000000);
    CHECK_EQ(raise_with(end, IBV_QPS_RTS, OFFER), 0x20000000);
    verify_both_ways(end);
}

SOLO(qp, ece_comes_back_from_the_transitions_that_have_a_field_for_it) {
    struct end *end = UNCONNECTED();
    end_aim(end, end_address(end));
    CHECK_EQ(raise_with(end, IBV_QPS_INIT, UINT32_MAX), OFFER);
    CHECK_EQ(move_with(end, IBV_QPS_INIT, 0, 0x20000003), 0x20000002);
    CHECK_EQ(raise_with(end, IBV_QPS_RTR, OFFER), 0x20000002);
    CHECK_EQ(raise_with(end, IBV_QPS_RTS, OFFER), 0x20000002);
    CHECK_EQ(move_with(end, IBV_QPS_RTS, 0, OFFER), 0x20000002);
    CHECK_EQ(move_with(end, IBV_QPS_ERR, 0, OFFER), 0);
    CHECK_EQ(move_with(end, IBV_QPS_RESET, 0, OFFER), 0);
    CHECK_EQ(raise_with(end, IBV_QPS_INIT, OFFER), OFFER);

    struct end *datagrams = UNCONNECTED(.type = IBV_QPT_UD);
    CHECK_EQ(ece_of(datagrams), 0);
    CHECK_EQ(raise_with(datagrams, IBV_QPS_INIT, OFFER), 0);
}

static _Atomic(struct ibv_qp *) doomed;

/* An event that is read must be of a QP whose destruction has not returned. */
static void *take_events(void *unused) {
    for (;;) {
        struct ibv_async_event event;
        OK(ibv_get_async_event(adapter()->context, &event));
        CHECK_EQ(event.event_type, IBV_EVENT_QP_ACCESS_ERR);
        CHECK(event.element.qp == doomed);
        ibv_ack_async_event(&event);
    }
    return unused;
}

PAIR(qp, event_may_race_with_a_destruction) {
    adapter();
    pthread_t reader;
    OK(pthread_create(&reader, NULL, take_events, NULL));
    for (int round = 0; round < 60; round++) {
        struct end *end = CONNECTED(.bytes = 4 * KIB);
        doomed = end->qp;
        end->peer.exposed.rkey ^= 1;
        uint64_t delay = random_below(400) * MICROSECOND;
        rendezvous();
        if (plays(ROLE_INITIATOR)) {
            sleep_for(round % 2 ? delay : 0);
            POST(end, .length = 100);
        } else {
            sleep_for(round % 2 ? 0 : delay);
        }
        end_destroy(end);
        doomed = NULL;
    }
    OK(pthread_cancel(reader));
    OK(pthread_join(reader, NULL));
    expect_no_async_event();
}
