/* The states, errors and lifetimes of raw packet QPs and work queues, and what they receive. */
#include "ethernet.h"

#include <libgen.h>

static enum ibv_qp_state state_of(struct ibv_qp *qp) {
    struct ibv_qp_attr attributes;
    OK(ibv_query_qp(qp, &attributes, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    return attributes.qp_state;
}

static void expect_failure(struct queue *queue, enum ibv_wc_status status) {
    struct arrival arrival;
    WAIT_UNTIL(arrives(queue, &arrival));
    CHECK_EQ(arrival.status, status);
}

void states(void) {
    struct queue *near = new_qp(open_end(0), 0, 0), *far = new_qp(open_end(1), 0, 0);
    struct frame frame = build((struct headers){.to = far->end->mac}, 100);
    steer(far->qp, far->end->mac);

    note("with no receive");
    send_frame(near, &frame);
    post_receives(far, 2);
    expect_nothing(far);
    const char *device = far->end->context->device->ibdev_path;
    CHECK_EQ(read_number(device, "ports/1/hw_counters/out_of_buffer"), 1);

    note("in error");
    move_qp(far->qp, IBV_QPS_ERR);
    post_receives(far, 1);
    for (int receive = 0; receive < 3; receive++)
        expect_failure(far, IBV_WC_WR_FLUSH_ERR);
    CHECK_EQ(try_send(far, &frame, 0), IBV_WC_WR_FLUSH_ERR);
    CHECK_EQ(state_of(far->qp), IBV_QPS_ERR);

    note("after a reset");
    move_qp(far->qp, IBV_QPS_RESET);
    CHECK_EQ(ibv_modify_qp(far->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT}, IBV_QP_STATE),
             EINVAL);
    move_qp(far->qp, IBV_QPS_INIT);
    CHECK_EQ(state_of(far->qp), IBV_QPS_INIT);
    move_qp(far->qp, IBV_QPS_RTR);
    post_receives(far, 1);
    send_frame(near, &frame);
    expect_frame(far, &frame);

    note("a send that fails leaves the receive queue ready");
    move_qp(far->qp, IBV_QPS_RTS);
    far->end->mr->lkey ^= 1;
    CHECK_EQ(try_send(far, &frame, 0), IBV_WC_LOC_PROT_ERR);
    far->end->mr->lkey ^= 1;
    CHECK_EQ(try_send(far, &frame, 0), IBV_WC_WR_FLUSH_ERR);
    CHECK_EQ(state_of(far->qp), IBV_QPS_SQE);
    post_receives(far, 1);
    send_frame(near, &frame);
    expect_frame(far, &frame);

    note("a work queue, with a receive that is too short");
    struct queue *wq = new_wq(far->end, 0);
    steer(MADE(new_rss_qp(&wq, 0, 0, NULL)), GROUP);
    frame = build((struct headers){GROUP, .vlan = 5}, 100);
    post_receive_of(wq, 99);
    post_receives(wq, 1);
    send_frame(near, &frame);
    expect_failure(wq, IBV_WC_LOC_LEN_ERR);
    expect_failure(wq, IBV_WC_WR_FLUSH_ERR);
    struct ibv_wq_attr change = {.attr_mask = IBV_WQ_ATTR_STATE, .wq_state = IBV_WQS_RDY};
    CHECK_EQ(ibv_modify_wq(wq->wq, &change), EINVAL);
    move_wq(wq->wq, IBV_WQS_RESET);
    change.attr_mask |= IBV_WQ_ATTR_FLAGS;
    change.flags = change.flags_mask = IBV_WQ_FLAGS_CVLAN_STRIPPING;
    OK(ibv_modify_wq(wq->wq, &change));
    post_receives(wq, 1);
    send_frame(near, &frame);
    struct arrival arrival;
    CHECK(arrives(wq, &arrival) && arrival.length == 96 && arrival.vlan == 5);
}

void uses(void) {
    struct end *end = open_end(0);
    struct queue *wq = new_wq(end, 0), *raw = new_qp(end, 0, 0);
    struct ibv_qp *rss = MADE(new_rss_qp(&wq, 0, 0, NULL));
    struct ibv_rwq_ind_table *table = rss->qp_context;
    struct ibv_flow *flows[] = {steer(rss, GROUP), steer(raw->qp, GROUP)};
    OK(system("rdma resource show qp"));
    CHECK_EQ(ibv_destroy_qp(raw->qp), EBUSY);
    CHECK_EQ(ibv_destroy_qp(rss), EBUSY);
    FOR_EACH(flow, flows)
        OK(ibv_destroy_flow(*flow));
    CHECK_EQ(ibv_destroy_rwq_ind_table(table), EBUSY);
    OK(ibv_destroy_qp(rss));
    CHECK_EQ(ibv_destroy_wq(wq->wq), EBUSY);
    OK(ibv_destroy_rwq_ind_table(table));
    CHECK_EQ(ibv_destroy_cq(ibv_cq_ex_to_cq(wq->cq)), EBUSY);
    OK(ibv_destroy_wq(wq->wq));
    OK(ibv_dereg_mr(end->mr));
    CHECK_EQ(ibv_dealloc_pd(end->pd), EBUSY);
    OK(ibv_destroy_qp(raw->qp));
    OK(ibv_destroy_cq(ibv_cq_ex_to_cq(wq->cq)));
    OK(ibv_destroy_cq(ibv_cq_ex_to_cq(raw->cq)));
    OK(ibv_dealloc_pd(end->pd));
}

/* Neither an RSS QP nor a new DCT has a QP's number, so the driver makes some up. */
void beside_dc_targets(void) {
    struct end *end = open_end(0), *other = open_end(0);
    struct queue *wq = new_wq(end, 0);
    struct ibv_qp *rss = MADE(new_rss_qp(&wq, 0, 0, NULL)), *targets[4];
    struct ibv_cq *cq = MADE(ibv_create_cq(other->context, 1, NULL, NULL, 0));
    struct ibv_qp_init_attr_ex shape = {
        .send_cq = cq,
        .recv_cq = cq,
        .srq = MADE(ibv_create_srq(other->pd, &(struct ibv_srq_init_attr){.attr = {1, 1}})),
        .qp_type = IBV_QPT_DRIVER,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = other->pd};
    struct mlx5dv_qp_init_attr own = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                                      .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCT};
    FOR_EACH(target, targets) {
        *target = MADE(mlx5dv_create_qp(other->context, &shape, &own));
        OK(ibv_modify_qp(*target, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = 1},
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    }
    FOR_EACH(target, targets)
        OK(ibv_destroy_qp(*target));
    OK(ibv_destroy_qp(rss));
}

static struct ibv_async_event next_event(struct end *end, enum ibv_event_type type) {
    struct ibv_async_event event;
    OK(ibv_get_async_event(end->context, &event));
    ibv_ack_async_event(&event);
    CHECK_EQ(event.event_type, type);
    return event;
}

/* A doorbell record that counts more than its ring holds is fatal to that queue. */
void broken_queues(void) {
    struct end *end = open_end(1);
    struct queue *near = new_qp(open_end(0), 0, 0), *raw = new_qp(end, 0, 0), *wq = new_wq(end, 0);
    struct mlx5dv_qp qp = {0};
    struct mlx5dv_rwq rwq = {0};
    struct mlx5dv_obj objects = {.qp = {raw->qp, &qp}, .rwq = {wq->wq, &rwq}};
    OK(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_RWQ));
    struct frame frame = build((struct headers){.to = GROUP}, 64);

