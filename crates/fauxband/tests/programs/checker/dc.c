/* The dynamically connected transport: targets, access keys, and streams. */
#include "checker.h"

#include "devx.h"

static const uint64_t ACCESS_KEY = 0x0123456789abcdef;
enum {
    DCT_TO_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    DCT_TO_RTR = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER,
};

static struct ibv_qp *try_dct(struct end *end, struct ibv_srq *srq) {
    struct ibv_qp_init_attr_ex init = {.send_cq = end->recv_cq,
                                       .recv_cq = end->recv_cq,
                                       .srq = srq,
                                       .qp_type = IBV_QPT_DRIVER,
                                       .comp_mask = IBV_QP_INIT_ATTR_PD,
                                       .pd = end->pd};
    struct mlx5dv_qp_init_attr own = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
        .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = ACCESS_KEY}};
    return mlx5dv_create_qp(end->pd->context, &init, &own);
}

static struct end *new_dct(size_t bytes) {
    struct end *end = UNCONNECTED(.srq = srq_create(16, 1), .bytes = bytes);
    end_destroy_qp(end);
    end->qp = MADE(try_dct(end, end->options.srq));
    end->attr.ah_attr.port_num = PORT;
    return end;
}

static struct end *ready_dct(size_t bytes) {
    struct end *end = new_dct(bytes);
    OK(end_modify(end, IBV_QPS_INIT, DCT_TO_INIT));
    OK(end_modify(end, IBV_QPS_RTR, DCT_TO_RTR));
    return end;
}

static void raise_dci(struct end *end) {
    OK(end_modify(end, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT));
    OK(end_modify(end, IBV_QPS_RTR, IBV_QP_PATH_MTU));
    OK(end_modify(end, IBV_QPS_RTS, required_attributes(end, IBV_QPS_RTS)));
}

static struct end *ready_dci(size_t bytes, uint8_t log_failed_streams) {
    struct end *end = watchful_end((struct options){.builders = true, .bytes = bytes});
    end_destroy_qp(end);
    struct ibv_qp_init_attr_ex init = {
        .send_cq = end->send_cq,
        .recv_cq = end->send_cq,
        .cap = {.max_send_wr = 16, .max_send_sge = 1, .max_inline_data = 64},
        .qp_type = IBV_QPT_DRIVER,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = end->pd,
        .send_ops_flags = RELIABLE_OPERATIONS,
    };
    struct mlx5dv_qp_init_attr own = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC | MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS,
        .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCI, .dci_streams = {2, log_failed_streams}}};
    end->qp = MADE(mlx5dv_create_qp(end->pd->context, &init, &own));
    raise_dci(end);
    return end;
}

/* In a PAIR case, `target` is this process's stand-in for the other's. */
static struct end *aim(struct end *end, struct end *target) {
    struct address address = end_address(target);
    SHARE_FROM_TARGET(address);
    address.dc_key = ACCESS_KEY;
    end_aim(end, address);
    end->ah = MADE(ibv_create_ah(end->pd, &end->attr.ah_attr));
    end->target = target;
    return end;
}

static void restart(struct end *end) {
    end_move(end, IBV_QPS_RESET);
    raise_dci(end);
}

PAIR(dc, carries_every_operation) {
    for (int global = 0; global < 2; global++) {
        struct end *end = ready_dci(3 * MIB, 0);
        end->options.global = global;
        aim(end, ready_dct(3 * MIB));
        verify_traffic(end);
        verify_opcodes(end, (struct transfer){.length = 20, .flags = IBV_SEND_INLINE});
        verify_opcodes(end, (struct transfer){.length = 2 * MIB + 1});
    }
    expect_no_async_event();
}

PAIR(dc, any_initiator_reaches_any_target) {
    struct end *initiators[] = {ready_dci(0, 0), ready_dci(0, 0), ready_dci(0, 0)};
    struct end *targets[] = {ready_dct(0), ready_dct(0)};
    for (int round = 0; round < 12; round++)
        verify_traffic(aim(initiators[random_below(3)], targets[random_below(2)]));
}

PAIR(dc, completion_names_the_initiator) {
    struct end *end = aim(ready_dci(0, 0), ready_dct(0));
    struct address other = end_address(end);
    trade(&other, sizeof other);
    INITIATOR {
        /* It waits for the receive, as on RC. */
        POST(end, .opcode = IBV_WR_SEND);
    }
    TARGET {
        post_empty_receives(end->target, 7, 1);
        struct ibv_wc wc = expect_received(end->target, 7, IBV_WC_SUCCESS);
        CHECK_EQ(wc.slid, other.lid);
        CHECK_EQ(wc.src_qp, other.qpn);
    }
    INITIATOR {
        expect_sent(end, 0, IBV_WC_SUCCESS);
    }
}

