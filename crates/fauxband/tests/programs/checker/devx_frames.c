/* Raw Ethernet queues made by hand. These cases need a RoCE port. */
#include "checker.h"

#include "devx.h"

enum { ALLOC_FLOW_COUNTER = 0x939, QUERY_FLOW_COUNTER = 0x93b, BAD_RESOURCE_STATE = 0x09 };
enum { RESET = 0, READY = 1, FAILED = 3, FRAME_BYTES = 64, ARRIVALS = 2048 };

#define STATE_BEFORE 0x40, 4
#define QUEUE_USER_INDEX 0x128, 24
#define QUEUE_CQ 0x148, 24
#define SQ_TIS_COUNT 0x200, 16
#define SQ_TIS 0x268, 24
#define DOMAIN 0x228, 24
#define QUERIED_TIS_DOMAIN 0x1a8, 24
#define RQT_SETS_LIST 0xbf, 1
#define RQT_ROOM 0x1b0, 16
#define RQT_SIZE 0x1d0, 16
#define RQT_ENTRY(index) 0x888 + 32 * (index), 24
#define TIR_SETS_LOOPBACK 0xbb, 1
#define TIR_SETS_HASH 0xbd, 1
#define TIR_IS_INDIRECT 0x120, 4
#define TIR_RQ 0x1e8, 24
#define TIR_RQT 0x208, 24
#define TIR_HASH 0x220, 4
#define TIR_OWN_MULTICAST 0x226, 1
#define TIR_KEY(word) 0x240 + 32 * (word), 32
#define TIR_FIELDS 0x382, 30
#define COUNTER_NUMBER 0xe0, 32
#define COUNTED_FRAMES 0x80, 64
#define COUNTED_BYTES 0xc0, 64

struct ring {
    struct umem memory;
    struct object object;
    uint32_t posted;
};

static struct receiver *base;
static struct ring sq, rqs[2];
static struct object domain, tis, rqt, tir, counter;
static struct ibv_flow *flow;

static struct mailbox *queue_command(enum opcode opcode, const struct ring *ring, int log_stride) {
    return COMMAND(opcode, {QUEUE_CQ, base->cq.number}, {QUEUE_USER_INDEX, ring == &rqs[1]},
                   {WQ_TYPE, 1}, {WQ_PD, base->pd.number}, {WQ_UAR, base->uar->page_id},
                   {WQ_LOG_STRIDE, log_stride}, {WQ_LOG_SIZE, 3}, {WQ_UMEM, ring->memory.id},
                   {WQ_RECORD_UMEM, ring->memory.id}, {WQ_RECORD, RECORD_OFFSET});
}

static struct mailbox *sq_command(void) {
    return CHANGED(queue_command(CREATE_SQ, &sq, 6), {SQ_TIS_COUNT, 1}, {SQ_TIS, tis.number});
}

static struct mailbox *rqt_command(void) {
    return COMMAND(CREATE_RQT, {RQT_ROOM, 2}, {RQT_SIZE, 1}, {RQT_ENTRY(0), rqs[0].object.number});
}

static struct mailbox *tir_command(void) {
    return COMMAND(CREATE_TIR, {TIR_IS_INDIRECT, 1}, {TIR_RQT, rqt.number},
                   {DOMAIN, domain.number}, {TIR_OWN_MULTICAST, 1});
}

static void set_record(struct ring *ring, unsigned word) {
    _Atomic uint32_t *record = (void *)(ring->memory.buffer.bytes + RECORD_OFFSET);
    atomic_store(record + word, htobe32(ring->posted & 0xffff));
}

