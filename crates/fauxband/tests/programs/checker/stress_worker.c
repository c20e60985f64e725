/* Runs laps of self-checking traffic until it is killed. */
#include "checker.h"
#include "stress.h"

enum { READ_BACK = PROBE_BYTES / 2 };

struct probe probe_start(struct end *end) {
    struct probe probe = {.key = random_key()};
    probe.length = 1 + random_below(random_below(2) ? 100 : READ_BACK);
    size_t offset = random_below(PROBE_BYTES - probe.length + 1);
    fill_pattern(end->local.bytes, probe.length, probe.key);
    const struct work list[] = {
        {.length = probe.length, .remote_offset = offset, .unsignalled = true},
        {.opcode = IBV_WR_RDMA_READ,
         .length = probe.length,
         .remote_offset = offset,
         .local_offset = READ_BACK},
    };
    post_list(end, list, COUNT(list));
    return probe;
}

void probe_check(struct end *end, struct probe probe) {
    take_pattern(end->local.bytes, probe.length, probe.key);
    take_pattern(end->local.bytes + READ_BACK, probe.length, probe.key);
    expect_clean(&end->local);
    expect_margins_intact(&end->exposed);
}

static void await_success(struct end *end) {
    if (end->channel) {
        struct ibv_wc wc = sleep_until_completion(end->send_cq);
        check_status(&wc, IBV_WC_SUCCESS);
    } else {
        expect_sent(end, 0, IBV_WC_SUCCESS);
    }
}

static void send_message(struct end *end, unsigned seat, uint64_t sequence, uint32_t longest) {
    struct header header = {.key = random_key(), .sequence = sequence, .seat = seat};
    header.length = random_below(random_below(2) ? 50 : longest - sizeof header);
    memcpy(end->local.bytes, &header, sizeof header);
    fill_pattern(end->local.bytes + sizeof header, header.length, header.key);
    POST(end, .opcode = IBV_WR_SEND, .length = sizeof header + header.length);
    await_success(end);
    wipe(end->local.bytes, sizeof header + header.length);
}

static void add_one(struct end *end, struct board *board) {
    uint64_t done_before = board->additions_done;
    board->additions_posted++;
    POST(end, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1, .remote = &board->counter);
    await_success(end);
    uint64_t old = take_word(end->local.bytes);
    CHECK_LE(done_before, old);
    CHECK_LE(old + 1, board->additions_posted);
    board->additions_done++;
}

ROUTINE(stress, worker) {
    struct board *board = board_map(inherited_descriptor());
    unsigned index = run_seed() % WORKERS;
    struct seat *seat = &board->seats[index];
    bool by_events = index >= WORKERS / 2;
    struct end *end =
        UNCONNECTED(.bytes = PROBE_BYTES, .channel = by_events, .builders = random_below(2));
    struct end *datagrams = UNCONNECTED(.type = IBV_QPT_UD, .channel = by_events);
    seat->worker = end_address(end);
    seat->state = SEAT_OFFERED;
    WAIT_UNTIL(seat->state == SEAT_ACCEPTED);
    end_aim(end, seat->survivor);
    end_aim(datagrams, board->datagrams);
    end_raise(end, IBV_QPS_RTS);
    end_raise(datagrams, IBV_QPS_RTS);
    seat->state = SEAT_RUNNING;

    for (;; seat->laps++) {
        send_message(end, index, seat->posted++, LONGEST_MESSAGE);
        seat->acknowledged++;
        struct probe probe = probe_start(end);
        await_success(end);
        probe_check(end, probe);
        add_one(end, board);
        send_message(datagrams, index, 0, 4096);
        /* Five busy processes would leave the supervisor waiting for whole time slices. */
        if (random_below(4) == 0)
            sleep_for(50 * MICROSECOND);
    }
}