PAIR(dc, wrong_access_key_gets_no_answer) {
    struct end *end = aim(ready_dci(0, 0), ready_dct(0));
    end->peer.dc_key ^= UINT64_C(1) << 63;
    verify_failure(end, (struct work){.length = 100}, IBV_WC_RETRY_EXC_ERR);
    expect_clean(&end->target->exposed);
    expect_no_async_event();
    restart(end);
    verify_traffic(aim(end, end->target));
}

PAIR(dc, refusal_fails_the_initiator_and_leaves_the_target_to_others) {
    struct end *target = ready_dct(0), *bystander = aim(ready_dci(0, 0), target);
    struct end *end = aim(ready_dci(0, 0), target);
    end->peer.exposed.rkey ^= 1;
    verify_failure(end, (struct work){.length = 100}, IBV_WC_REM_ACCESS_ERR);
    verify_traffic(bystander);

    restart(end);
    TARGET {
        post_receive(target, 1, 0, 99);
    }
    verify_failure(end, (struct work){.opcode = IBV_WR_SEND, .length = 100},
                   IBV_WC_REM_INV_REQ_ERR);
    TARGET {
        expect_received(target, 1, IBV_WC_LOC_LEN_ERR);
    }
    verify_traffic(bystander);
    /* Linux passes none of a DCT's events on to verbs. */
    expect_no_async_event();
}

SOLO(dc, target_is_made_on_the_way_to_rtr_and_never_changes) {
    struct end *end = new_dct(0);
    CHECK_ERRNO(!try_dct(end, NULL), EINVAL);
    struct ibv_qp_attr got;
    struct ibv_qp_init_attr init;
    end->attr.path_mtu = IBV_MTU_1024;
    end->attr.qp_access_flags = IBV_ACCESS_REMOTE_READ;
    CHECK_EQ(end_modify(end, IBV_QPS_RTR, DCT_TO_RTR), EINVAL);
    CHECK_EQ(end_modify(end, IBV_QPS_INIT, DCT_TO_INIT & ~IBV_QP_ACCESS_FLAGS), EINVAL);
    OK(end_modify(end, IBV_QPS_INIT, DCT_TO_INIT));
    CHECK_EQ(ibv_query_qp(end->qp, &got, IBV_QP_STATE, &init), EINVAL);
    CHECK_EQ(end_modify(end, IBV_QPS_RTR, DCT_TO_RTR | IBV_QP_RQ_PSN), EINVAL);
    CHECK_EQ(end->qp->qp_num, 0);
    OK(end_modify(end, IBV_QPS_RTR, DCT_TO_RTR));
    CHECK(end->qp->qp_num != 0 && end->qp->qp_num != UNCONNECTED()->qp->qp_num);

    CHECK_EQ(ibv_query_qp(end->qp, &got, IBV_QP_SQ_PSN, &init), EINVAL);
    OK(ibv_query_qp(end->qp, &got, IBV_QP_STATE | DCT_TO_INIT | DCT_TO_RTR, &init));
    CHECK(got.qp_state == IBV_QPS_RTR && got.path_mtu == IBV_MTU_1024 && got.port_num == PORT);
    CHECK(got.min_rnr_timer == 12 && got.qp_access_flags == IBV_ACCESS_REMOTE_READ);
    for (enum ibv_qp_state state = IBV_QPS_RESET; state <= IBV_QPS_ERR; state++)
        CHECK_EQ(end_modify(end, state, 0), EINVAL);
    verify_failure(aim(ready_dci(0, 0), end), (struct work){.length = 100},
                   IBV_WC_REM_INV_REQ_ERR);
    CHECK_EQ(ibv_destroy_srq(end->options.srq), EBUSY);
    end_destroy_qp(end);
    OK(ibv_destroy_srq(end->options.srq));
    end_destroy(new_dct(0));
}

PAIR(dc, destroyed_target_answers_no_more) {
    struct end *end = aim(ready_dci(0, 0), ready_dct(0));
    verify_traffic(end);
    end_destroy_qp(end->target);
    verify_failure(end, (struct work){.length = 100}, IBV_WC_RETRY_EXC_ERR);
    expect_no_async_event();
}

static void write_on(struct end *end, uint16_t stream, bool is_bad, enum ibv_wc_status status) {
    struct region remote = {end->peer.exposed.address, end->peer.exposed.rkey ^ is_bad};
    end->stream = stream;
    POST(end, .length = 100, .remote = &remote, .id = stream);
    expect_sent(end, stream, status);
}

