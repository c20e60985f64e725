/* What a program's own firmware commands make, and what they tell. */
#include "checker.h"

#include "devx.h"

static void send_to(struct end *sender, struct receiver *receiver, size_t offset, uint32_t length) {
    uint64_t key = random_key();
    receiver_post(receiver, offset, length);
    fill_pattern(sender->local.bytes, length, key);
    PERFORM(sender, .opcode = IBV_WR_SEND, .length = length);
    struct mlx5_cqe64 cqe = receiver_poll(receiver);
    CHECK_EQ(mlx5dv_get_cqe_opcode(&cqe), MLX5_CQE_RESP_SEND);
    CHECK_EQ(be32toh(cqe.byte_cnt), length);
    CHECK_EQ(be32toh(cqe.srqn_uidx), USER_INDEX);
    take_pattern(receiver->data.buffer.bytes + offset, length, key);
}

SOLO(devx, own_objects_carry_traffic) {
    struct receiver *receiver = receiver_create();
    struct end *sender = receiver_connect(receiver);
    for (unsigned round = 0; round < 3 * RING_ENTRIES; round++)
        send_to(sender, receiver, random_below(2000), 1 + random_below(2000));
    fill_pattern(sender->local.bytes, 4096, 7);
    PERFORM(sender, .length = 4096);
    take_pattern(receiver->data.buffer.bytes, 4096, 7);
    expect_clean(&receiver->data.buffer);

    struct mailbox *qp = query(receiver->qp, QUERY_QP), *key = query(receiver->key, QUERY_MKEY);
    CHECK_EQ(OUT(qp, QP_STATE), 2);
    CHECK_EQ(OUT(qp, QP_PEER), sender->qp->qp_num);
    CHECK_EQ(OUT(qp, QP_SRQ), receiver->rmp.number);
    CHECK_EQ(OUT(qp, QP_UAR), receiver->uar->page_id);
    CHECK_EQ(OUT(qp, QP_RECEIVE_PSN), end_query(sender).sq_psn);
    CHECK_EQ(OUT(key, KEY_START), KEY_ADDRESS);
    CHECK_EQ(OUT(key, KEY_RIGHTS), 0x0f);
    CHECK_EQ(OUT(query(receiver->cq, QUERY_CQ), CQ_PRODUCED), 3 * RING_ENTRIES);

    OK(mlx5dv_devx_obj_destroy(receiver->key.handle));
    POST(sender, .id = 1, .length = 8);
    expect_sent(sender, 1, IBV_WC_REM_ACCESS_ERR);
    expect_clean(&receiver->data.buffer);
}

SOLO(devx, a_key_keeps_the_pages_of_a_umem_that_is_unmapped) {
    struct receiver *receiver = receiver_create();
    struct end *sender = receiver_connect(receiver);
    uint8_t *page = map_pages(receiver->data.buffer.bytes, page_size(), MAP_FIXED);
    fill_pattern(sender->local.bytes, 8, 1);
    PERFORM(sender, .length = 8);
    PERFORM(sender, .opcode = IBV_WR_RDMA_READ, .length = 8, .local_offset = 8);
    take_pattern(sender->local.bytes + 8, 8, 1);
    expect_untouched(page, page_size());
}

SOLO(devx, a_resized_cq_goes_on_in_its_new_umem) {
    struct receiver *receiver = receiver_create();
    struct end *sender = receiver_connect(receiver);
    struct umem larger = umem_create(IBV_ACCESS_LOCAL_WRITE);
    modify(receiver->cq, COMMAND(MODIFY_CQ, {OP_MOD, 1}, {CQ_LOG_SIZE, 5}, {CQ_UMEM, larger.id}));
    struct mlx5_cqe64 mark = receiver_poll(receiver), *ring = (void *)larger.buffer.bytes;
    CHECK_EQ(mlx5dv_get_cqe_opcode(&mark), MLX5_CQE_RESIZE_CQ);
    CHECK_EQ(OUT(query(receiver->cq, QUERY_CQ), CQ_LOG_SIZE), 5);
    receiver_post(receiver, 0, 0);
    send_empty_messages(sender, 1);
    CHECK_EQ(mlx5dv_get_cqe_opcode(&ring[1]), MLX5_CQE_RESP_SEND);
    CHECK_EQ(mlx5dv_devx_umem_dereg(larger.handle), EINVAL);
}

