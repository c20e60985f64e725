/* Path migration. Both nodes need a second port, and `fauxband` must be on the path. */
#include "checker.h"

enum { SECOND_PORT = 2, ARMING = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE };

static struct ibv_port_attr port(int number) {
    struct ibv_port_attr attr;
    OK(ibv_query_port(adapter()->context, number, &attr));
    return attr;
}

static struct ibv_qp_attr paths_of(const struct end *end) {
    struct ibv_qp_attr attr;
    OK(ibv_query_qp(end->qp, &attr, ARMING | IBV_QP_AV | IBV_QP_PORT | IBV_QP_TIMEOUT,
                    &(struct ibv_qp_init_attr){0}));
    return attr;
}

static int set_state(struct end *end, enum ibv_mig_state state, int mask) {
    end->attr.path_mig_state = state;
    return end_modify(end, IBV_QPS_RTS, IBV_QP_PATH_MIG_STATE | mask);
}

/* The alternate path is between the two nodes' ports of this number. */
static void load_path(struct end *end, int number) {
    uint16_t lid = port(number).lid;
    trade(&lid, sizeof lid);
    end->attr.alt_ah_attr = (struct ibv_ah_attr){.dlid = lid, .port_num = number};
    end->attr.alt_port_num = number;
    end->attr.alt_timeout = 18;
}

/* One request and its ACK tell each end that the other is ready. */
static void arm(struct end *end) {
    OK(set_state(end, IBV_MIG_REARM, ARMING));
    CHECK_EQ(paths_of(end).path_mig_state, IBV_MIG_REARM);
    TRANSFER(end, .length = 100);
    CHECK_EQ(paths_of(end).path_mig_state, IBV_MIG_ARMED);
    rendezvous();
}

static void expect_migrated(struct end *end) {
    expect_async_event(IBV_EVENT_PATH_MIG, end->qp);
    struct ibv_qp_attr now = paths_of(end);
    CHECK_EQ(now.path_mig_state, IBV_MIG_MIGRATED);
    CHECK_EQ(now.port_num, end->attr.alt_port_num);
    CHECK_EQ(now.ah_attr.dlid, end->attr.alt_ah_attr.dlid);
    CHECK_EQ(now.timeout, end->attr.alt_timeout);
    expect_no_async_event();
}

PAIR(migration, command_moves_both_ends_and_they_can_be_armed_again) {
    CHECK(adapter()->limits.device_cap_flags & IBV_DEVICE_AUTO_PATH_MIG);
    struct end *end = CONNECTED();
    for (int turn = 0; turn < 3; turn++) {
        load_path(end, turn % 2 ? PORT : SECOND_PORT);
        arm(end);
        verify_both_ways(end);
        INITIATOR {
            OK(set_state(end, IBV_MIG_MIGRATED, 0));
        }
        verify_both_ways(end);
        expect_migrated(end);
    }
}

PAIR(migration, pulled_cable_moves_an_armed_qp_and_fails_another) {
    struct end *end = end_connect(watchful_end((struct options){0}));
    struct end *unarmed = end_connect(watchful_end((struct options){0}));
    load_path(end, SECOND_PORT);
    arm(end);
    load_path(unarmed, SECOND_PORT);
    INITIATOR {
        /* Its peer never arms, so it stays as it is. */
        OK(set_state(unarmed, IBV_MIG_REARM, ARMING));
        PERFORM(unarmed, .length = 0);
        OK(system("fauxband link down node1:1"));
        expect_async_event(IBV_EVENT_PORT_ERR, NULL);
    }
    verify_both_ways(end);
    expect_migrated(end);
    verify_failure(unarmed, (struct work){.length = 100}, IBV_WC_RETRY_EXC_ERR);
    INITIATOR {
        OK(system("fauxband link up node1:1"));
        WAIT_UNTIL(port(PORT).state == IBV_PORT_ACTIVE);
    }
}

PAIR(migration, request_by_another_path_than_the_alternate_is_refused) {
    struct end *end = end_connect(watchful_end((struct options){0}));
    load_path(end, SECOND_PORT);
    end->attr.alt_timeout = 12;
    if (plays(ROLE_TARGET))
        end->attr.alt_ah_attr.dlid = end->peer.lid;
    arm(end);
    INITIATOR {
        OK(set_state(end, IBV_MIG_MIGRATED, 0));
        expect_migrated(end);
    }
    verify_failure(end, (struct work){.length = 100}, IBV_WC_RETRY_EXC_ERR);
    TARGET {
        expect_async_event(IBV_EVENT_PATH_MIG_ERR, end->qp);
        CHECK_EQ(paths_of(end).path_mig_state, IBV_MIG_ARMED);
    }
    verify_target_unaffected(end);
}

SOLO(migration, arming_needs_an_alternate_path) {
    struct end *end = CONNECTED();
    CHECK_EQ(set_state(end, IBV_MIG_REARM, 0), EINVAL);
    OK(set_state(end, IBV_MIG_MIGRATED, 0));
    load_path(end, SECOND_PORT);
    OK(end_modify(end, IBV_QPS_RTS, IBV_QP_ALT_PATH));
    CHECK_EQ(paths_of(end).alt_ah_attr.dlid, port(SECOND_PORT).lid);
    OK(set_state(end, IBV_MIG_REARM, 0));
    /* Until it is armed there is no migration, so this only disarms it. */
    OK(set_state(end, IBV_MIG_MIGRATED, 0));
    CHECK_EQ(paths_of(end).port_num, PORT);
    expect_no_async_event();
}
