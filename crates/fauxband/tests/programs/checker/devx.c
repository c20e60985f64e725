#include "checker.h"

#include "devx.h"

struct mailbox *command(enum opcode opcode) {
    NEEDS(CONNECTX);
    struct mailbox *box = MADE(calloc(1, sizeof *box));
    box->in_bytes = box->out_bytes = MAILBOX_BYTES;
    return CHANGED(box, {0, 16, opcode});
}

struct mailbox *changed(struct mailbox *box, const struct setting *settings, size_t count) {
    for (const struct setting *field = settings; field < settings + count; field++) {
        for (unsigned bit = 0; bit < field->bits; bit++) {
            unsigned at = field->at + field->bits - 1 - bit, mask = 0x80 >> at % 8;
            box->in[at / 8] = (box->in[at / 8] & ~mask) | (field->value >> bit & 1 ? mask : 0);
        }
    }
    return box;
}

uint64_t get_bits(const uint8_t *bytes, unsigned at, unsigned bits) {
    uint64_t value = 0;
    for (unsigned end = at + bits; at < end; at++)
        value = value << 1 | (bytes[at / 8] >> (7 - at % 8) & 1);
    return value;
}

static void check_done(int error, const struct mailbox *box) {
    REQUIRE(error == 0 && OUT(box, STATUS) == 0, "command %#x gave errno %d and status %#x",
            (unsigned)get_bits(box->in, 0, 16), error, (unsigned)OUT(box, STATUS));
}

struct mailbox *general(struct mailbox *box) {
    check_done(mlx5dv_devx_general_cmd(adapter()->context, BOTH_WAYS(box)), box);
    return box;
}

struct object create(struct mailbox *box) {
    struct mlx5dv_devx_obj *handle = mlx5dv_devx_obj_create(adapter()->context, BOTH_WAYS(box));
    check_done(handle ? 0 : errno, box);
    return (struct object){handle, OUT(box, NUMBER)};
}

int try_to_create(struct ibv_context *context, struct mailbox *box) {
    return mlx5dv_devx_obj_create(context, BOTH_WAYS(box)) ? 0 : errno;
}

void modify(struct object object, struct mailbox *box) {
    CHANGED(box, {NUMBER, object.number});
    check_done(mlx5dv_devx_obj_modify(object.handle, BOTH_WAYS(box)), box);
}

struct mailbox *query(struct object object, enum opcode opcode) {
    struct mailbox *box = COMMAND(opcode, {NUMBER, object.number});
    check_done(mlx5dv_devx_obj_query(object.handle, BOTH_WAYS(box)), box);
    return box;
}

struct umem umem_create(unsigned access) {
    struct umem umem = {.buffer = buffer_create(NULL, 4096)};
    umem.handle = MADE(mlx5dv_devx_umem_reg(adapter()->context, umem.buffer.bytes, 4096, access));
    umem.id = umem.handle->umem_id;
    return umem;
}

struct mailbox *key_command(const struct receiver *receiver) {
    return COMMAND(CREATE_MKEY, {KEY_MODE, 1}, {KEY_RIGHTS, 0x0f}, {KEY_QPN, 0xffffff},
                   {KEY_TAG, 0x5a}, {KEY_PD, receiver->pd.number}, {KEY_START, KEY_ADDRESS},
                   {KEY_LENGTH, 4096}, {KEY_UMEM, receiver->data.id});
}

struct mailbox *cq_command(const struct receiver *receiver) {
    uint32_t eqn, umem = receiver->completions.id;
    OK(mlx5dv_devx_query_eqn(adapter()->context, 0, &eqn));
    return COMMAND(CREATE_CQ, {CQ_LOG_SIZE, 3}, {CQ_UAR, receiver->uar->page_id}, {CQ_EQN, eqn},
                   {CQ_UMEM, umem}, {CQ_RECORD_UMEM, umem}, {CQ_RECORD, RECORD_OFFSET});
}

/* A cyclic one, whose links are left as garbage. */
struct mailbox *rmp_command(const struct receiver *receiver) {
    uint32_t umem = receiver->receives.id;
    return COMMAND(CREATE_RMP, {QUEUE_STATE, 1}, {WQ_TYPE, 1}, {WQ_PD, receiver->pd.number},
                   {WQ_LOG_STRIDE, 5}, {WQ_LOG_SIZE, 3}, {WQ_UMEM, umem}, {WQ_RECORD_UMEM, umem},
                   {WQ_RECORD, RECORD_OFFSET});
}

struct mailbox *qp_command(const struct receiver *receiver) {
    return COMMAND(CREATE_QP, {QP_PD, receiver->pd.number}, {QP_NO_SQ, 1},
                   {QP_UAR, receiver->uar->page_id}, {QP_USER_INDEX, USER_INDEX},
                   {QP_SEND_CQ, receiver->cq.number}, {QP_RECEIVE_CQ, receiver->cq.number},
                   {QP_RQ_TYPE, 1}, {QP_SRQ, receiver->rmp.number},
                   {QP_RECORD_UMEM, receiver->records.id}, {QP_RECORD, RECORD_OFFSET});
}