SOLO(devx, objects_of_the_verbs_can_be_queried_and_changed) {
    struct ibv_srq *srq = srq_create(16, 1);
    struct end *end = LOOPBACK(.srq = srq), *target = end->target;
    struct mlx5dv_cq cq = {0};
    struct mlx5dv_srq shared = {.comp_mask = MLX5DV_SRQ_MASK_SRQN};
    OK(mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {end->send_cq, &cq}, .srq = {srq, &shared}},
                       MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ));
    PERFORM(end, .length = 0);

    struct mailbox *box = COMMAND(QUERY_CQ, {NUMBER, cq.cqn});
    OK(mlx5dv_devx_cq_query(end->send_cq, BOTH_WAYS(box)));
    CHECK_EQ(1 << OUT(box, CQ_LOG_SIZE), cq.cqe_cnt);
    CHECK_EQ(OUT(box, CQ_PRODUCED), 1);

    box = COMMAND(MODIFY_RMP, {NUMBER, shared.srqn}, {QUEUE_STATE, 1}, {RMP_SETS_LIMIT, 1},
                  {WQ_LIMIT, 5});
    OK(mlx5dv_devx_srq_modify(srq, BOTH_WAYS(box)));
    struct ibv_srq_attr attr;
    OK(ibv_query_srq(srq, &attr));
    CHECK_EQ(attr.srq_limit, 5);
    box = COMMAND(QUERY_RMP, {NUMBER, shared.srqn});
    OK(mlx5dv_devx_srq_query(srq, BOTH_WAYS(box)));
    CHECK_EQ(OUT(box, WQ_LIMIT), 5);

    box = COMMAND(QUERY_QP, {NUMBER, end->qp->qp_num});
    CHECK_EQ(mlx5dv_devx_qp_query(target->qp, BOTH_WAYS(box)), EINVAL);
    OK(mlx5dv_devx_qp_query(end->qp, BOTH_WAYS(box)));
    CHECK_EQ(OUT(box, QP_STATE), 3);
    CHECK_EQ(OUT(box, QP_PEER), target->qp->qp_num);
    CHECK_EQ(OUT(box, QP_LID), adapter()->port.lid);
    CHECK_EQ(OUT(box, QP_SEND_CQ), cq.cqn);
    CHECK_EQ(OUT(box, QP_SRQ), shared.srqn);

    /* Only what the mask names is changed. */
    box = COMMAND(RTS2RTS_QP, {NUMBER, target->qp->qp_num}, {QP_OPTIONS, OPTION_WRITE},
                  {QP_RNR_TIMER, 31});
    OK(mlx5dv_devx_qp_modify(target->qp, BOTH_WAYS(box)));
    CHECK_EQ(end_query(target).min_rnr_timer, target->attr.min_rnr_timer);
    PERFORM(end, .opcode = IBV_WR_RDMA_READ, .length = 8);
    POST(end, .id = 1, .length = 8);
    struct ibv_wc wc;
    WAIT_UNTIL(poll_one(end->send_cq, &wc));
    CHECK(wc.status == IBV_WC_REM_ACCESS_ERR || wc.status == IBV_WC_REM_INV_REQ_ERR);
}

