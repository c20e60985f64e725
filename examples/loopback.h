/* What the samples share: an RC QP that is connected to itself, and one registered buffer. */
#pragma once

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PORT = 1, MESSAGE_BYTES = 64 };

struct loopback {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct {
        char source[MESSAGE_BYTES], target[MESSAGE_BYTES];
    } memory;
};

static inline void require(int condition, const char *what) {
    if (!condition) {
        perror(what);
        exit(2);
    }
}

static inline void loopback_connect(struct loopback *self) {
    struct ibv_port_attr port;
    require(!ibv_query_port(self->context, PORT, &port), "ibv_query_port");
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = PORT,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = self->qp->qp_num,
        .ah_attr = {.dlid = port.lid, .port_num = PORT, .is_global = 1, .grh.hop_limit = 1},
        .timeout = 14,
        .retry_cnt = 7,
    };
    require(!ibv_query_gid(self->context, PORT, 0, &attr.ah_attr.grh.dgid), "ibv_query_gid");
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    require(!ibv_modify_qp(self->qp, &attr, mask), "going to INIT");
    attr.qp_state = IBV_QPS_RTR;
    mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    require(!ibv_modify_qp(self->qp, &attr, mask), "going to RTR");
    attr.qp_state = IBV_QPS_RTS;
    mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
           IBV_QP_MAX_QP_RD_ATOMIC;
    require(!ibv_modify_qp(self->qp, &attr, mask), "going to RTS");
}

static inline void loopback_open(struct loopback *self) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    require(devices && devices[0], "finding a device");
    require(!!(self->context = ibv_open_device(devices[0])), "ibv_open_device");
    ibv_free_device_list(devices);
    require(!!(self->pd = ibv_alloc_pd(self->context)), "ibv_alloc_pd");
    require(!!(self->cq = ibv_create_cq(self->context, 64, NULL, NULL, 0)), "ibv_create_cq");
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    self->mr = ibv_reg_mr(self->pd, &self->memory, sizeof self->memory, access);
    require(!!self->mr, "ibv_reg_mr");
    struct ibv_qp_init_attr wanted = {
        .qp_type = IBV_QPT_RC,
        .send_cq = self->cq,
        .recv_cq = self->cq,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
    };
    require(!!(self->qp = ibv_create_qp(self->pd, &wanted)), "ibv_create_qp");
    loopback_connect(self);
}

/* Posts a signalled RDMA write of `source` to `target`. */
static inline void loopback_post_write(struct loopback *self) {
    struct ibv_sge source = {(uintptr_t)self->memory.source, MESSAGE_BYTES, self->mr->lkey};
    struct ibv_send_wr *refused, request = {
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED,
        .sg_list = &source,
        .num_sge = 1,
        .wr.rdma = {(uintptr_t)self->memory.target, self->mr->rkey},
    };
    require(!ibv_post_send(self->qp, &request, &refused), "ibv_post_send");
}

static inline void loopback_wait(struct loopback *self) {
    struct ibv_wc completion;
    int count;
    while ((count = ibv_poll_cq(self->cq, 1, &completion)) == 0) {
    }
    require(count == 1 && completion.status == IBV_WC_SUCCESS, "the write");
}
