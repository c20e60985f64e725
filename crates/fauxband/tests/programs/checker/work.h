/* Posting work, by whichever interface the end was made for. */
#pragma once

/* Unless told otherwise: a signalled write, from the end's `local` to its peer's `exposed`. */
struct work {
    enum ibv_wr_opcode opcode;
    uint64_t id;
    unsigned flags;
    bool unsignalled;
    uint32_t length;
    size_t local_offset;
    struct ibv_sge *pieces; /* instead of length and local_offset */
    int piece_count;
    size_t remote_offset;
    const struct region *remote;
    uint32_t immediate; /* or the key to invalidate, or a window's new key */
    uint64_t compare_add, swap;
    struct ibv_mw *window;
    struct ibv_mw_bind_info binding;
};

#define POST(end, ...) post_list(end, &(struct work){__VA_ARGS__}, 1)
/* Posts, and waits for success. */
#define PERFORM(end, ...) perform(end, (struct work){__VA_ARGS__})

/* One doorbell for the whole list. */
void post_list(struct end *end, const struct work *list, size_t count);
struct ibv_wc perform(struct end *end, struct work work);

/* To the end's SRQ, if it has one. */
void post_receive_pieces(struct end *end, uint64_t id, struct ibv_sge *pieces, int count);
void post_receive(struct end *end, uint64_t id, size_t offset, uint32_t length);
/* For messages that carry no data; the ids count up from `first_id`. */
void post_empty_receives(struct end *end, uint64_t first_id, unsigned count);
void send_empty_messages(struct end *end, unsigned count);

/* Binds a window of either type to part of `exposed`. */
struct region bind_window(struct end *end, struct ibv_mw *window, size_t offset, size_t length,
                          unsigned access);

bool is_atomic(enum ibv_wr_opcode opcode);
bool is_send(enum ibv_wr_opcode opcode);
bool has_immediate(enum ibv_wr_opcode opcode);
const char *opcode_name(enum ibv_wr_opcode opcode);
