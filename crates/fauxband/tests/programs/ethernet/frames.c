/* What becomes of a frame's bytes, and which ports it reaches. */
#include "ethernet.h"

static struct queue *near, *far;

static void connect_ends(uint32_t create_flags) {
    near = new_qp(open_end(0), 0, 0);
    far = new_qp(open_end(1), create_flags, 0);
    steer(far->qp, far->end->mac);
    post_receives(far, DEPTH);
}

static struct frame to_far(size_t length) {
    return build((struct headers){.to = far->end->mac}, length);
}

static long counter(struct queue *queue, const char *name) {
    char directory[512];
    snprintf(directory, sizeof directory, "%s/ports/1/counters",
             queue->end->context->device->ibdev_path);
    return read_number(directory, name);
}

void frame_bytes(void) {
    connect_ends(0);
    long frames = 0, words = 0;
    for (; frames < 5 * DEPTH; frames++) {
        struct frame frame = to_far(60 + random_below(frames % 2 ? 140 : MTU - 45));
        CHECK_EQ(try_send(near, &frame, frames % 2 ? IBV_SEND_INLINE : 0), IBV_WC_SUCCESS);
        expect_frame(far, &frame);
        post_receives(far, 1);
        words += (frame.length + 4 + 3) / 4;
    }
    CHECK_EQ(counter(near, "port_xmit_packets"), frames);
    CHECK_EQ(counter(far, "port_rcv_packets"), frames);
    CHECK_EQ(counter(near, "port_xmit_data"), words);
    CHECK_EQ(counter(far, "port_rcv_data"), words);
}

static uint16_t sum(uint32_t total, const uint8_t *bytes, size_t length) {
    for (size_t at = 0; at < length; at++)
        total += bytes[at] << (at % 2 ? 0 : 8);
    return total % 0xffff;
}

static uint32_t crc32(const uint8_t *bytes, size_t length) {
    uint32_t crc = ~0u;
    for (size_t bit = 0; bit < 8 * length; bit++)
        crc = crc >> 1 ^ ((crc ^ bytes[bit / 8] >> bit % 8) & 1 ? 0xedb88320 : 0);
    return ~crc;
}

void offloads(void) {
    connect_ends(0);
    struct frame frame = build((struct headers){far->end->mac, .tcp = true, .source = 7}, 333);
    send_frame(near, &frame);
    CHECK(!(expect_frame(far, &frame).flags & IBV_WC_IP_CSUM_OK));
    CHECK_EQ(try_send(near, &frame, IBV_SEND_IP_CSUM), IBV_WC_SUCCESS);
    struct arrival arrival;
    CHECK(arrives(far, &arrival) && arrival.flags & IBV_WC_IP_CSUM_OK);
    const uint8_t *ip = arrival.bytes + ETHERNET_HEADER;
    size_t segment = frame.length - ETHERNET_HEADER - 20;
    CHECK_EQ(sum(0, ip, 20), 0);
    CHECK_EQ(sum(IPPROTO_TCP + segment, ip + 12, 8 + segment), 0);

    connect_ends(IBV_QP_CREATE_CVLAN_STRIPPING | IBV_QP_CREATE_SCATTER_FCS);
    frame = build((struct headers){far->end->mac, .vlan = 0xa123}, 100);
    send_frame(near, &frame);
    uint32_t fcs = htole32(crc32(frame.bytes, 100));
    memmove(frame.bytes + 12, frame.bytes + 16, 100 - 16);
    memcpy(frame.bytes + 96, &fcs, sizeof fcs);
    CHECK_EQ(expect_frame(far, &frame).vlan, 0xa123);
}

void lengths(void) {
    connect_ends(0);
    struct frame frame = to_far(42);
    send_frame(near, &frame);
    memset(frame.bytes + 42, 0, 18);
    frame.length = 60;
    expect_frame(far, &frame);

    frame = to_far(MTU + 18);
    send_frame(near, &frame);
    expect_frame(far, &frame);
    frame.length++;
    send_frame(near, &frame);
    expect_nothing(far);
    CHECK_EQ(counter(near, "port_xmit_discards"), 1);
    CHECK_EQ(counter(far, "port_rcv_packets"), 2);

    frame.length = ETHERNET_HEADER - 1;
    CHECK_EQ(try_send(near, &frame, 0), IBV_WC_LOC_LEN_ERR);
}

/* The third adapter listens to everything, and gets what a switch would send it. */
void switching(void) {
    connect_ends(0);
    struct queue *third = new_qp(open_end(2), 0, 0);
    MADE(try_flow(third->qp, (struct ibv_flow_attr){0}, NULL, 0, 0));
    post_receives(third, DEPTH);
    steer(far->qp, GROUP);
    steer(far->qp, STRANGER);

    struct frame frame = to_far(64);
    send_frame(near, &frame);
    expect_frame(far, &frame);
    expect_nothing(third);
    const uint8_t *flooded[] = {GROUP, STRANGER};
    FOR_EACH(to, flooded) {
        frame = build((struct headers){.to = *to}, 64);
        send_frame(near, &frame);
        expect_frame(far, &frame);
        expect_frame(third, &frame);
    }
    CHECK_EQ(counter(third, "port_rcv_packets"), 2);
}

/* Each context has a transport domain. Its own frames come back only to QPs that ask. */
void loopback(void) {
    struct end *end = open_end(0);
    struct queue *queues[] = {
        new_qp(end, 0, 0),
        new_qp(end, 0, MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_UC),
        new_qp(end, 0, MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_MC),
        new_qp(open_end(0), 0, 0),
    };
    struct {
        const uint8_t *to;
        bool reaches[4];
    } trials[] = {{end->mac, {0, 1, 0, 1}}, {GROUP, {0, 0, 1, 1}}, {STRANGER, {0, 0, 0, 0}}};
    FOR_EACH(trial, trials) {
        FOR_EACH(queue, queues) {
            steer((*queue)->qp, trial->to);
            post_receives(*queue, 1);
        }
        struct frame frame = build((struct headers){.to = trial->to}, 64);
        send_frame(queues[0], &frame);
        for (size_t index = 0; index < COUNT(queues); index++) {
            note("trial %td, queue %zu", trial - trials, index);
            if (trial->reaches[index])
                expect_frame(queues[index], &frame);
            expect_nothing(queues[index]);
        }
    }
    CHECK_EQ(counter(queues[0], "port_xmit_packets"), 2);
}

/* With a cable down between the two. */
void dead_link(void) {
    connect_ends(0);
    steer(far->qp, GROUP);
    struct frame frames[] = {to_far(64), build((struct headers){.to = GROUP}, 64)};
    FOR_EACH(frame, frames)
        send_frame(near, frame);
    expect_nothing(far);
    CHECK_EQ(counter(far, "port_rcv_packets"), 0);
}

/* With a fault that loses about half of what the first adapter sends. */
void lossy_link(void) {
    connect_ends(0);
    steer(far->qp, GROUP);
    long lost = 0;
    const uint8_t *destinations[] = {far->end->mac, GROUP};
    FOR_EACH(to, destinations) {
        struct frame frame = build((struct headers){.to = *to}, 64);
        long arrived = 0;
        for (int sent = 0; sent < DEPTH / 2; sent++) {
            send_frame(near, &frame);
            arrived += arrives(far, &(struct arrival){0});
        }
        CHECK(arrived > DEPTH / 8 && arrived < 3 * DEPTH / 8);
        lost += DEPTH / 2 - arrived;
    }
    CHECK_EQ(counter(near, "port_xmit_discards"), lost);
}