    struct ibv_qp *rss = MADE(new_rss_qp(&wq, 0, 0, NULL));
    struct ibv_flow *flow = steer(rss, GROUP);
    rwq.dbrec[MLX5_RCV_DBR] = htobe32(DEPTH + 1);
    send_frame(near, &frame);
    CHECK(next_event(end, IBV_EVENT_WQ_FATAL).element.wq == wq->wq);
    struct ibv_rwq_ind_table *table = rss->qp_context;
    OK(ibv_destroy_flow(flow) || ibv_destroy_qp(rss) || ibv_destroy_rwq_ind_table(table));
    OK(ibv_destroy_wq(wq->wq));

    flow = steer(raw->qp, GROUP);
    qp.dbrec[MLX5_RCV_DBR] = htobe32(DEPTH + 1);
    send_frame(near, &frame);
    CHECK(next_event(end, IBV_EVENT_QP_FATAL).element.qp == raw->qp);

    qp.dbrec[MLX5_SND_DBR] = htobe32(qp.sq.wqe_cnt + 1);
    *(volatile uint64_t *)qp.bf.reg = 1;
    CHECK(next_event(end, IBV_EVENT_QP_FATAL).element.qp == raw->qp);
    CHECK_EQ(state_of(raw->qp), IBV_QPS_ERR);
    OK(ibv_destroy_flow(flow) || ibv_destroy_qp(raw->qp));
}