/* Every frame that the SQ sends to a group comes back through the counter and the TIR. */
static void build_loop(void) {
    base = receiver_create();
    domain = create(command(ALLOC_TRANSPORT_DOMAIN));
    tis = create(COMMAND(CREATE_TIS, {DOMAIN, domain.number}));
    sq.memory = umem_create(0);
    sq.object = create(sq_command());
    modify(sq.object, COMMAND(MODIFY_SQ, {QUEUE_STATE, READY}));
    FOR_EACH(rq, rqs) {
        rq->memory = umem_create(0);
        rq->object = create(queue_command(CREATE_RQ, rq, 4));
        modify(rq->object, COMMAND(MODIFY_RQ, {QUEUE_STATE, READY}));
        for (; rq->posted < RING_ENTRIES; rq->posted++)
            mlx5dv_set_data_seg((struct mlx5_wqe_data_seg *)rq->memory.buffer.bytes + rq->posted,
                                FRAME_BYTES, base->lkey, KEY_ADDRESS + ARRIVALS);
        set_record(rq, MLX5_RCV_DBR);
    }
    rqt = create(rqt_command());
    tir = create(tir_command());
    counter = create(command((enum opcode)ALLOC_FLOW_COUNTER));

    uint64_t anything[2] = {sizeof(uint64_t), 0};
    struct mlx5dv_flow_matcher_attr filter = {.match_mask = (void *)anything};
    struct mlx5dv_flow_action_attr actions[] = {
        {MLX5DV_FLOW_ACTION_DEST_DEVX, .obj = tir.handle},
        {MLX5DV_FLOW_ACTION_COUNTERS_DEVX, .obj = counter.handle}};
    struct mlx5dv_flow_matcher *matcher =
        MADE(mlx5dv_create_flow_matcher(adapter()->context, &filter));
    flow = MADE(mlx5dv_create_flow(matcher, (void *)anything, COUNT(actions), actions));
}

/* An IPv4 frame to a group, at the start of `data`. */
static uint8_t *prepare_send(uint8_t flags) {
    static const uint8_t headers[34] = {1, [12] = 8, 0, 0x45, [29] = 1};
    memcpy(base->data.buffer.bytes, headers, sizeof headers);
    uint8_t *entry = memset(sq.memory.buffer.bytes + sq.posted % RING_ENTRIES * 64, 0, 64);
    mlx5dv_set_ctrl_seg((void *)entry, sq.posted++, MLX5_OPCODE_SEND, 0, sq.object.number, flags, 3,
                        0, 0);
    mlx5dv_set_data_seg((void *)(entry + 32), FRAME_BYTES, base->lkey, KEY_ADDRESS);
    return entry;
}

/* A command has it served at once, where the engine thread might sleep first. */
static void ring_doorbell(void) {
    set_record(&sq, MLX5_SND_DBR);
    *(volatile uint64_t *)base->uar->reg_addr = 1;
    query(sq.object, QUERY_SQ);
}

static struct mlx5_cqe64 expect_arrival(unsigned rq) {
    prepare_send(0);
    ring_doorbell();
    struct mlx5_cqe64 cqe = receiver_poll(base);
    CHECK_EQ(mlx5dv_get_cqe_opcode(&cqe), MLX5_CQE_RESP_SEND);
    CHECK_EQ(be32toh(cqe.srqn_uidx), rq);
    CHECK_EQ(be32toh(cqe.byte_cnt), FRAME_BYTES);
    uint8_t *data = base->data.buffer.bytes;
    CHECK(memcmp(data, data + ARRIVALS, FRAME_BYTES) == 0);
    memset(data + ARRIVALS, 0, FRAME_BYTES);
    return cqe;
}

