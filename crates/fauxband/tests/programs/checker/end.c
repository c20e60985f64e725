#include "checker.h"

static struct adapter opened;

struct adapter *adapter(void) {
    if (opened.context)
        return &opened;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    REQUIRE(devices && devices[0], "no RDMA device; start the checker with `fauxband run --`");
    opened.context = MADE(ibv_open_device(devices[0]));
    ibv_free_device_list(devices);
    opened.pd = MADE(ibv_alloc_pd(opened.context));
    OK(ibv_query_device(opened.context, &opened.limits));
    OK(ibv_query_port(opened.context, PORT, &opened.port));
    OK(ibv_query_gid(opened.context, PORT, 0, &opened.gid));
    return &opened;
}

void adapter_close(void) {
    OK(ibv_dealloc_pd(opened.pd));
    OK(ibv_close_device(opened.context));
    adapter_forget();
}

void adapter_forget(void) {
    opened = (struct adapter){0};
}

struct ibv_srq *srq_create(uint32_t depth, uint32_t pieces) {
    struct ibv_srq_init_attr init = {.attr = {.max_wr = depth, .max_sge = pieces}};
    return MADE(ibv_create_srq(adapter()->pd, &init));
}

static struct ibv_cq *create_cq(struct end *end) {
    const struct options *options = &end->options;
    if (!options->cqe_bytes && !options->wc_flags && !options->parent_domain)
        return MADE(ibv_create_cq(end->pd->context, options->cq_entries, end, end->channel, 0));
    struct ibv_cq_init_attr_ex init = {
        .cqe = options->cq_entries,
        .cq_context = end,
        .channel = end->channel,
        .wc_flags = options->wc_flags,
        .comp_mask = options->parent_domain ? IBV_CQ_INIT_ATTR_MASK_PD : 0,
        .parent_domain = options->parent_domain,
    };
    if (!has(CONNECTX))
        return ibv_cq_ex_to_cq(MADE(ibv_create_cq_ex(end->pd->context, &init)));
    struct mlx5dv_cq_init_attr layout = {
        .comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
        .cqe_size = options->cqe_bytes ?: 64,
    };
    return ibv_cq_ex_to_cq(MADE(mlx5dv_create_cq(end->pd->context, &init, &layout)));
}

static uint64_t builder_operations(enum ibv_qp_type type) {
    uint64_t operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    if (type != IBV_QPT_UD)
        operations |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
                      (has(CONNECTX) ? IBV_QP_EX_WITH_BIND_MW : 0) |
                      (has(WINDOWS) ? IBV_QP_EX_WITH_LOCAL_INV : 0);
    if (type == IBV_QPT_RC)
        operations |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_SEND_WITH_INV |
                      IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    return operations;
}

static void create_qp(struct end *end) {
    const struct options *options = &end->options;
    struct ibv_qp_init_attr_ex init = {
        .send_cq = end->send_cq,
        .recv_cq = end->recv_cq,
        .srq = options->srq,
        .cap = {.max_send_wr = options->depth,
                .max_recv_wr = options->srq ? 0 : options->depth,
                .max_send_sge = options->pieces,
                .max_recv_sge = options->srq ? 0 : options->pieces,
                .max_inline_data = options->inline_bytes},
        .qp_type = options->type,
        .sq_sig_all = options->signal_all,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = end->pd,
    };
    if (options->builders) {
        init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        init.send_ops_flags = builder_operations(options->type);
    }
    end->qp = MADE(ibv_create_qp_ex(end->pd->context, &init));
    end->cap = init.cap;
    if (!has(LONG_INLINE) && options->inline_bytes)
        end->cap.max_inline_data = options->type == IBV_QPT_UD ? 16 : 32;
}

struct end *end_create(struct options options) {
    options.type = options.type ?: IBV_QPT_RC;
    options.global |= !has(INFINIBAND);
    options.bytes = options.bytes ?: 64 * KIB;
    options.depth = options.depth ?: 64;
    options.pieces = options.pieces ?: 1;
    options.cq_entries = options.cq_entries ?: options.depth;

