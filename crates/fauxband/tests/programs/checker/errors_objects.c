/* Queries, limits, and objects that are still in use. */
#include "checker.h"

PAIR(errors, port_queries_describe_an_active_infiniband_port) {
    NEEDS(INFINIBAND);
    const struct adapter *device = adapter();
    CHECK_EQ(device->port.state, IBV_PORT_ACTIVE);
    CHECK_EQ(device->port.link_layer, IBV_LINK_LAYER_INFINIBAND);
    CHECK_EQ(device->port.active_mtu, IBV_MTU_4096);
    CHECK_EQ(device->port.lid, plays(ROLE_INITIATOR) ? 1 : 2);
    CHECK_EQ(device->limits.node_guid, ibv_get_device_guid(device->context->device));
    CHECK_EQ(be64toh(device->gid.global.subnet_prefix), UINT64_C(0xfe80) << 48);
    __be64 other = device->gid.global.interface_id;
    trade(&other, sizeof other);
    CHECK(other != 0 && other != device->gid.global.interface_id);

    struct ibv_gid_entry entry;
    OK(ibv_query_gid_ex(device->context, PORT, 0, &entry, 0));
    CHECK_EQ(entry.gid_type, IBV_GID_TYPE_IB);
    CHECK(memcmp(&entry.gid, &device->gid, sizeof entry.gid) == 0);
    __be16 pkey;
    OK(ibv_query_pkey(device->context, PORT, 0, &pkey));
    CHECK_EQ(pkey, 0xffff);
    CHECK_EQ(ibv_get_pkey_index(device->context, PORT, pkey), 0);
}

SOLO(errors, queries_past_the_tables_fail) {
    const struct adapter *device = adapter();
    struct ibv_port_attr port;
    struct ibv_gid_entry entry;
    __be16 pkey;
    CHECK_EQ(ibv_query_port(device->context, 0, &port), EINVAL);
    CHECK_EQ(ibv_query_port(device->context, device->limits.phys_port_cnt + 1, &port), EINVAL);
    CHECK(ibv_query_gid_ex(device->context, PORT, device->port.gid_tbl_len, &entry, 0) != 0);
    CHECK(ibv_query_pkey(device->context, PORT, device->port.pkey_tbl_len, &pkey) != 0);
}

PAIR(errors, query_qp_returns_what_was_set) {
    struct end *end = UNCONNECTED(.global = true);
    end->attr.path_mtu = IBV_MTU_1024;
    end->attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    end->attr.max_rd_atomic = 4;
    end->attr.max_dest_rd_atomic = 8;
    end->attr.retry_cnt = 5;
    end->attr.rnr_retry = 3;
    end->attr.ah_attr.sl = 2;
    end->attr.min_rnr_timer = has(RNR_TIMER) ? 12 : 1;
    struct ibv_qp_attr attr = end_query(end_connect(end));
#define CHECK_KEPT(field) CHECK_EQ(attr.field, end->attr.field)
    CHECK_KEPT(qp_state);
    CHECK_KEPT(path_mtu);
    CHECK_KEPT(qp_access_flags & REMOTE_ACCESS);
    CHECK_KEPT(dest_qp_num);
    CHECK_KEPT(sq_psn);
    CHECK_KEPT(rq_psn);
    CHECK_KEPT(max_rd_atomic);
    CHECK_KEPT(max_dest_rd_atomic);
    CHECK_KEPT(min_rnr_timer);
    CHECK_KEPT(timeout);
    CHECK_KEPT(retry_cnt);
    CHECK_KEPT(rnr_retry);
    CHECK_KEPT(port_num);
    CHECK_KEPT(pkey_index);
    CHECK_KEPT(ah_attr.dlid);
    CHECK_KEPT(ah_attr.sl);
    CHECK_KEPT(ah_attr.is_global);
    CHECK_KEPT(ah_attr.grh.dgid.global.interface_id);
    CHECK_LE(end->options.depth, attr.cap.max_recv_wr);
    if (has(UD))
        CHECK_EQ(end_query(CONNECTED(.type = IBV_QPT_UD)).qkey, QKEY);
}

SOLO(errors, srq_reports_its_size_and_cannot_change_it) {
    struct ibv_srq *srq = srq_create(100, 3);
    struct ibv_srq_attr attr;
    OK(ibv_query_srq(srq, &attr));
    CHECK_LE(100, attr.max_wr);
    CHECK_LE(3, attr.max_sge);
    CHECK_EQ(attr.srq_limit, 0);
    OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 10}, IBV_SRQ_LIMIT));
    CHECK_EQ(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = MIB}, IBV_SRQ_LIMIT), EINVAL);
    CHECK_EQ(ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 200}, IBV_SRQ_MAX_WR), EINVAL);
    OK(ibv_query_srq(srq, &attr));
    CHECK_EQ(attr.srq_limit, 10);
}

SOLO(errors, queues_beyond_the_limits_are_refused) {
    const struct adapter *device = adapter();
    struct ibv_cq *cq = MADE(ibv_create_cq(device->context, 1, NULL, NULL, 0));
    CHECK_ERRNO(!ibv_create_cq(device->context, 1, NULL, NULL, device->context->num_comp_vectors),
                EINVAL);
    const struct ibv_qp_cap caps[] = {
        {.max_send_wr = device->limits.max_qp_wr + 1, .max_send_sge = 1},
        {.max_recv_wr = device->limits.max_qp_wr + 1, .max_recv_sge = 1},
        {.max_send_wr = 1, .max_send_sge = 1000},
    };
    FOR_EACH(cap, caps) {
        struct ibv_qp_init_attr init = {
            .send_cq = cq, .recv_cq = cq, .cap = *cap, .qp_type = IBV_QPT_RC};
        CHECK(!ibv_create_qp(device->pd, &init));
    }
}

SOLO(errors, objects_in_use_are_busy_and_keep_working) {
    struct ibv_srq *srq = srq_create(4, 1);
    struct end *end = CONNECTED(.srq = srq, .channel = true);
    CHECK_EQ(ibv_destroy_cq(end->send_cq), EBUSY);
    CHECK_EQ(ibv_destroy_cq(end->recv_cq), EBUSY);
    CHECK_EQ(ibv_destroy_srq(srq), EBUSY);
    CHECK_EQ(ibv_destroy_comp_channel(end->channel), EBUSY);
    CHECK_EQ(ibv_dealloc_pd(end->pd), EBUSY);
    verify_traffic(end);

    /* Each kind of object holds its domain by itself. */
    struct ibv_pd *pd = end->pd;
    end_destroy(end);
    CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_destroy_srq(srq));
    if (has(WINDOWS)) {
        struct ibv_mw *window = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
        CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
        OK(ibv_dealloc_mw(window));
    }
    end = UNCONNECTED();
    buffer_deregister(&end->local);
    buffer_deregister(&end->exposed);
    CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
    end_destroy(end);
    struct buffer buffer = buffer_create(pd, 1);
    CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
    buffer_destroy(&buffer);
    adapter_close();
}