SOLO(frames, a_changed_table_or_tir_steers_the_next_frame) {
    build_loop();
    expect_arrival(0);
    modify(rqt, COMMAND(MODIFY_RQT, {RQT_SETS_LIST, 1}, {RQT_SIZE, 2},
                        {RQT_ENTRY(0), rqs[1].object.number},
                        {RQT_ENTRY(1), rqs[0].object.number}));
    CHECK_EQ(OUT(query(rqt, QUERY_RQT), RQT_ENTRY(1)), rqs[0].object.number);
    expect_arrival(1);

    /* Of the source address only the last bit is set, so the hash is bits 31 to 62 of the key. */
    modify(tir, COMMAND(MODIFY_TIR, {TIR_SETS_HASH, 1}, {TIR_HASH, 2}, {TIR_FIELDS, 1},
                        {TIR_KEY(1), 0x12345 << 1}));
    struct mlx5_cqe64 cqe = expect_arrival(0);
    CHECK_EQ(get_bits((uint8_t *)&cqe, 12 * 8, 32), 0x12345);
    CHECK_EQ(OUT(query(tir, QUERY_TIR), TIR_KEY(1)), 0x12345 << 1);

    struct mailbox *counts =
        COMMAND((enum opcode)QUERY_FLOW_COUNTER, {COUNTER_NUMBER, counter.number});
    OK(mlx5dv_devx_obj_query(counter.handle, BOTH_WAYS(counts)));
    CHECK_EQ(OUT(counts, COUNTED_FRAMES), 3);
    CHECK_EQ(OUT(counts, COUNTED_BYTES), 3 * FRAME_BYTES);

    modify(tir, COMMAND(MODIFY_TIR, {TIR_SETS_LOOPBACK, 1}, {TIR_OWN_MULTICAST, 0}));
    prepare_send(MLX5_WQE_CTRL_CQ_UPDATE);
    ring_doorbell();
    cqe = receiver_poll(base);
    CHECK_EQ(mlx5dv_get_cqe_opcode(&cqe), MLX5_CQE_REQ);
}

SOLO(frames, queues_have_states_owners_and_users) {
    build_loop();
    CHECK_EQ(OUT(query(tis, QUERY_TIS), QUERIED_TIS_DOMAIN), domain.number);
    CHECK_EQ(OUT(query(sq.object, QUERY_SQ), SQ_TIS), tis.number);
    struct object rq = rqs[1].object;
    struct mailbox *box = COMMAND(MODIFY_RQ, {NUMBER, rq.number}, {QUEUE_STATE, READY});
    CHECK_STATUS(mlx5dv_devx_obj_modify(rq.handle, BOTH_WAYS(box)), box, BAD_RESOURCE_STATE);
    modify(rq, COMMAND(MODIFY_RQ, {STATE_BEFORE, READY}, {QUEUE_STATE, FAILED}));
    CHECK_EQ(OUT(query(rq, QUERY_RQ), QUEUE_STATE), FAILED);
    for (int receive = 0; receive < RING_ENTRIES; receive++) {
        struct mlx5_cqe64 cqe = receiver_poll(base);
        CHECK_EQ(mlx5dv_get_cqe_opcode(&cqe), MLX5_CQE_RESP_ERR);
    }
    CHANGED(box, {STATE_BEFORE, FAILED});
    CHECK_STATUS(mlx5dv_devx_obj_modify(rq.handle, BOTH_WAYS(box)), box, BAD_RESOURCE_STATE);

    struct ibv_context *stranger = MADE(ibv_open_device(adapter()->context->device));
    struct mailbox *borrowing[] = {COMMAND(CREATE_TIS, {DOMAIN, domain.number}), rqt_command(),
                                   CHANGED(tir_command(), {DOMAIN, 0}),
                                   COMMAND(CREATE_TIR, {TIR_RQ, rq.number})};
    FOR_EACH(attempt, borrowing)
        CHECK_STATUS(try_to_create(stranger, *attempt), *attempt, BAD_RESOURCE);

    CHECK_EQ(mlx5dv_devx_obj_destroy(tir.handle), EBUSY);
    CHECK_EQ(mlx5dv_devx_obj_destroy(counter.handle), EBUSY);
    OK(ibv_destroy_flow(flow) || mlx5dv_devx_obj_destroy(counter.handle));
    struct object users_first[][3] = {{tir, rqt, rqs[0].object}, {sq.object, tis, domain}};
    FOR_EACH(chain, users_first)
        for (int link = 0; link < 3; link++) {
            CHECK(link == 2 || mlx5dv_devx_obj_destroy((*chain)[link + 1].handle) == EINVAL);
            OK(mlx5dv_devx_obj_destroy((*chain)[link].handle));
        }
}

