/*
 * The stress test. A supervisor, which uses no verbs, kills and stops workers. Each worker has a
 * connection to one long-lived survivor. They coordinate through a board in shared memory.
 */
#pragma once

enum { WORKERS = 4, LONGEST_MESSAGE = 9000, PROBE_BYTES = 128 * 1024 };

/* A seat goes through these in order, but becomes DEAD from any of them. */
enum seat_state {
    SEAT_EMPTY,    /* by the survivor, once it has cleared up */
    SEAT_OFFERED,  /* by the worker */
    SEAT_ACCEPTED, /* by the survivor */
    SEAT_RUNNING,  /* by the worker */
    SEAT_DEAD,     /* by the supervisor */
};

struct seat {
    _Atomic enum seat_state state;
    /* Set before the kill: from then on the survivor's requests may fail. */
    atomic_bool doomed;
    struct address worker, survivor;
    /* Of the present worker's sends. */
    _Atomic uint64_t posted, acknowledged;
    /* Of all the workers that had this seat. */
    _Atomic uint64_t laps, probes;
};

struct board {
    struct seat seats[WORKERS];
    /* Written by the survivor before it accepts anyone. */
    struct address datagrams;
    struct region counter;
    _Atomic uint64_t additions_posted, additions_done;
    _Atomic uint64_t messages_received, datagrams_received;
    atomic_bool finished;
};

/* Leads each message; the pattern of `key` follows. */
struct header {
    uint64_t key, sequence;
    uint32_t seat, length;
};

/* A write, and a read of the same bytes. */
struct probe {
    uint64_t key;
    uint32_t length;
};

struct board *board_map(int descriptor);
struct probe probe_start(struct end *end);
void probe_check(struct end *end, struct probe probe);
