#include "checker.h"

enum { MOST_PIECES = 64, GAP = 3, SEND_ID = 0x5e4d, RECEIVE_ID = 0x4ec5 };

/* Where the bytes of a message lie in a buffer. */
struct layout {
    struct buffer *buffer;
    int count;
    size_t offsets[MOST_PIECES];
    struct ibv_sge pieces[MOST_PIECES];
};

static struct layout lay_out(struct buffer *buffer, size_t offset, uint32_t length, int count) {
    struct layout layout = {.buffer = buffer, .count = count ?: 1};
    CHECK_LE(layout.count, MOST_PIECES);
    for (int i = 0; i < layout.count; i++) {
        int left = layout.count - i;
        uint32_t share = left == 1 ? length : random_below(2 * (length / left) + 1);
        layout.offsets[i] = offset;
        layout.pieces[i] = buffer_piece(buffer, offset, share);
        offset += share + GAP;
        length -= share;
    }
    return layout;
}

/* Applies `action` to each piece, leaving out the first `skip` bytes of the layout. */
static void visit(const struct layout *layout, size_t skip, uint64_t key,
                  void action(uint8_t *, size_t, uint64_t, size_t)) {
    size_t position = 0;
    for (int i = 0; i < layout->count; i++) {
        uint8_t *bytes = layout->buffer->bytes + layout->offsets[i];
        size_t length = layout->pieces[i].length, skipped = skip < length ? skip : length;
        wipe(bytes, skipped);
        action(bytes + skipped, length - skipped, key, position);
        skip -= skipped;
        position += length - skipped;
    }
}

static void check_receive(struct end *end, const struct transfer *transfer, uint32_t immediate) {
    struct ibv_wc wc = expect_received(end, RECEIVE_ID, IBV_WC_SUCCESS);
    bool datagram = end->options.type == IBV_QPT_UD;
    CHECK_EQ(wc.opcode, is_send(transfer->opcode) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
    CHECK_EQ(wc.byte_len, transfer->length + (datagram ? GRH_BYTES : 0));
    CHECK_EQ(!!(wc.wc_flags & IBV_WC_WITH_IMM), has_immediate(transfer->opcode));
    CHECK_EQ(!!(wc.wc_flags & IBV_WC_WITH_INV), transfer->opcode == IBV_WR_SEND_WITH_INV);
    if (wc.wc_flags & IBV_WC_WITH_IMM)
        CHECK_EQ(be32toh(wc.imm_data), immediate);
    if (wc.wc_flags & IBV_WC_WITH_INV)
        CHECK_EQ(wc.invalidated_rkey, immediate);
    /* The libhns of rdma-core 44 leaves these out with an SRQ. */
    if (datagram && (!end->options.srq || has(CONNECTX) || has(LONG_INLINE))) {
        CHECK_EQ(!!(wc.wc_flags & IBV_WC_GRH), end->options.global);
        CHECK_EQ(wc.src_qp, end->peer.qpn);
        CHECK_EQ(wc.slid, end->peer.lid);
    }
}

void verify_transfer(struct end *end, struct transfer transfer) {
    if (transfer.flags & IBV_SEND_INLINE && !has(LONG_INLINE))
        transfer.length %= end->cap.max_inline_data + 1;
    note("%s of %u bytes on QP type %d, offsets %zu and %zu, pieces %d and %d, flags %#x",
         opcode_name(transfer.opcode), transfer.length, end->options.type, transfer.local_offset,
         transfer.remote_offset, transfer.local_pieces, transfer.remote_pieces, transfer.flags);
    struct end *target = end->target;
    bool reads = transfer.opcode == IBV_WR_RDMA_READ, sends = is_send(transfer.opcode);
    bool consumes_receive = sends || has_immediate(transfer.opcode);
    size_t header = end->options.type == IBV_QPT_UD ? GRH_BYTES : 0;
    uint64_t key = random_key();
    uint32_t immediate = transfer.invalidate ?: key >> 16;
    struct layout local =
        lay_out(&end->local, transfer.local_offset, transfer.length, transfer.local_pieces);
    struct layout remote = lay_out(&target->exposed, transfer.remote_offset,
                                   header + transfer.length, sends ? transfer.remote_pieces : 1);
    /* Inline data is copied by the provider, so its key must not matter. */
    for (int i = 0; transfer.flags & IBV_SEND_INLINE && i < local.count; i++)
        local.pieces[i].lkey = 0;

    if (plays(ROLE_TARGET)) {
        if (reads)
            visit(&remote, 0, key, fill_pattern_from);
        if (consumes_receive)
            post_receive_pieces(target, RECEIVE_ID, remote.pieces, sends ? remote.count : 0);
    }
    rendezvous();
    if (plays(ROLE_INITIATOR)) {
        if (!reads)
            visit(&local, 0, key, fill_pattern_from);
        struct ibv_wc wc = PERFORM(
            end, .opcode = transfer.opcode, .id = SEND_ID, .flags = transfer.flags,
            .pieces = local.pieces, .piece_count = local.count, .remote = transfer.through,
            .remote_offset = transfer.through ? 0 : transfer.remote_offset, .immediate = immediate);
        if (reads)
            CHECK_EQ(wc.byte_len, transfer.length);
        visit(&local, 0, key, take_pattern_from);
        expect_clean(&end->local);
        expect_empty(end->send_cq);
    }
    rendezvous();
    if (plays(ROLE_TARGET)) {
        /* Without acknowledgements, the initiator's completion says nothing about arrival. */
        if (consumes_receive)
            check_receive(target, &transfer, immediate);
        else if (end->options.type == IBV_QPT_UC && transfer.length)
            WAIT_UNTIL(has_landed(remote.buffer->bytes + remote.offsets[0] + transfer.length - 1));
        visit(&remote, header, key, take_pattern_from);
        expect_clean(&target->exposed);
        expect_empty(target->recv_cq);
    }
}

void verify_opcodes(struct end *end, struct transfer transfer) {
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
                                                 IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
                                                 IBV_WR_RDMA_READ};
    bool can_read = end->options.type == IBV_QPT_RC && !(transfer.flags & IBV_SEND_INLINE);
    FOR_EACH(opcode, opcodes) {
        transfer.opcode = *opcode;
        if (*opcode == IBV_WR_RDMA_READ ? can_read
                                        : is_send(*opcode) || end->options.type != IBV_QPT_UD)
            verify_transfer(end, transfer);
    }
}

