/* DC targets, XRC and counters, made by a program's own commands. */
#include "checker.h"

#include "devx.h"

#define COUNTERS_CLEAR 0xc0, 1
#define COUNTERS_SET 0xf8, 8
#define COUNTED_WRITES 0x80, 32

enum { KEY_VIOLATION = 0x1d, LENGTH = 300 };

/* An end whose QP is a DCI or an XRC sender, in RTS. */
static struct end *initiator(enum ibv_qp_type type, uint32_t peer) {
    struct end *end = UNCONNECTED();
    struct address own = end_address(end);
    bool is_dci = type == IBV_QPT_DRIVER;
    struct ibv_qp_init_attr_ex shape = {
        .qp_type = type,
        .send_cq = end->send_cq,
        .recv_cq = end->recv_cq,
        .cap = {.max_send_wr = 4, .max_send_sge = 1},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = end->pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND,
    };
    struct mlx5dv_qp_init_attr dc = {.comp_mask = is_dci ? MLX5DV_QP_INIT_ATTR_MASK_DC : 0,
                                     .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI};
    end->qp = MADE(mlx5dv_create_qp(adapter()->context, &shape, &dc));
    own.qpn = peer;
    own.psn = 0;
    end_aim(end, own);
    end->attr.timeout = 8;
    end->ah = MADE(ibv_create_ah(end->pd, &end->attr.ah_attr));
    int to_peer = IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    OK(end_modify(end, IBV_QPS_INIT,
                  IBV_QP_PKEY_INDEX | IBV_QP_PORT | (is_dci ? 0 : IBV_QP_ACCESS_FLAGS)));
    OK(end_modify(end, IBV_QPS_RTR, IBV_QP_PATH_MTU | (is_dci ? 0 : to_peer)));
    OK(end_modify(end, IBV_QPS_RTS, required_attributes(end, IBV_QPS_RTS)));
    return end;
}

/* `selector` is a DC key, or an XRC SRQ's number. Returns the status. */
static enum ibv_wc_status send_pattern(struct end *end, uint64_t selector) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
    fill_pattern(end->local.bytes, LENGTH, selector);
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(qp);
    if (end->qp->qp_type == IBV_QPT_DRIVER)
        mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), end->ah, end->peer.qpn, selector);
    else
        ibv_wr_set_xrc_srqn(qp, selector);
    ibv_wr_set_sge(qp, end->local.mr->lkey, (uintptr_t)end->local.bytes, LENGTH);
    OK(ibv_wr_complete(qp));
    struct ibv_wc wc;
    WAIT_UNTIL(poll_one(end->send_cq, &wc));
    return wc.status;
}

static void expect_pattern(struct receiver *receiver, uint64_t selector) {
    struct mlx5_cqe64 cqe = receiver_poll(receiver);
    CHECK_EQ(mlx5dv_get_cqe_opcode(&cqe), MLX5_CQE_RESP_SEND);
    CHECK_EQ(be32toh(cqe.srqn_uidx), USER_INDEX);
    take_pattern(receiver->data.buffer.bytes, LENGTH, selector);
    expect_clean(&receiver->data.buffer);
}

SOLO(devx, a_dct_takes_its_key_and_reports_others) {
    struct receiver *receiver = receiver_create();
    struct object dct = create(dct_command(receiver));
    struct end *end = initiator(IBV_QPT_DRIVER, dct.number);
    receiver_post(receiver, 0, LENGTH);
    CHECK_EQ(send_pattern(end, DC_ACCESS_KEY), IBV_WC_SUCCESS);
    expect_pattern(receiver, DC_ACCESS_KEY);

    uint16_t event = KEY_VIOLATION;
    struct mlx5dv_devx_event_channel *channel =
        MADE(mlx5dv_devx_create_event_channel(adapter()->context, 0));
    OK(mlx5dv_devx_subscribe_devx_event(channel, dct.handle, sizeof event, &event, 0));
    modify(dct, command(ARM_DCT));
    CHECK(send_pattern(end, DC_ACCESS_KEY + 1) != IBV_WC_SUCCESS);
    wait_readable(channel->fd);
    struct mailbox *state = query(dct, QUERY_DCT);
    CHECK_EQ(OUT(state, DCT_KEY), DC_ACCESS_KEY);
    CHECK(OUT(state, DCT_KEY_VIOLATIONS) > 0);

    OK(mlx5dv_devx_obj_destroy(receiver->qp.handle));
    CHECK_EQ(mlx5dv_devx_obj_destroy(receiver->rmp.handle), EINVAL);
    OK(mlx5dv_devx_obj_destroy(dct.handle));
    OK(mlx5dv_devx_obj_destroy(receiver->rmp.handle));
}