static uint32_t toeplitz(const uint8_t key[40], const uint8_t *input, size_t length) {
    uint32_t hash = 0, window = key[0] * 0x1000000u + (key[1] << 16 | key[2] << 8 | key[3]);
    for (size_t bit = 0; bit < 8 * length; bit++) {
        if (input[bit / 8] & 0x80 >> bit % 8)
            hash ^= window;
        window = window << 1 | (key[4 + bit / 8] >> (7 - bit % 8) & 1);
    }
    return hash;
}

void rss(void) {
    enum {
        IPV4 = IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4,
        IPV6 = IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6,
        UDP = IBV_RX_HASH_SRC_PORT_UDP | IBV_RX_HASH_DST_PORT_UDP,
        TCP = IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP,
    };
    struct end *end = open_end(1);
    struct queue *near = new_qp(open_end(0), 0, 0), *queues[8];
    uint8_t key[40];
    FOR_EACH(byte, key)
        *byte = random_below(256);
    FOR_EACH(queue, queues)
        post_receives(*queue = new_wq(end, 0), 1);

    /* In these frames the hashed fields follow each other. */
    struct {
        uint64_t fields;
        size_t at, length;
    } trials[] = {{IPV4, 26, 8},
                  {IPV4 | UDP, 26, 12},
                  {IPV6 | TCP, 22, 36},
                  {IBV_RX_HASH_DST_IPV4 | IBV_RX_HASH_SRC_PORT_TCP, 30, 6}};
    FOR_EACH(trial, trials) {
        struct ibv_flow *flow = steer(MADE(new_rss_qp(queues, 3, trial->fields, key)), end->mac);
        unsigned used = 0;
        for (int round = 0; round < 150; round++) {
            struct headers headers = {end->mac,          0,
                                      trial->fields & IPV6, trial->fields & TCP,
                                      random_below(256),    random_below(256),
                                      random_below(65536),  random_below(65536)};
            struct frame frame = build(headers, 100);
            unsigned chosen = toeplitz(key, frame.bytes + trial->at, trial->length) % 8;
            send_frame(near, &frame);
            expect_frame(queues[chosen], &frame);
            post_receives(queues[chosen], 1);
            used |= 1 << chosen;
        }
        CHECK_EQ(used, 0xff);
        OK(ibv_destroy_flow(flow));
    }
    CHECK_ERRNO(!new_rss_qp(queues, 3, IPV4 | IPV6, key), EINVAL);
    CHECK_ERRNO(!new_rss_qp(queues, 3, TCP | UDP, key), EINVAL);
    CHECK_ERRNO(!new_rss_qp(queues, 3, 0, key), EINVAL);
}

static char settings[512];

static long timeouts(void) {
    return read_number(settings, "num_timeout_events");
}

static long set_timeout(long microseconds) {
    char path[600];
    snprintf(path, sizeof path, "%s/timeout", settings);
    FILE *file = MADE(fopen(path, "w"));
    fprintf(file, "%ld\n", microseconds);
    OK(fclose(file));
    return read_number(settings, "timeout");
}

