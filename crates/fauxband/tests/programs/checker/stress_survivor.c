/* Outlives every worker. Accounts for each receive, and keeps requests going to each worker. */
#include "checker.h"
#include "stress.h"

enum { RECEIVES = 63, STRIDE = LONGEST_MESSAGE + 64 };

/* A ring of receive buffers, with guard bytes between them. */
struct inbox {
    struct end *end;
    bool posted[RECEIVES];
};

static struct board *board;
static struct inbox messages, datagrams;
static struct guest {
    struct end *end;
    uint64_t received;
    struct probe probe;
    bool probing, failed;
} guests[WORKERS];

static void offer(struct inbox *inbox, uint64_t id) {
    inbox->posted[id] = true;
    post_receive(inbox->end, id, id * STRIDE, LONGEST_MESSAGE);
}

static void inbox_open(struct inbox *inbox, struct end *end) {
    inbox->end = end_connect(end);
    for (int id = 0; id < RECEIVES; id++)
        offer(inbox, id);
}

static uint8_t *claim(struct inbox *inbox, uint64_t id) {
    REQUIRE(id < RECEIVES && inbox->posted[id], "receive %llu completed twice",
            (unsigned long long)id);
    inbox->posted[id] = false;
    return inbox->end->exposed.bytes + id * STRIDE;
}

static struct header take_message(uint8_t *start, size_t length) {
    struct header header;
    memcpy(&header, start, sizeof header);
    CHECK_EQ(length, sizeof header + header.length);
    CHECK(header.seat < WORKERS);
    take_pattern(start + sizeof header, header.length, header.key);
    return header;
}

static void account_for_message(const struct ibv_wc *wc, uint8_t *bytes) {
    unsigned index = 0;
    while (index < WORKERS && !(guests[index].end && guests[index].end->qp->qp_num == wc->qp_num))
        index++;
    REQUIRE(index < WORKERS, "a completion names QP %#x, which no worker has", wc->qp_num);
    /* A message that its sender's death cut short. */
    if (wc->status == IBV_WC_WR_FLUSH_ERR && board->seats[index].doomed)
        return;
    check_status(wc, IBV_WC_SUCCESS);
    struct header header = take_message(bytes, wc->byte_len);
    CHECK_EQ(header.seat, index);
    CHECK_EQ(header.sequence, guests[index].received++);
    board->messages_received++;
}

static void account_for_datagram(const struct ibv_wc *wc, uint8_t *bytes) {
    check_status(wc, IBV_WC_SUCCESS);
    take_message(bytes + GRH_BYTES, wc->byte_len - GRH_BYTES);
    board->datagrams_received++;
}

/* Takes every completion that was there at the call, and returns whether there was one. */
static bool drain(struct inbox *inbox, void account(const struct ibv_wc *, uint8_t *)) {
    struct ibv_wc wc;
    int taken = 0;
    for (; taken < RECEIVES && poll_one(inbox->end->recv_cq, &wc); taken++) {
        uint8_t *bytes = claim(inbox, wc.wr_id);
        account(&wc, bytes);
        wipe(bytes, LONGEST_MESSAGE);
        expect_untouched(bytes + LONGEST_MESSAGE, STRIDE - LONGEST_MESSAGE);
        offer(inbox, wc.wr_id);
    }
    return taken > 0;
}

static void admit(struct seat *seat, struct guest *guest) {
    guest->end = UNCONNECTED(.bytes = PROBE_BYTES, .srq = messages.end->options.srq,
                             .recv_cq = messages.end->recv_cq);
    end_aim(guest->end, seat->worker);
    end_raise(guest->end, IBV_QPS_RTS);
    seat->survivor = end_address(guest->end);
    /* The worker may have been declared dead meanwhile. */
    atomic_compare_exchange_strong(&seat->state, &(enum seat_state){SEAT_OFFERED}, SEAT_ACCEPTED);
}

static void keep_probing(struct seat *seat, struct guest *guest) {
    struct ibv_wc wc;
    if (!guest->probing) {
        guest->probe = probe_start(guest->end);
        guest->probing = true;
    } else if (!guest->failed && poll_one(guest->end->send_cq, &wc)) {
        guest->failed = seat->doomed && wc.status == IBV_WC_RETRY_EXC_ERR;
        if (guest->failed)
            return;
        check_status(&wc, IBV_WC_SUCCESS);
        probe_check(guest->end, guest->probe);
        guest->probing = false;
        seat->probes++;
    }
}

static void clear_seat(struct seat *seat, struct guest *guest) {
    if (guest->end) {
        end_move(guest->end, IBV_QPS_ERR);
        expect_async_event(IBV_EVENT_QP_LAST_WQE_REACHED, guest->end->qp);
        drain(&messages, account_for_message);
        CHECK_LE(seat->acknowledged, guest->received);
        CHECK_LE(guest->received, seat->posted);
        expect_margins_intact(&guest->end->exposed);
        expect_margins_intact(&guest->end->local);
        end_destroy(guest->end);
    }
    *guest = (struct guest){0};
    seat->posted = seat->acknowledged = 0;
    seat->doomed = false;
    seat->state = SEAT_EMPTY;
}

static void serve(struct seat *seat, struct guest *guest) {
    enum seat_state state = seat->state;
    if (state == SEAT_OFFERED)
        admit(seat, guest);
    else if (state == SEAT_RUNNING)
        keep_probing(seat, guest);
    else if (state == SEAT_DEAD)
        clear_seat(seat, guest);
}

/* If a dying worker lost a receive, a send here finds none and never completes. */
static void expect_every_receive_still_posted(void) {
    note("using up the SRQ, which must still hold all %d receives", RECEIVES);
    for (int i = 0; i < RECEIVES; i++) {
        struct ibv_wc wc;
        send_empty_messages(messages.end, 1);
        WAIT_UNTIL(poll_one(messages.end->recv_cq, &wc));
        check_status(&wc, IBV_WC_SUCCESS);
        claim(&messages, wc.wr_id);
    }
}

ROUTINE(stress, survivor) {
    board = board_map(inherited_descriptor());
    inbox_open(&messages, UNCONNECTED(.bytes = RECEIVES * STRIDE, .srq = srq_create(RECEIVES, 1)));
    inbox_open(&datagrams, UNCONNECTED(.bytes = RECEIVES * STRIDE, .type = IBV_QPT_UD));
    struct buffer counter = buffer_create(adapter()->pd, 8);
    put_word(counter.bytes, 0);
    board->counter = buffer_region(&counter);
    board->datagrams = end_address(datagrams.end);

    while (!board->finished) {
        for (int i = 0; i < WORKERS; i++)
            serve(&board->seats[i], &guests[i]);
        drain(&datagrams, account_for_datagram);
        if (!drain(&messages, account_for_message))
            sleep_for(20 * MICROSECOND);
    }

    expect_every_receive_still_posted();
    uint64_t additions = take_word(counter.bytes);
    CHECK_LE(board->additions_done, additions);
    CHECK_LE(additions, board->additions_posted);
    CHECK(board->datagrams_received > 0);
    expect_clean(&counter);
    expect_margins_intact(&messages.end->exposed);
    expect_margins_intact(&datagrams.end->exposed);
    expect_no_async_event();
}
