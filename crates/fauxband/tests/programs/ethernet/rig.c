/* Makes queues and frames, and sends and receives them. */
#include "ethernet.h"

enum { BUFFERS = 1024, SEND_CQ_SIZE = 4 };

const uint8_t GROUP[6] = {1, 0, 0x5e, 1, 2, 3}, STRANGER[6] = {2, 1, 2, 3, 0, 1};

struct end *open_end(int adapter) {
    struct end *end = MADE(calloc(1, sizeof *end));
    end->context = MADE(ibv_open_device(MADE(ibv_get_device_list(NULL))[adapter]));
    end->pd = MADE(ibv_alloc_pd(end->context));
    end->buffers = MADE(calloc(BUFFERS, ROOM));
    end->mr = MADE(ibv_reg_mr(end->pd, end->buffers, BUFFERS * ROOM, IBV_ACCESS_LOCAL_WRITE));
    union ibv_gid gid;
    OK(ibv_query_gid(end->context, 1, 0, &gid));
    const uint8_t *id = gid.raw + 8, mac[6] = {id[0] ^ 2, id[1], id[2], id[5], id[6], id[7]};
    memcpy(end->mac, mac, sizeof mac);
    return end;
}

static struct queue *new_queue(struct end *end) {
    struct queue *queue = MADE(calloc(1, sizeof *queue));
    struct ibv_cq_init_attr_ex cq = {
        .cqe = DEPTH,
        .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_FLOW_TAG | IBV_WC_EX_WITH_CVLAN};
    *queue = (struct queue){.end = end, .cq = MADE(ibv_create_cq_ex(end->context, &cq))};
    return queue;
}

void move_qp(struct ibv_qp *qp, enum ibv_qp_state state) {
    struct ibv_qp_attr attributes = {.qp_state = state, .port_num = 1};
    OK(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
}

void move_wq(struct ibv_wq *wq, enum ibv_wq_state state) {
    OK(ibv_modify_wq(wq, &(struct ibv_wq_attr){.attr_mask = IBV_WQ_ATTR_STATE, .wq_state = state}));
}

struct queue *new_qp(struct end *end, uint32_t create_flags, uint32_t mlx5_flags) {
    struct queue *queue = new_queue(end);
    struct ibv_qp_init_attr_ex shape = {
        .send_cq = MADE(ibv_create_cq(end->context, SEND_CQ_SIZE, NULL, NULL, 0)),
        .recv_cq = ibv_cq_ex_to_cq(queue->cq),
        .cap = {SEND_CQ_SIZE, DEPTH, 3, 2, 200},
        .qp_type = IBV_QPT_RAW_PACKET,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS,
        .pd = end->pd,
        .create_flags = create_flags};
    struct mlx5dv_qp_init_attr own = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
                                      .create_flags = mlx5_flags};
    queue->qp = MADE(mlx5dv_create_qp(end->context, &shape, &own));
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        move_qp(queue->qp, state);
    return queue;
}

struct queue *new_wq(struct end *end, uint32_t create_flags) {
    struct queue *queue = new_queue(end);
    struct ibv_wq_init_attr shape = {.wq_type = IBV_WQT_RQ,
                                     .max_wr = DEPTH,
                                     .max_sge = 2,
                                     .pd = end->pd,
                                     .cq = ibv_cq_ex_to_cq(queue->cq),
                                     .comp_mask = IBV_WQ_INIT_ATTR_FLAGS,
                                     .create_flags = create_flags};
    queue->wq = MADE(ibv_create_wq(end->context, &shape));
    move_wq(queue->wq, IBV_WQS_RDY);
    return queue;
}

/* Its table is its `qp_context`. */
struct ibv_qp *new_rss_qp(struct queue **queues, unsigned log_count, uint64_t fields,
                          uint8_t key[40]) {
    struct end *end = queues[0]->end;
    struct ibv_wq *wqs[1 << log_count];
    for (unsigned index = 0; index < COUNT(wqs); index++)
        wqs[index] = queues[index]->wq;
    struct ibv_rwq_ind_table_init_attr list = {.log_ind_tbl_size = log_count, .ind_tbl = wqs};
    struct ibv_rwq_ind_table *table = MADE(ibv_create_rwq_ind_table(end->context, &list));
    struct ibv_qp_init_attr_ex shape = {
        .qp_context = table,
        .qp_type = IBV_QPT_RAW_PACKET,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
        .pd = end->pd,
        .rwq_ind_tbl = table,
        .rx_hash_conf = {IBV_RX_HASH_FUNC_TOEPLITZ, 40, key ?: (uint8_t[40]){0}, fields}};
    return ibv_create_qp_ex(end->context, &shape);
}

/* In two pieces, the first of which ends inside the headers. */
void post_receive_of(struct queue *queue, uint32_t length) {
    struct end *end = queue->end;
    uintptr_t buffer = (uintptr_t)end->buffers[1 + end->buffers_used++ % (BUFFERS - 1)];
    struct ibv_sge pieces[] = {{buffer, 21, end->mr->lkey},
                               {buffer + 21, length - 21, end->mr->lkey}};
    struct ibv_recv_wr request = {.wr_id = buffer, .sg_list = pieces, .num_sge = 2}, *bad;
    memset((void *)buffer, 0xee, ROOM);
    OK(queue->wq ? ibv_post_wq_recv(queue->wq, &request, &bad)
                 : ibv_post_recv(queue->qp, &request, &bad));
}

void post_receives(struct queue *queue, unsigned count) {
    while (count--)
        post_receive_of(queue, ROOM);
}