SOLO(dc, failed_stream_is_flushed_while_the_others_go_on) {
    struct end *end = aim(ready_dci(0, 1), ready_dct(0));
    write_on(end, 5, true, IBV_WC_REM_ACCESS_ERR);
    write_on(end, 5, false, IBV_WC_WR_FLUSH_ERR);
    end->stream = 6;
    verify_traffic(end);
    expect_state(end, IBV_QPS_RTS);
    CHECK_EQ(mlx5dv_dci_stream_id_reset(end->qp, 6), EINVAL);
    OK(mlx5dv_dci_stream_id_reset(end->qp, 5));
    write_on(end, 5, false, IBV_WC_SUCCESS);

    /* The second at once is too many. */
    write_on(end, 1, true, IBV_WC_REM_ACCESS_ERR);
    write_on(end, 2, true, IBV_WC_REM_ACCESS_ERR);
    expect_state(end, IBV_QPS_ERR);
    write_on(end, 3, false, IBV_WC_WR_FLUSH_ERR);
    restart(end);
    write_on(end, 1, false, IBV_WC_SUCCESS);
}

/* A message of more than 1 MiB is checked part by part, so its start has gone when it fails. */
SOLO(dc, message_that_is_given_up_aborts_its_receive) {
    for (uint8_t log_failed_streams = 0; log_failed_streams < 2; log_failed_streams++) {
        struct end *target = ready_dct(3 * MIB);
        struct end *end = aim(ready_dci(MIB + 1, log_failed_streams), target);
        post_receive(target, 1, 0, 3 * MIB);
        post_empty_receives(target, 2, 1);
        struct ibv_sge overhanging = buffer_piece(&end->local, 0, 2 * MIB);
        POST(end, .opcode = IBV_WR_SEND, .pieces = &overhanging, .piece_count = 1);
        expect_sent(end, 0, IBV_WC_LOC_PROT_ERR);
        if (log_failed_streams == 0)
            restart(end);
        end->stream = 1;
        PERFORM(end, .opcode = IBV_WR_SEND);
        expect_received(target, 1, IBV_WC_REM_ABORT_ERR);
        expect_received(target, 2, IBV_WC_SUCCESS);
    }
}

SOLO(dc, wrong_access_key_is_counted_and_an_armed_target_reports_it) {
    enum { CONTEXT = 0x80, KEY_VIOLATION = 0x1d };
    struct receiver *own = receiver_create();
    struct object dct = create(COMMAND(
        CREATE_DCT, {CONTEXT + 0x48, 24, own->cq.number}, {CONTEXT + 0xa8, 24, own->rmp.number},
        {CONTEXT + 0xc8, 24, own->pd.number}, {CONTEXT + 0x100, 64, ACCESS_KEY},
        {CONTEXT + 0x145, 3, IBV_MTU_4096}, {CONTEXT + 0x148, 8, PORT}));
    struct mlx5dv_devx_event_channel *channel =
        MADE(mlx5dv_devx_create_event_channel(adapter()->context, 0));
    OK(mlx5dv_devx_subscribe_devx_event(channel, dct.handle, 2, &(uint16_t){KEY_VIOLATION}, 77));
    modify(dct, COMMAND(ARM_DCT, {NUMBER, dct.number}));

    struct end *end = aim(ready_dci(0, 0), UNCONNECTED());
    end->peer.qpn = dct.number;
    receiver_post(own, 0, 0);
    PERFORM(end, .opcode = IBV_WR_SEND);
    receiver_poll(own);
    CHECK(!is_readable(channel->fd));
    end->peer.dc_key++;
    verify_failure(end, (struct work){.opcode = IBV_WR_SEND}, IBV_WC_RETRY_EXC_ERR);
    struct {
        uint64_t cookie;
        uint8_t entry[64];
    } event;
    CHECK_EQ(mlx5dv_devx_get_event(channel, (void *)&event, sizeof event), sizeof event);
    CHECK(event.cookie == 77 && event.entry[1] == KEY_VIOLATION && !is_readable(channel->fd));
    CHECK_EQ(OUT(query(dct, QUERY_DCT), CONTEXT + 0x180, 32), 1 + end->attr.retry_cnt);
}

/* In a group of its own, as it leaves node2's adapter dead. */
PAIR(dead_dc, target_stops_answering_and_can_still_be_destroyed) {
    struct end *end = aim(ready_dci(0, 0), ready_dct(0)), *unfinished = new_dct(0);
    verify_traffic(end);
    TARGET {
        OK(system("fauxband fault add fatal --on node2"));
        expect_async_event(IBV_EVENT_DEVICE_FATAL, NULL);
    }
    verify_failure(end, (struct work){.length = 100}, IBV_WC_RETRY_EXC_ERR);
    expect_clean(&end->target->exposed);
    end_destroy_qp(unfinished);
    end_destroy_qp(end->target);
    OK(ibv_destroy_srq(end->target->options.srq));
}