void delay_drop(void) {
    struct end *end = open_end(1);
    struct queue *near = new_qp(open_end(0), 0, 0);
    snprintf(settings, sizeof settings, "%s/device", end->context->device->ibdev_path);
    char *device = basename(MADE(realpath(settings, NULL)));
    snprintf(settings, sizeof settings, "/sys/kernel/debug/mlx5/%s/delay_drop", device);
    CHECK_EQ(read_number(settings, "timeout"), 100000);
    CHECK_EQ(set_timeout(500000), 100000);
    CHECK_EQ(set_timeout(29901), 30000);

    struct queue *queue = new_wq(end, IBV_WQ_FLAGS_DELAY_DROP);
    CHECK_EQ(read_number(settings, "num_rqs"), 1);
    struct ibv_qp *qp = MADE(new_rss_qp(&queue, 0, 0, NULL));
    struct ibv_flow *flow = steer(qp, end->mac);
    struct frame frames[3];
    FOR_EACH(frame, frames)
        *frame = build((struct headers){.to = end->mac}, MTU);

    note("a frame that waits in vain");
    CHECK_EQ(set_timeout(100000), 100000);
    uint64_t sent = now();
    send_frame(near, &frames[0]);
    WAIT_UNTIL(timeouts() == 1);
    CHECK_LE(30 * MILLISECOND, now() - sent);

    /* The wait cannot be made longer than a tenth of a second. So on a busy machine a frame may
     * be dropped again, but not without an event. */
    note("frames that wait for their receives");
    struct arrival arrival;
    for (bool in_time = false; !in_time;) {
        long before = timeouts();
        CHECK_LE(before, 20);
        FOR_EACH(frame, frames)
            send_frame(near, frame);
        post_receives(queue, COUNT(frames));
        size_t arrived = 0;
        bool in_order = true;
        for (bool more = true; more && arrived < COUNT(frames); arrived += more) {
            WAIT_UNTIL((more = arrives(queue, &arrival)) || timeouts() > before);
            in_order &= more && memcmp(arrival.bytes, frames[arrived].bytes, MTU) == 0;
        }
        in_time = in_order;
        CHECK(in_time || timeouts() > before);
        move_wq(queue->wq, IBV_WQS_RESET);
        move_wq(queue->wq, IBV_WQS_RDY);
    }

    note("more than the adapter can keep pauses the sender until the timeout");
    long before = timeouts();
    for (int frame = 0; frame < 100; frame++)
        send_frame(near, &frames[0]);
    WAIT_UNTIL(timeouts() > before);

    struct ibv_rwq_ind_table *table = qp->qp_context;
    OK(ibv_destroy_flow(flow) || ibv_destroy_qp(qp) || ibv_destroy_rwq_ind_table(table));
    OK(ibv_destroy_wq(queue->wq));
    CHECK_EQ(read_number(settings, "num_rqs"), 0);
}

/* Without CAP_NET_RAW and CAP_SYS_RAWIO. */
void unprivileged(void) {
    struct end *end = open_end(0);
    struct ibv_cq *cq = new_wq(end, 0)->wq->cq;
    struct ibv_qp_init_attr qp = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RAW_PACKET};
    CHECK_ERRNO(!ibv_create_qp(end->pd, &qp), EPERM);
    qp.qp_type = IBV_QPT_UD;
    struct ibv_qp *datagrams = MADE(ibv_create_qp(end->pd, &qp));
    CHECK_ERRNO(!try_flow(datagrams, (struct ibv_flow_attr){0}, NULL, 0, 0), EPERM);
    struct ibv_wq_init_attr wq = {
        NULL, IBV_WQT_RQ, 1, 1, end->pd, cq, IBV_WQ_INIT_ATTR_FLAGS, IBV_WQ_FLAGS_DELAY_DROP};
    CHECK_ERRNO(!ibv_create_wq(end->context, &wq), EPERM);
}