    struct end *end = MADE(calloc(1, sizeof *end));
    end->options = options;
    end->target = end;
    end->pd = options.parent_domain ?: adapter()->pd;
    if (options.channel)
        end->channel = MADE(ibv_create_comp_channel(end->pd->context));
    end->send_cq = create_cq(end);
    end->recv_cq = options.recv_cq ?: create_cq(end);
    create_qp(end);
    end->local = buffer_create(end->pd, options.bytes);
    end->exposed = buffer_create(end->pd, options.bytes);
    end->attr = (struct ibv_qp_attr){
        .port_num = PORT,
        .qkey = QKEY,
        .qp_access_flags = options.type == IBV_QPT_RC ? REMOTE_ACCESS : IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_4096,
        .sq_psn = (run_seed() + adapter()->port.lid * 0x51f3 + end->qp->qp_num * 0x9e37) & PSN_MASK,
        .max_rd_atomic = 16,
        .max_dest_rd_atomic = 16,
        .min_rnr_timer = 12, /* 0.64 ms */
        .timeout = 19,       /* 2 s, so that a loaded machine is not taken for a dead peer */
        .retry_cnt = 7,
        .rnr_retry = 7, /* for ever */
    };
    return end;
}

struct end *watchful_end(struct options options) {
    struct end *end = end_create(options);
    end->attr.timeout = 14;
    end->attr.retry_cnt = 3;
    return end;
}

void end_destroy_qp(struct end *end) {
    if (end->qp)
        OK(ibv_destroy_qp(end->qp));
    end->qp = NULL;
}

void end_destroy(struct end *end) {
    if (end->target != end)
        end_destroy(end->target);
    end_destroy_qp(end);
    if (end->ah)
        OK(ibv_destroy_ah(end->ah));
    OK(ibv_destroy_cq(end->send_cq));
    if (!end->options.recv_cq)
        OK(ibv_destroy_cq(end->recv_cq));
    if (end->channel)
        OK(ibv_destroy_comp_channel(end->channel));
    buffer_destroy(&end->local);
    buffer_destroy(&end->exposed);
    free(end);
}

struct address end_address(const struct end *end) {
    return (struct address){
        .gid = adapter()->gid,
        .exposed = buffer_region(&end->exposed),
        .lid = adapter()->port.lid,
        .qpn = end->qp->qp_num,
        .psn = end->attr.sq_psn,
        .qkey = end->attr.qkey,
    };
}

void end_aim(struct end *end, struct address peer) {
    end->peer = peer;
    end->attr.dest_qp_num = peer.qpn;
    end->attr.rq_psn = peer.psn;
    end->attr.ah_attr.dlid = peer.lid;
    end->attr.ah_attr.port_num = PORT;
    end->attr.ah_attr.is_global = end->options.global;
    end->attr.ah_attr.grh.dgid = peer.gid;
    end->attr.ah_attr.grh.hop_limit = 1;
    if (end->options.type == IBV_QPT_UD && !end->ah)
        end->ah = MADE(ibv_create_ah(end->pd, &end->attr.ah_attr));
}

void end_meet(struct end *end) {
    struct address address = end_address(end);
    trade(&address, sizeof address);
    end_aim(end, address);
}

int required_attributes(const struct end *end, enum ibv_qp_state state) {
    bool datagram = end->options.type == IBV_QPT_UD, reliable = end->options.type == IBV_QPT_RC;
    switch (state) {
    case IBV_QPS_INIT:
        return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    case IBV_QPS_RTR:
        return (datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
               (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
    case IBV_QPS_RTS:
        return IBV_QP_SQ_PSN | (reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                               IBV_QP_MAX_QP_RD_ATOMIC
                                         : 0);
    default:
        return 0;
    }
}

int end_modify(struct end *end, enum ibv_qp_state state, int mask) {
    end->attr.qp_state = state;
    return ibv_modify_qp(end->qp, &end->attr, IBV_QP_STATE | mask);
}

void end_move(struct end *end, enum ibv_qp_state state) {
    OK(end_modify(end, state, 0));
}

void end_raise(struct end *end, enum ibv_qp_state state) {
    for (enum ibv_qp_state next = IBV_QPS_INIT; next <= state; next++)
        OK(end_modify(end, next, required_attributes(end, next)));
}

struct end *end_connect(struct end *end) {
    end_meet(end);
    end_raise(end, IBV_QPS_RTS);
    rendezvous();
    return end;
}

struct end *end_loop_back(struct end *end, struct end *target) {
    end_aim(end, end_address(target));
    end_aim(target, end_address(end));
    end_raise(end, IBV_QPS_RTS);
    end_raise(target, IBV_QPS_RTS);
    end->target = target;
    return end;
}

struct ibv_qp_attr end_query(const struct end *end) {
    struct ibv_qp_attr attr = {0};
    struct ibv_qp_init_attr init = {0};
    int mask = IBV_QP_STATE;
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        mask |= required_attributes(end, state);
    OK(ibv_query_qp(end->qp, &attr, mask, &init));
    return attr;
}

void end_share_exposed(struct end *end) {
    struct region exposed = buffer_region(&end->target->exposed);
    SHARE_FROM_TARGET(exposed);
    end->peer.exposed = exposed;
}
