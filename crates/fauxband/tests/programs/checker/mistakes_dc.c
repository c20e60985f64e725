/* A DC initiator that fails in the middle of a message, whose receive is then aborted. */
#include "checker.h"

enum { ACCESS_KEY = 0x1234 };

static struct ibv_qp *create_dc(struct end *end, struct ibv_srq *srq) {
    struct ibv_qp_init_attr_ex init = {
        .qp_type = IBV_QPT_DRIVER,
        .send_cq = end->send_cq,
        .recv_cq = end->recv_cq,
        .srq = srq,
        .cap = {.max_send_wr = srq ? 0 : 4, .max_send_sge = srq ? 0 : 2},
        .comp_mask = IBV_QP_INIT_ATTR_PD | (srq ? 0 : IBV_QP_INIT_ATTR_SEND_OPS_FLAGS),
        .pd = end->pd,
        .send_ops_flags = srq ? 0 : IBV_QP_EX_WITH_SEND,
    };
    struct mlx5dv_qp_init_attr own = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
        .dc_init_attr = {.dc_type = srq ? MLX5DV_DCTYPE_DCT : MLX5DV_DCTYPE_DCI},
    };
    own.dc_init_attr.dct_access_key = srq ? ACCESS_KEY : 0;
    end_destroy_qp(end);
    end->qp = MADE(mlx5dv_create_qp(end->pd->context, &init, &own));
    end->attr.ah_attr = (struct ibv_ah_attr){.dlid = adapter()->port.lid, .port_num = PORT};
    OK(end_modify(end, IBV_QPS_INIT,
                  IBV_QP_PKEY_INDEX | IBV_QP_PORT | (srq ? IBV_QP_ACCESS_FLAGS : 0)));
    OK(end_modify(end, IBV_QPS_RTR, IBV_QP_PATH_MTU | IBV_QP_AV | (srq ? IBV_QP_MIN_RNR_TIMER : 0)));
    if (!srq)
        OK(end_modify(end, IBV_QPS_RTS, required_attributes(end, IBV_QPS_RTS)));
    return end->qp;
}

SOLO(mistakes, dc_message_that_is_not_finished) {
    struct end *initiator = UNCONNECTED(.bytes = 2 * MIB);
    struct end *target = UNCONNECTED(.bytes = 3 * MIB, .srq = srq_create(4, 1));
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(create_dc(initiator, NULL));
    create_dc(target, target->options.srq);
    post_receive(target, 0, 0, 3 * MIB);

    struct ibv_sge pieces[] = {buffer_piece(&initiator->local, 0, 2 * MIB), {.length = 8}};
    struct ibv_ah *ah = MADE(ibv_create_ah(initiator->pd, &initiator->attr.ah_attr));
    ibv_wr_start(qp);
    ibv_wr_send(qp);
    mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), ah, target->qp->qp_num, ACCESS_KEY);
    ibv_wr_set_sge_list(qp, COUNT(pieces), pieces);
    OK(ibv_wr_complete(qp));
    expect_sent(initiator, 0, IBV_WC_LOC_PROT_ERR);
    expect_received(target, 0, IBV_WC_REM_ABORT_ERR);
}