SOLO(frames, the_parts_of_a_raw_packet_qp_can_be_queried) {
    struct ibv_cq *cq = MADE(ibv_create_cq(adapter()->context, 2, NULL, NULL, 0));
    struct ibv_qp_init_attr shape = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 16, 1, 1, 0}, .qp_type = IBV_QPT_RAW_PACKET};
    struct ibv_qp *qp = MADE(ibv_create_qp(adapter()->pd, &shape));
    struct mlx5dv_qp parts = {.comp_mask = MLX5DV_QP_MASK_RAW_QP_HANDLES};
    OK(mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {qp, &parts}}, MLX5DV_OBJ_QP));
    CHECK_EQ(parts.sqn, qp->qp_num);
    struct mailbox *of_tir = COMMAND(QUERY_TIR, {NUMBER, parts.tirn}),
                   *of_rq = COMMAND(QUERY_RQ, {NUMBER, parts.rqn}),
                   *of_sq = COMMAND(QUERY_SQ, {NUMBER, parts.sqn});
    OK(mlx5dv_devx_qp_query(qp, BOTH_WAYS(of_tir)) || mlx5dv_devx_qp_query(qp, BOTH_WAYS(of_rq)) ||
       mlx5dv_devx_qp_query(qp, BOTH_WAYS(of_sq)));
    CHECK_EQ(OUT(of_tir, TIR_RQ), parts.rqn);
    CHECK_EQ(OUT(of_rq, WQ_LOG_SIZE), 4);
    CHECK_EQ(OUT(of_sq, SQ_TIS), parts.tisn);

    /* Nothing of it goes while one part is in use. */
    struct object borrower = create(COMMAND(CREATE_TIR, {TIR_RQ, parts.rqn}));
    CHECK_EQ(ibv_destroy_qp(qp), EINVAL);
    OK(mlx5dv_devx_qp_query(qp, BOTH_WAYS(of_tir)));
    OK(mlx5dv_devx_obj_destroy(borrower.handle) || ibv_destroy_qp(qp));
}

static void flip_bits(uint8_t *bytes, unsigned length) {
    for (unsigned flips = 1 + random_below(4); flips > 0; flips--)
        bytes[random_below(length)] ^= 1 << random_below(8);
}

SOLO(frames, damaged_entries_and_mailboxes_get_an_answer) {
    build_loop();
    OK(ibv_destroy_flow(flow));
    unsigned failures = 0, refusals = 0;
    enum { ROUNDS = 400 };
    for (unsigned round = 0; round < ROUNDS; round++) {
        uint8_t *entry = prepare_send(0);
        flip_bits(entry, 48);
        ((struct mlx5_wqe_ctrl_seg *)entry)->fm_ce_se |= MLX5_WQE_CTRL_CQ_UPDATE;
        ring_doorbell();
        struct mlx5_cqe64 cqe = receiver_poll(base);
        if (mlx5dv_get_cqe_opcode(&cqe) == MLX5_CQE_REQ)
            continue;
        CHECK_EQ(mlx5dv_get_cqe_opcode(&cqe), MLX5_CQE_REQ_ERR);
        CHECK_EQ(OUT(query(sq.object, QUERY_SQ), QUEUE_STATE), FAILED);
        failures++;
        modify(sq.object, COMMAND(MODIFY_SQ, {STATE_BEFORE, FAILED}, {QUEUE_STATE, RESET}));
        sq.posted = 0;
        set_record(&sq, MLX5_SND_DBR);
        modify(sq.object, COMMAND(MODIFY_SQ, {QUEUE_STATE, READY}));
    }
    CHECK(failures > ROUNDS / 10 && failures < ROUNDS - ROUNDS / 10);

    struct mailbox *creations[] = {sq_command(), queue_command(CREATE_RQ, &rqs[0], 4),
                                   rqt_command(), tir_command()};
    for (unsigned round = 0; round < ROUNDS; round++) {
        struct mailbox box = *creations[round % COUNT(creations)];
        for (int times = 0; times < 4; times++)
            flip_bits(box.in + 32, 100);
        struct mlx5dv_devx_obj *made = mlx5dv_devx_obj_create(adapter()->context, BOTH_WAYS(&box));
        if (made) {
            OK(mlx5dv_devx_obj_destroy(made));
        } else {
            CHECK(errno == EREMOTEIO && OUT(&box, STATUS) != 0);
            refusals++;
        }
    }
    CHECK(refusals > 0 && refusals < ROUNDS);
}
