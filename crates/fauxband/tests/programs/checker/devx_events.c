/* Event channels, and queries that are answered later. */
#include "checker.h"

#include <sys/eventfd.h>

#include "devx.h"

enum { COMPLETION = 0, PORT_CHANGE = 9, PAGE_FAULT = 0xc, LAST_WQE = 0x13, SRQ_LIMIT = 0x14 };

#define EVENT_TYPE 0x8, 8
#define EVENT_SUBTYPE 0x18, 8
#define EVENT_PORT 0x140, 4
#define EVENT_NUMBER 0x1c8, 24

struct event {
    uint64_t cookie;
    uint8_t entry[64];
};

static struct mlx5dv_devx_event_channel *channel_create(bool omits_data) {
    return MADE(mlx5dv_devx_create_event_channel(
        adapter()->context, omits_data ? MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA : 0));
}

static int subscribe(struct mlx5dv_devx_event_channel *channel, struct mlx5dv_devx_obj *object,
                     uint16_t event, uint64_t cookie) {
    return mlx5dv_devx_subscribe_devx_event(channel, object, sizeof event, &event, cookie);
}

static struct event next_event(struct mlx5dv_devx_event_channel *channel, size_t length) {
    struct event event;
    CHECK_EQ(mlx5dv_devx_get_event(channel, (void *)&event, sizeof event), length);
    return event;
}

static void expect_event(struct mlx5dv_devx_event_channel *channel, uint64_t cookie, unsigned type,
                         struct object object) {
    struct event event = next_event(channel, sizeof event);
    CHECK_EQ(event.cookie, cookie);
    CHECK_EQ(get_bits(event.entry, EVENT_TYPE), type);
    CHECK_EQ(get_bits(event.entry, EVENT_NUMBER), object.number);
}

static void receive_one(struct end *sender, struct receiver *receiver) {
    receiver_post(receiver, 0, 0);
    send_empty_messages(sender, 1);
    receiver_poll(receiver);
}

SOLO(devx, events_reach_those_who_subscribed_to_them) {
    struct receiver *receiver = receiver_create(), *other = receiver_create();
    struct end *sender = receiver_connect(receiver);
    struct mlx5dv_devx_event_channel *channel = channel_create(false), *idle = channel_create(true);
    OK(subscribe(channel, receiver->cq.handle, COMPLETION, 1));
    OK(subscribe(channel, receiver->rmp.handle, SRQ_LIMIT, 2));
    OK(subscribe(channel, receiver->qp.handle, LAST_WQE, 3));
    OK(subscribe(idle, other->qp.handle, LAST_WQE, 4));
    CHECK_EQ(subscribe(channel, receiver->qp.handle, PAGE_FAULT, 0), EINVAL);
    CHECK_EQ(subscribe(channel, NULL, LAST_WQE, 0), EINVAL);

    receive_one(sender, receiver);
    receiver_arm(receiver);
    receive_one(sender, receiver);
    expect_event(channel, 1, COMPLETION, receiver->cq);
    modify(receiver->rmp,
           COMMAND(MODIFY_RMP, {QUEUE_STATE, 1}, {RMP_SETS_LIMIT, 1}, {WQ_LIMIT, 2}));
    receive_one(sender, receiver);
    expect_event(channel, 2, SRQ_LIMIT, receiver->rmp);

    /* What an object has raised outlives it. */
    modify(receiver->qp, command(TO_ERR_QP));
    wait_readable(channel->fd);
    OK(mlx5dv_devx_obj_destroy(receiver->qp.handle));
    struct event event;
    CHECK_ERRNO(mlx5dv_devx_get_event(channel, (void *)&event, sizeof event - 1) < 0, EINVAL);
    expect_event(channel, 3, LAST_WQE, receiver->qp);
    CHECK(!is_readable(channel->fd) && !is_readable(idle->fd));
    expect_no_async_event();
}

