/* Single messages of every shape. */
#include "checker.h"

static const uint32_t small_sizes[] = {0,    1,    2,    7,    8,    9,    24,   25,  31,
                                       32,   33,   63,   64,   65,   255,  256,  257, 1023,
                                       4095, 4096, 4097, 8191, 8192, 8193, 40001};
static const uint32_t offsets[] = {0, 1, 7, 31, 33, 63, 64, 4095, 4096};

static struct transfer at_odd_offsets(uint32_t length) {
    struct transfer transfer = {.length = length};
    transfer.local_offset = offsets[random_below(COUNT(offsets))];
    transfer.remote_offset = offsets[random_below(COUNT(offsets))];
    return transfer;
}

static bool fits(const struct end *end, uint32_t length) {
    return end->options.type != IBV_QPT_UD || length <= 4096;
}

static void verify_small_sizes(struct end *end) {
    FOR_EACH(size, small_sizes) {
        if (fits(end, *size))
            verify_opcodes(end, at_odd_offsets(*size));
    }
    if (end->options.type == IBV_QPT_RC)
        verify_atomics(end, 0, 4088);
    end_destroy(end);
}

PAIR(data, rc_moves_odd_sizes) {
    verify_small_sizes(CONNECTED());
}

PAIR(data, uc_moves_odd_sizes) {
    NEEDS(UC);
    verify_small_sizes(CONNECTED(.type = IBV_QPT_UC));
}

PAIR(data, ud_moves_odd_sizes) {
    NEEDS(UD);
    verify_small_sizes(CONNECTED(.type = IBV_QPT_UD));
}

PAIR(data, builders_move_odd_sizes) {
    FOR_EACH_TYPE(type, IBV_QPT_UD) {
        verify_small_sizes(CONNECTED(.type = type, .builders = true));
    }
}

PAIR(data, global_routes_move_odd_sizes) {
    FOR_EACH_TYPE(type, IBV_QPT_UD) {
        verify_small_sizes(CONNECTED(.type = type, .global = true));
    }
}

PAIR(data, srq_receives_odd_sizes) {
    verify_small_sizes(CONNECTED(.srq = srq_create(4, 1)));
    if (has(UD))
        verify_small_sizes(CONNECTED(.type = IBV_QPT_UD, .srq = srq_create(4, 1)));
}

/* Small payloads may travel in the completion; signalling all extends that to reads. */
PAIR(data, both_cqe_sizes_carry_odd_sizes) {
    NEEDS(CONNECTX);
    for (uint32_t bytes = 64; bytes <= 128; bytes *= 2) {
        verify_small_sizes(CONNECTED(.cqe_bytes = bytes, .signal_all = true));
        verify_small_sizes(CONNECTED(.cqe_bytes = bytes, .type = IBV_QPT_UD));
    }
}

SOLO(data, loopback_moves_odd_sizes) {
    FOR_EACH_TYPE(type, IBV_QPT_UD) {
        verify_small_sizes(LOOPBACK(.type = type));
    }
}

SOLO(data, qp_connected_to_itself_moves_odd_sizes) {
    FOR_EACH_TYPE(type, IBV_QPT_UD) {
        verify_small_sizes(CONNECTED(.type = type));
    }
}

PAIR(data, both_directions_work) {
    FOR_EACH_TYPE(type, IBV_QPT_UD) {
        struct end *end = CONNECTED(.type = type);
        verify_both_ways(end);
    }
}

PAIR(data, messages_of_megabytes_arrive_whole) {
    static const uint32_t sizes[] = {MIB - 1, MIB, MIB + 1, 2 * MIB, 5 * MIB + 4099};
    struct end *reliable = CONNECTED(.bytes = 6 * MIB, .pieces = 5);
    struct end *unreliable = has(UC) ? CONNECTED(.bytes = 6 * MIB, .type = IBV_QPT_UC) : NULL;
    FOR_EACH(size, sizes) {
        verify_opcodes(reliable, at_odd_offsets(*size));
        if (unreliable)
            verify_opcodes(unreliable, at_odd_offsets(*size));
    }
    verify_opcodes(reliable,
                   (struct transfer){.length = 5 * MIB, .local_pieces = 5, .remote_pieces = 4});
}