SOLO(devx, a_membership_lasts_as_long_as_its_object) {
    struct end *member = UNCONNECTED(.type = IBV_QPT_UD);
    const union ibv_gid group = {.raw = {0xff, 0x12, [15] = 9}};
    struct mailbox *box = COMMAND(ATTACH_TO_MCG, {NUMBER, member->qp->qp_num});
    memcpy(box->in + 16, &group, sizeof group);
    struct object membership = create(box);
    end_raise(end_loop_back(UNCONNECTED(.type = IBV_QPT_UD), member), IBV_QPS_RESET);

    struct ibv_ah_attr to_group = {
        .grh.dgid = group, .dlid = 0xc001, .is_global = 1, .port_num = PORT};
    member->ah = MADE(ibv_create_ah(member->pd, &to_group));
    member->peer.qpn = 0xffffff;
    post_receive(member, 1, 0, GRH_BYTES);
    post_receive(member, 2, 0, GRH_BYTES);
    send_empty_messages(member, 1);
    expect_received(member, 1, IBV_WC_SUCCESS);
    OK(mlx5dv_devx_obj_destroy(membership.handle));
    send_empty_messages(member, 1);
    expect_empty(member->recv_cq);
}

SOLO(devx, general_queries_agree_with_the_verbs) {
    const struct adapter *own = adapter();
    bool is_ethernet = own->port.link_layer == IBV_LINK_LAYER_ETHERNET;
    struct mailbox *box = general(COMMAND(QUERY_HCA_CAP, {OP_MOD, 1}));
    CHECK_EQ(1 << OUT(box, CAP(0x9b, 5)), own->limits.max_qp);
    CHECK_EQ(1 << OUT(box, CAP(0x1c3, 5)), own->port.max_msg_sz);
    CHECK_EQ(OUT(box, CAP(0x1b6, 2)), is_ethernet);
    CHECK_EQ(OUT(box, CAP(0x1b8, 8)), own->limits.phys_port_cnt);
    CHECK_EQ(OUT(general(command(QUERY_ADAPTER)), 0x148, 24), own->limits.vendor_id);
    CHECK_EQ(OUT(general(command(QUERY_ISSI)), 0x50, 16), 1);
    CHECK_EQ(OUT(general(command(QUERY_VPORT_STATE)), 0x7c, 4), 1);

    box = general(command(is_ethernet ? QUERY_NIC_VPORT_CONTEXT : QUERY_HCA_VPORT_CONTEXT));
    CHECK_EQ(OUT(box, 0x240, 64), be64toh(own->limits.node_guid));
    if (!is_ethernet) {
        CHECK_EQ(OUT(box, 0x380, 16), own->port.lid);
        CHECK_EQ(OUT(box, 0x200, 64), be64toh(own->gid.global.interface_id));
        return;
    }
    char text[32] = "";
    uint64_t mac = OUT(box, 0x830, 48);
    SYS(read(SYS(open("/sys/class/net/roce0/address", O_RDONLY)), text, sizeof text - 1));
    for (int byte = 0; byte < 6; byte++)
        CHECK_EQ(strtol(text + 3 * byte, NULL, 16), mac >> (40 - 8 * byte) & 0xff);
    for (unsigned index = 0; index < 4; index++) {
        struct ibv_gid_entry entry;
        OK(ibv_query_gid_ex(own->context, PORT, index, &entry, 0));
        box = general(COMMAND(QUERY_ROCE_ADDRESS, {0x40, 16, index}));
        CHECK(!memcmp(box->out + 16, &entry.gid, sizeof entry.gid));
        CHECK_EQ(OUT(box, 0x110, 48), mac);
        CHECK_EQ(OUT(box, 0x158, 8), entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 2 : 0);
    }
}

PAIR(devx, vport_counters_follow_traffic) {
    struct end *end = CONNECTED();
    INITIATOR {
        uint64_t before = OUT(general(command(QUERY_VPORT_COUNTER)), 0x240, 64);
        PERFORM(end, .length = 50000);
        uint64_t sent = OUT(general(command(QUERY_VPORT_COUNTER)), 0x240, 64) - before;
        CHECK(sent > 50000 && sent < 55000);
    }
}
