/* Whole operations, checked on both sides. Both processes call these, outside any step. */
#pragma once

struct transfer {
    enum ibv_wr_opcode opcode;
    uint32_t length;
    size_t local_offset, remote_offset;
    /* Scatter/gather entries, with gaps between them; only a send has several remote ones. */
    int local_pieces, remote_pieces;
    unsigned flags;
    /* Another way to the byte at `remote_offset` of `exposed`, such as a window. */
    const struct region *through;
    uint32_t invalidate;
};

#define TRANSFER(end, ...) verify_transfer(end, (struct transfer){__VA_ARGS__})

/* A send, write or read: checks completions and data, and that no other byte changed. */
void verify_transfer(struct end *end, struct transfer transfer);
/* The same for each of those opcodes that the QP's type and the flags allow. */
void verify_opcodes(struct end *end, struct transfer transfer);
void verify_atomics(struct end *end, size_t local_offset, size_t remote_offset);
/* Every operation that the QP's type has, small and large: the end works. */
void verify_traffic(struct end *end);
void verify_both_ways(struct end *end);

/* The work fails with `status`, and the initiator's QP stops; no byte changes there. */
void verify_failure(struct end *end, struct work work, enum ibv_wc_status status);
/* So, because the responder refused it: that QP fails too and says why, and no byte changes. */
void verify_refusal(struct end *end, struct work work, enum ibv_wc_status status);
/* The target noticed nothing. */
void verify_target_unaffected(struct end *end);

/* Writes the whole local buffer again and again, until a write ends with `status`. */
void write_until_failure(struct end *end, enum ibv_wc_status status);