struct mailbox *dct_command(const struct receiver *receiver) {
    return COMMAND(CREATE_DCT, {DCT_USER_INDEX, USER_INDEX}, {DCT_CQ, receiver->cq.number},
                   {DCT_SRQ, receiver->rmp.number}, {DCT_PD, receiver->pd.number},
                   {DCT_KEY, DC_ACCESS_KEY}, {DCT_MTU, IBV_MTU_4096}, {DCT_PORT, PORT});
}

struct mailbox *xrc_srq_command(const struct receiver *receiver, struct object domain) {
    uint32_t umem = receiver->receives.id;
    return COMMAND(CREATE_XRC_SRQ, {XRC_LOG_SIZE, 3}, {XRC_LOG_STRIDE, 1},
                   {XRC_DOMAIN, domain.number}, {XRC_CQ, receiver->cq.number},
                   {XRC_USER_INDEX, USER_INDEX}, {XRC_PD, receiver->pd.number}, {XRC_UMEM, umem},
                   {XRC_RECORD_UMEM, umem}, {XRC_RECORD, RECORD_OFFSET});
}

struct receiver *receiver_create(void) {
    NEEDS(CONNECTX);
    struct receiver *receiver = MADE(calloc(1, sizeof *receiver));
    receiver->data = umem_create(IBV_ACCESS_LOCAL_WRITE);
    receiver->completions = umem_create(IBV_ACCESS_LOCAL_WRITE);
    receiver->receives = umem_create(0);
    receiver->records = umem_create(0);
    memset(receiver->completions.buffer.bytes, 0xff, RECORD_OFFSET);
    receiver->uar = MADE(mlx5dv_devx_alloc_uar(adapter()->context, MLX5DV_UAR_ALLOC_TYPE_BF));
    receiver->pd = create(command(ALLOC_PD));
    receiver->key = create(key_command(receiver));
    receiver->lkey = receiver->key.number << 8 | 0x5a;
    receiver->cq = create(cq_command(receiver));
    receiver->rmp = create(rmp_command(receiver));
    receiver->qp = create(qp_command(receiver));
    return receiver;
}

struct end *receiver_connect(struct receiver *receiver) {
    NEEDS(INFINIBAND);
    struct end *end = UNCONNECTED();
    struct address sender = end_address(end), own = sender;
    own.qpn = receiver->qp.number;
    own.exposed = (struct region){KEY_ADDRESS, receiver->lkey};
    end_aim(end, own);
    end_raise(end, IBV_QPS_RTS);
    modify(receiver->qp, COMMAND(RST2INIT_QP, {QP_PORT, PORT}, {QP_RIGHTS, 7}));
    modify(receiver->qp,
           COMMAND(INIT2RTR_QP, {QP_MTU, end->attr.path_mtu}, {QP_PEER, sender.qpn},
                   {QP_LID, sender.lid}, {QP_RECEIVE_PSN, sender.psn}, {QP_RNR_TIMER, 1}));
    return end;
}

static void write_record(const struct umem *umem, unsigned word, uint32_t value) {
    atomic_store((_Atomic uint32_t *)(umem->buffer.bytes + RECORD_OFFSET) + word, htobe32(value));
}

void receiver_post(struct receiver *receiver, size_t offset, uint32_t length) {
    struct mlx5_wqe_data_seg *segments = (void *)receiver->receives.buffer.bytes;
    mlx5dv_set_data_seg(&segments[receiver->posted % RING_ENTRIES * 2 + 1], length, receiver->lkey,
                        KEY_ADDRESS + offset);
    write_record(&receiver->receives, MLX5_RCV_DBR, ++receiver->posted);
}

struct mlx5_cqe64 receiver_poll(struct receiver *receiver) {
    struct mlx5_cqe64 *cqe = (void *)receiver->completions.buffer.bytes;
    cqe += receiver->consumed % RING_ENTRIES;
    unsigned owner = receiver->consumed / RING_ENTRIES % 2;
    WAIT_UNTIL((atomic_load((_Atomic uint8_t *)&cqe->op_own) & 1) == owner);
    struct mlx5_cqe64 copy = *cqe;
    write_record(&receiver->completions, 0, ++receiver->consumed);
    return copy;
}

void receiver_arm(struct receiver *receiver) {
    uint64_t request = receiver->armings++ % 4 << 28 | receiver->consumed;
    write_record(&receiver->completions, 1, request);
    *(volatile uint64_t *)((uint8_t *)receiver->uar->base_addr + MLX5_CQ_DOORBELL) =
        htobe64(request << 32 | receiver->cq.number);
}