PAIR(data, every_path_mtu_splits_messages) {
    for (enum ibv_mtu mtu = IBV_MTU_256; mtu <= IBV_MTU_4096; mtu++) {
        uint32_t bytes = 128u << mtu;
        const uint32_t sizes[] = {bytes - 1, bytes, bytes + 1, 3 * bytes, MIB + bytes + 1};
        struct end *end = UNCONNECTED(.bytes = MIB + 16 * KIB);
        end->attr.path_mtu = mtu;
        end_connect(end);
        FOR_EACH(size, sizes) {
            verify_opcodes(end, at_odd_offsets(*size));
        }
    }
}

PAIR(data, transfers_reach_both_edges_of_a_region) {
    struct end *end = CONNECTED(.bytes = 5003);
    verify_opcodes(end, (struct transfer){.length = 5003});
    verify_opcodes(end,
                   (struct transfer){.length = 1, .local_offset = 5002, .remote_offset = 5002});
}

static void verify_scatter_gather(struct options options) {
    static const uint32_t sizes[] = {5, 31, 64, 1000, 4096, 50001};
    int theirs = adapter()->limits.max_sge;
    trade(&theirs, sizeof theirs);
    int most = options.pieces = MIN(adapter()->limits.max_sge, theirs);
    const int counts[] = {2, 3, 4, most / 2, most};
    CHECK_LE(most, adapter()->limits.max_sge_rd);
    struct end *end = end_connect(end_create(options));
    FOR_EACH(size, sizes) {
        for (size_t i = 0; i < COUNT(counts) && fits(end, *size); i++) {
            struct transfer transfer = at_odd_offsets(*size);
            transfer.local_pieces = counts[i];
            transfer.remote_pieces = counts[(i + 1) % COUNT(counts)];
            verify_opcodes(end, transfer);
        }
    }
}

PAIR(data, scatter_gather_uses_up_to_max_sge) {
    FOR_EACH_TYPE(type, IBV_QPT_UD) {
        verify_scatter_gather((struct options){.type = type});
    }
    verify_scatter_gather((struct options){.builders = true, .signal_all = true});
    verify_scatter_gather((struct options){.srq = srq_create(4, adapter()->limits.max_sge)});
}

static void verify_inline_sizes(struct end *end) {
    const uint32_t sizes[] = {0, 1, 12, 13, 28, 29, 44, 45, 93, 200, end->cap.max_inline_data};
    FOR_EACH(size, sizes) {
        struct transfer transfer = at_odd_offsets(*size);
        transfer.flags = IBV_SEND_INLINE;
        transfer.local_pieces = 1 + random_below(3);
        verify_opcodes(end, transfer);
    }
}

PAIR(data, inline_data_needs_no_key) {
    FOR_EACH_TYPE(type, IBV_QPT_UD) {
        for (int builders = 0; builders < 2; builders++)
            verify_inline_sizes(
                CONNECTED(.type = type, .builders = builders, .inline_bytes = 256, .pieces = 3));
    }
}

PAIR(data, inline_source_may_be_reused_at_once) {
    NEEDS(LONG_INLINE);
    struct end *end = CONNECTED(.inline_bytes = 128);
    INITIATOR {
        fill_pattern(end->local.bytes, 100, 1);
        POST(end, .opcode = IBV_WR_SEND, .length = 100, .flags = IBV_SEND_INLINE);
        fill_pattern(end->local.bytes, 100, 2);
    }
    TARGET {
        post_receive(end, 0, 0, 100);
        expect_received(end, 0, IBV_WC_SUCCESS);
        take_pattern(end->exposed.bytes, 100, 1);
    }
}