static void verify_atomic(struct end *end, struct work work, uint64_t before, uint64_t after) {
    note("%s at offsets %zu and %zu", opcode_name(work.opcode), work.local_offset,
         work.remote_offset);
    uint8_t *word = end->target->exposed.bytes + work.remote_offset;
    TARGET {
        put_word(word, before);
    }
    INITIATOR {
        perform(end, work);
        CHECK_EQ(take_word(end->local.bytes + work.local_offset), before);
        expect_clean(&end->local);
    }
    TARGET {
        CHECK_EQ(take_word(word), after);
        expect_clean(&end->target->exposed);
    }
}

void verify_atomics(struct end *end, size_t local_offset, size_t remote_offset) {
    uint64_t value = random_key(), operand = random_key();
    struct work work = {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                        .local_offset = local_offset,
                        .remote_offset = remote_offset,
                        .compare_add = operand,
                        .swap = value};
    verify_atomic(end, work, value, value + operand);
    verify_atomic(end, work, -operand, 0);
    work.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
    verify_atomic(end, work, operand, value);
    uint64_t nearly = operand ^ UINT64_C(1) << random_below(64);
    verify_atomic(end, work, nearly, nearly);
}

void verify_traffic(struct end *end) {
    verify_opcodes(end, (struct transfer){.length = 13, .local_offset = 1, .remote_offset = 2});
    verify_opcodes(end, (struct transfer){.length = end->options.type == IBV_QPT_UD ? 3001 : 9001});
    if (end->options.type == IBV_QPT_RC)
        verify_atomics(end, 8, 16);
}

void verify_both_ways(struct end *end) {
    for (int turn = 0; turn < 2; turn++) {
        verify_traffic(end);
        swap_roles();
    }
    rendezvous();
}

void verify_failure(struct end *end, struct work work, enum ibv_wc_status status) {
    note("%s of %u bytes on QP type %d, which must fail", opcode_name(work.opcode),
         work.pieces ? work.pieces->length : work.length, end->options.type);
    bool has_source = work.opcode != IBV_WR_RDMA_READ && !is_atomic(work.opcode);
    /* The source must differ from GUARD, or bytes that wrongly land would not show. */
    size_t source_length = has_source ? end->local.length : 0;
    uint64_t key = random_key();
    rendezvous();
    if (plays(ROLE_INITIATOR)) {
        fill_pattern(end->local.bytes, source_length, key);
        post_list(end, &work, 1);
        expect_sent(end, work.id, status);
        bool keeps_receiving = end->options.type != IBV_QPT_RC && has(CONNECTX);
        expect_state(end, keeps_receiving ? IBV_QPS_SQE : IBV_QPS_ERR);
        take_pattern(end->local.bytes, source_length, key);
        expect_clean(&end->local);
        if (!plays(ROLE_TARGET))
            expect_no_async_event();
    }
    rendezvous();
}

void verify_refusal(struct end *end, struct work work, enum ibv_wc_status status) {
    verify_failure(end, work, status);
    if (plays(ROLE_TARGET)) {
        bool access = status == IBV_WC_REM_ACCESS_ERR;
        expect_async_event(access ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR,
                           end->target->qp);
        expect_state(end->target, IBV_QPS_ERR);
        expect_clean(&end->target->exposed);
    }
    expect_no_async_event();
}

void verify_target_unaffected(struct end *end) {
    TARGET {
        expect_state(end->target, IBV_QPS_RTS);
        expect_empty(end->target->recv_cq);
        expect_clean(&end->target->exposed);
        expect_no_async_event();
    }
}

void write_until_failure(struct end *end, enum ibv_wc_status status) {
    struct ibv_wc wc;
    fill_pattern(end->local.bytes, end->local.length, 1);
    do {
        POST(end, .length = end->local.length);
        WAIT_UNTIL(poll_one(end->send_cq, &wc));
    } while (wc.status == IBV_WC_SUCCESS);
    check_status(&wc, status);
}