SOLO(devx, an_xrc_srq_receives_through_its_domain) {
    struct receiver *receiver = receiver_create();
    struct object domain = create(command(ALLOC_XRCD));
    struct object srq = create(xrc_srq_command(receiver, domain));
    struct object target =
        create(COMMAND(CREATE_QP, {QP_SERVICE, 3}, {QP_NO_SQ, 1}, {QP_XRCD, domain.number}));
    struct end *end = initiator(IBV_QPT_XRC_SEND, target.number);
    modify(target, COMMAND(RST2INIT_QP, {QP_PORT, PORT}));
    modify(target, COMMAND(INIT2RTR_QP, {QP_MTU, IBV_MTU_4096}, {QP_PEER, end->qp->qp_num},
                           {QP_LID, adapter()->port.lid}, {QP_RECEIVE_PSN, end->attr.sq_psn}));
    receiver_post(receiver, 0, LENGTH);
    CHECK_EQ(send_pattern(end, srq.number), IBV_WC_SUCCESS);
    expect_pattern(receiver, srq.number);

    modify(srq, COMMAND(ARM_XRC_SRQ, {ARM_LIMIT, 3}));
    struct mailbox *state = query(srq, QUERY_XRC_SRQ);
    CHECK_EQ(OUT(state, XRC_LIMIT), 3);
    CHECK_EQ(OUT(state, XRC_DOMAIN), domain.number);
    OK(mlx5dv_devx_obj_destroy(srq.handle));
    CHECK_EQ(mlx5dv_devx_obj_destroy(domain.handle), EINVAL);
    OK(mlx5dv_devx_obj_destroy(target.handle));
    OK(mlx5dv_devx_obj_destroy(domain.handle));
}

static struct mailbox *xrc_target_command(uint32_t domain) {
    return COMMAND(CREATE_QP, {QP_SERVICE, 3}, {QP_NO_SQ, 1}, {QP_XRCD, domain});
}

SOLO(devx, closing_a_context_does_not_wait_for_strangers_in_its_xrc_domain) {
    struct ibv_context *other = MADE(ibv_open_device(adapter()->context->device));
    /* The verbs do not tell a domain's number, but numbers rise. */
    uint32_t number = create(command(ALLOC_XRCD)).number + 1;
    struct ibv_xrcd_init_attr private = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1,
                                         O_CREAT};
    struct ibv_xrcd *domain = MADE(ibv_open_xrcd(other, &private));
    CHECK_EQ(try_to_create(other, xrc_target_command(number)), 0);
    struct object target = create(xrc_target_command(number));
    CHECK_EQ(ibv_close_xrcd(domain), EINVAL);

    OK(ibv_close_device(other));
    CHECK_EQ(OUT(query(target, QUERY_QP), QP_XRCD), number);
    OK(mlx5dv_devx_obj_destroy(target.handle));
    struct mailbox *late = xrc_target_command(number);
    CHECK_STATUS(try_to_create(adapter()->context, late), late, BAD_RESOURCE);
}

static uint32_t counted_writes(struct object set, bool clear) {
    struct mailbox *box =
        COMMAND(QUERY_Q_COUNTER, {COUNTERS_SET, set.number}, {COUNTERS_CLEAR, clear});
    OK(mlx5dv_devx_obj_query(set.handle, BOTH_WAYS(box)));
    return OUT(box, COUNTED_WRITES);
}

SOLO(devx, a_q_counter_counts_the_qps_that_name_it) {
    struct end *end = LOOPBACK(), *other = LOOPBACK();
    struct object set = create(command(ALLOC_Q_COUNTER));
    struct mailbox *box = COMMAND(RTS2RTS_QP, {NUMBER, end->target->qp->qp_num},
                                  {QP_OPTIONS, OPTION_COUNTER_SET}, {QP_COUNTER_SET, set.number});
    OK(mlx5dv_devx_qp_modify(end->target->qp, BOTH_WAYS(box)));
    for (int round = 0; round < 3; round++) {
        PERFORM(end, .length = 8);
        PERFORM(other, .length = 8);
    }
    CHECK_EQ(counted_writes(set, true), 3);
    CHECK_EQ(counted_writes(set, false), 0);
    CHECK_EQ(mlx5dv_devx_obj_destroy(set.handle), EINVAL);
    end_destroy_qp(end->target);
    OK(mlx5dv_devx_obj_destroy(set.handle));
}

SOLO(devx, a_qp_leaves_its_q_counter_by_naming_none_or_by_a_reset) {
    struct end *end = LOOPBACK();
    struct ibv_qp *qp = end->target->qp;
    for (int by_reset = 0; by_reset < 2; by_reset++) {
        note("by_reset = %d", by_reset);
        struct object set = create(command(ALLOC_Q_COUNTER));
        struct mailbox *box =
            COMMAND(RTS2RTS_QP, {NUMBER, qp->qp_num}, {QP_OPTIONS, OPTION_COUNTER_SET},
                    {QP_COUNTER_SET, set.number});
        OK(mlx5dv_devx_qp_modify(qp, BOTH_WAYS(box)));
        if (by_reset) {
            OK(end_modify(end->target, IBV_QPS_RESET, 0));
        } else {
            CHANGED(box, {QP_COUNTER_SET, 0});
            OK(mlx5dv_devx_qp_modify(qp, BOTH_WAYS(box)));
            PERFORM(end, .length = 8);
        }
        CHECK_EQ(counted_writes(set, false), 0);
        OK(mlx5dv_devx_obj_destroy(set.handle));
    }
}