PAIR(data, short_send_leaves_the_rest_of_the_receive_alone) {
    struct end *end = CONNECTED();
    FOR_EACH(size, small_sizes) {
        TARGET {
            post_receive(end, 0, 5, 60000);
        }
        INITIATOR {
            fill_pattern(end->local.bytes, *size, *size);
            PERFORM(end, .opcode = IBV_WR_SEND, .length = *size);
        }
        TARGET {
            CHECK_EQ(expect_received(end, 0, IBV_WC_SUCCESS).byte_len, *size);
            take_pattern(end->exposed.bytes + 5, *size, *size);
            expect_clean(&end->exposed);
        }
    }
}

PAIR(data, empty_write_and_read_need_no_key) {
    struct end *end = CONNECTED();
    verify_opcodes(end, (struct transfer){.through = &(struct region){0}});
}

PAIR(data, ud_grh_names_both_ends_and_leads_back) {
    NEEDS(UD);
    enum { FLOW_LABEL = 0xabcde, TRAFFIC_CLASS = 0x28, SERVICE_LEVEL = 3, NEXT_IS_BTH = 0x1b };
    struct end *end = UNCONNECTED(.type = IBV_QPT_UD, .global = true);
    end->attr.ah_attr.sl = SERVICE_LEVEL;
    end->attr.ah_attr.grh.flow_label = FLOW_LABEL;
    end->attr.ah_attr.grh.traffic_class = TRAFFIC_CLASS;
    end_connect(end);
    TARGET {
        post_receive(end, 0, 0, 200);
    }
    INITIATOR {
        PERFORM(end, .opcode = IBV_WR_SEND, .length = 100);
    }
    TARGET {
        struct ibv_wc wc = expect_received(end, 0, IBV_WC_SUCCESS);
        struct ibv_grh *grh = (struct ibv_grh *)end->exposed.bytes;
        /* On RoCE it is the kind of header, which is 0 for a GRH. */
        CHECK_EQ(wc.sl, has(INFINIBAND) ? SERVICE_LEVEL : 0);
        CHECK_EQ(be32toh(grh->version_tclass_flow), 6 << 28 | TRAFFIC_CLASS << 20 | FLOW_LABEL);
        CHECK_EQ(grh->next_hdr, NEXT_IS_BTH);
        CHECK(memcmp(&grh->sgid, &end->peer.gid, sizeof grh->sgid) == 0);
        CHECK(memcmp(&grh->dgid, &adapter()->gid, sizeof grh->dgid) == 0);
        OK(ibv_destroy_ah(end->ah));
        end->ah = MADE(ibv_create_ah_from_wc(end->pd, &wc, grh, PORT));
        wipe(end->exposed.bytes, GRH_BYTES);
    }
    swap_roles();
    verify_traffic(end);
}

PAIR(data, last_byte_of_a_write_lands_last) {
    static const uint32_t sizes[] = {2, 64, 100, 4097, 65536, 2 * MIB + 1};
    struct end *end = CONNECTED(.bytes = 2 * MIB + 4 * KIB);
    for (int round = 0; round < 120; round++) {
        uint32_t length = sizes[round % COUNT(sizes)], offset = random_below(64);
        uint32_t tail = length < 256 ? length : 256;
        uint64_t key = random_key();
        uint8_t *bytes = end->exposed.bytes + offset;
        note("write of %u bytes at offset %u", length, offset);
        fill_pattern(end->local.bytes, length, key);
        rendezvous();
        if (plays(ROLE_INITIATOR)) {
            PERFORM(end, .length = length, .remote_offset = offset);
            continue;
        }
        WAIT_SPINNING(has_landed(bytes + length - 1), 2 * MILLISECOND);
        /* Look first where a copy that is still running would not have got to. */
        CHECK(has_landed(bytes) && has_landed(bytes + length - 2));
        take_pattern_from(bytes + length - tail, tail, key, length - tail);
        take_pattern(bytes, length - tail, key);
    }
    rendezvous();
    expect_clean(&end->exposed);
}