SOLO(devx, events_without_data_are_merged_and_an_eventfd_counts_them) {
    struct receiver *receiver = receiver_create();
    struct end *sender = receiver_connect(receiver);
    struct mlx5dv_devx_event_channel *merged = channel_create(true), *full = channel_create(false);
    int counter = SYS(eventfd(0, 0));
    OK(subscribe(merged, receiver->cq.handle, COMPLETION, 7));
    OK(mlx5dv_devx_subscribe_devx_event_fd(merged, counter, receiver->cq.handle, COMPLETION));
    OK(subscribe(full, receiver->cq.handle, COMPLETION, 8));
    CHECK_EQ(mlx5dv_devx_subscribe_devx_event_fd(merged, full->fd, NULL, PORT_CHANGE), EINVAL);
    CHECK_EQ(mlx5dv_devx_subscribe_devx_event_fd(merged, 999, NULL, PORT_CHANGE), EBADF);
    for (int round = 0; round < 3; round++) {
        receiver_arm(receiver);
        receive_one(sender, receiver);
        expect_event(full, 8, COMPLETION, receiver->cq);
    }
    eventfd_t count;
    OK(eventfd_read(counter, &count));
    CHECK_EQ(count, 3);
    CHECK_EQ(next_event(merged, sizeof(uint64_t)).cookie, 7);
    CHECK(!is_readable(merged->fd));

    /* Subscriptions end with their channel. */
    mlx5dv_devx_destroy_event_channel(merged);
    receiver_arm(receiver);
    query(receiver->cq, QUERY_CQ);
    receive_one(sender, receiver);
    expect_event(full, 8, COMPLETION, receiver->cq);
    CHECK(!is_readable(counter));
}

SOLO(devx, changes_of_a_port_are_events) {
    enum { DOWN = 1, ACTIVE = 4 };
    struct mlx5dv_devx_event_channel *channel = channel_create(false);
    OK(subscribe(channel, NULL, PORT_CHANGE, 5));
    OK(system("fauxband link down node1 && fauxband link up node1"));
    struct event event = next_event(channel, sizeof event);
    CHECK_EQ(get_bits(event.entry, EVENT_TYPE), PORT_CHANGE);
    CHECK_EQ(get_bits(event.entry, EVENT_SUBTYPE), DOWN);
    CHECK_EQ(get_bits(event.entry, EVENT_PORT), PORT);
    while (get_bits(event.entry, EVENT_SUBTYPE) != ACTIVE)
        event = next_event(channel, sizeof event);
}

SOLO(devx, queries_are_answered_later_in_order) {
    struct receiver *receiver = receiver_create();
    struct mlx5dv_devx_cmd_comp *answers = MADE(mlx5dv_devx_create_cmd_comp(adapter()->context));
    struct mailbox *box = COMMAND(QUERY_QP, {NUMBER, receiver->qp.number});
    struct mlx5dv_devx_obj *qp = receiver->qp.handle;
    OK(mlx5dv_devx_obj_query_async(qp, box->in, 16, MAILBOX_BYTES, 11, answers));
    OK(mlx5dv_devx_obj_query_async(qp, box->in, 16, 16, 12, answers));
    CHECK_EQ(mlx5dv_devx_obj_query_async(receiver->cq.handle, box->in, 16, 16, 0, answers), EINVAL);

    struct {
        uint64_t id;
        uint8_t out[MAILBOX_BYTES];
    } answer;
    wait_readable(answers->fd);
    CHECK_EQ(mlx5dv_devx_get_async_cmd_comp(answers, (void *)&answer, sizeof answer - 1), ENOSPC);
    OK(mlx5dv_devx_get_async_cmd_comp(answers, (void *)&answer, sizeof answer));
    CHECK_EQ(answer.id, 11);
    CHECK_EQ(OUT(&answer, QP_USER_INDEX), USER_INDEX);
    OK(mlx5dv_devx_get_async_cmd_comp(answers, (void *)&answer, sizeof answer));
    CHECK_EQ(answer.id, 12);
    CHECK_EQ(OUT(&answer, STATUS), BAD_OUTPUT_LENGTH);
    CHECK(!is_readable(answers->fd));

    /* A mebibyte may wait. */
    unsigned accepted = 0;
    while (accepted < 20 && !mlx5dv_devx_obj_query_async(qp, box->in, 16, 65000, 0, answers))
        accepted++;
    CHECK_EQ(accepted, 16);
}