struct ibv_flow *try_flow(struct ibv_qp *qp, struct ibv_flow_attr attributes, const void *specs,
                          size_t length, int count) {
    struct {
        struct ibv_flow_attr attributes;
        uint8_t specs[512];
    } rule = {.attributes = attributes};
    rule.attributes.size = sizeof attributes + length;
    rule.attributes.num_of_specs = count;
    rule.attributes.port = attributes.port ?: 1;
    memcpy(rule.specs, specs ?: "", length);
    return ibv_create_flow(qp, &rule.attributes);
}

struct ibv_flow_spec_eth to_mac(const uint8_t mac[6]) {
    struct ibv_flow_spec_eth spec = {.type = IBV_FLOW_SPEC_ETH, .size = sizeof spec};
    memcpy(spec.val.dst_mac, mac, 6);
    memset(spec.mask.dst_mac, 0xff, 6);
    return spec;
}

struct ibv_flow *steer(struct ibv_qp *qp, const uint8_t mac[6]) {
    struct ibv_flow_spec_eth spec = to_mac(mac);
    return MADE(try_flow(qp, (struct ibv_flow_attr){0}, &spec, sizeof spec, 1));
}

static uint8_t *put(uint8_t *at, const uint8_t *bytes, size_t length) {
    return mempcpy(at, bytes, length);
}
#define PUT(...) (at = put(at, (uint8_t[]){__VA_ARGS__}, sizeof((uint8_t[]){__VA_ARGS__})))
#define HALVES(value) (uint8_t)((value) >> 8), (uint8_t)(value)

/* Addresses are 10.0.0.N or fd00::N. The checksums are zero, and no two payloads are the same. */
struct frame build(struct headers with, size_t length) {
    struct frame frame = {.length = length};
    FOR_EACH(byte, frame.bytes)
        *byte = random_below(256);
    uint8_t *at = put(frame.bytes, with.to, 6), *end = frame.bytes + length;
    uint8_t protocol = with.tcp ? IPPROTO_TCP : IPPROTO_UDP;
    PUT(2, 9, 9, 9, 9, with.source);
    if (with.vlan)
        PUT(0x81, 0, HALVES(with.vlan));
    if (with.ipv6) {
        PUT(0x86, 0xdd, 0x60, 0x01, 0x23, 0x45, HALVES(end - at - 42), protocol, 64);
        PUT(0xfd, [15] = with.source);
        PUT(0xfd, [15] = with.destination);
    } else {
        PUT(8, 0, 0x45, 0, HALVES(end - at - 2), 0, 0, 0x40, 0, 64, protocol, 0, 0);
        PUT(10, 0, 0, with.source, 10, 0, 0, with.destination);
    }
    PUT(HALVES(with.source_port), HALVES(with.destination_port));
    if (with.tcp)
        PUT([8] = 0x50, 0x10, [15] = 0);
    else
        PUT(HALVES(end - at + 4), 0, 0);
    return frame;
}

/* From three buffers. */
enum ibv_wc_status try_send(struct queue *from, const struct frame *frame, unsigned flags) {
    struct end *end = from->end;
    uintptr_t buffer = (uintptr_t)memcpy(end->buffers[0], frame->bytes, frame->length);
    uint32_t third = frame->length / 3, key = end->mr->lkey;
    struct ibv_sge pieces[] = {{buffer, third, key},
                               {buffer + third, third, key},
                               {buffer + 2 * third, frame->length - 2 * third, key}};
    struct ibv_send_wr *bad, request = {.sg_list = pieces,
                                        .num_sge = 3,
                                        .opcode = IBV_WR_SEND,
                                        .send_flags = flags | IBV_SEND_SIGNALED};
    OK(ibv_post_send(from->qp, &request, &bad));
    struct ibv_wc completion;
    WAIT_UNTIL(SYS(ibv_poll_cq(from->qp->send_cq, 1, &completion)) == 1);
    return completion.status;
}

void send_frame(struct queue *from, const struct frame *frame) {
    CHECK_EQ(try_send(from, frame, 0), IBV_WC_SUCCESS);
}

bool arrives(struct queue *queue, struct arrival *arrival) {
    struct ibv_cq_ex *cq = queue->cq;
    if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) != 0)
        return false;
    *arrival = (struct arrival){cq->status,           ibv_wc_read_byte_len(cq),
                                ibv_wc_read_flow_tag(cq), ibv_wc_read_cvlan(cq),
                                ibv_wc_read_wc_flags(cq), (uint8_t *)cq->wr_id};
    ibv_end_poll(cq);
    return true;
}

struct arrival expect_frame(struct queue *queue, const struct frame *frame) {
    struct arrival arrival;
    WAIT_UNTIL(arrives(queue, &arrival));
    CHECK_EQ(arrival.status, IBV_WC_SUCCESS);
    CHECK_EQ(arrival.length, frame->length);
    CHECK(memcmp(arrival.bytes, frame->bytes, frame->length) == 0);
    CHECK_EQ(arrival.bytes[frame->length], 0xee);
    return arrival;
}

void expect_nothing(struct queue *queue) {
    CHECK(!arrives(queue, &(struct arrival){0}));
}

long read_number(const char *directory, const char *name) {
    char *path;
    long number;
    SYS(asprintf(&path, "%s/%s", directory, name));
    FILE *file = MADE(fopen(path, "r"));
    CHECK_EQ(fscanf(file, "%ld", &number), 1);
    fclose(file);
    free(path);
    return number;
}
