/* Indirect keys, configured by work requests, and messages that travel in their completions. */
#include "checker.h"

enum { RIGHTS = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS, ENTRIES = 8 };

/* A connected end with a QP that only mlx5dv can make. */
static struct end *direct_end(struct options options, uint32_t flags) {
    struct end *end = end_create(options);
    end_destroy_qp(end);
    struct ibv_qp_init_attr_ex init = {
        .send_cq = end->send_cq,
        .recv_cq = end->recv_cq,
        .cap = {16, 16, 2, 2, 256},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = end->pd,
    };
    struct mlx5dv_qp_init_attr own = {
        .comp_mask =
            MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS | MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
        .send_ops_flags = MLX5DV_QP_EX_WITH_MR_LIST | MLX5DV_QP_EX_WITH_MR_INTERLEAVED,
        .create_flags = flags,
    };
    end->qp = MADE(mlx5dv_create_qp(end->pd->context, &init, &own));
    return end_connect(end);
}

static struct mlx5dv_mkey *new_key(struct ibv_pd *pd) {
    struct mlx5dv_mkey_init_attr init = {pd, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, ENTRIES};
    return MADE(mlx5dv_create_mkey(&init));
}

static struct mlx5dv_qp_ex *begin(struct end *end) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
    ibv_wr_start(qp);
    qp->wr_id = 0;
    qp->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
    return mlx5dv_qp_ex_from_ibv_qp_ex(qp);
}

static void finish(struct end *end, enum ibv_wc_status status) {
    OK(ibv_wr_complete(ibv_qp_to_qp_ex(end->qp)));
    expect_sent(end, 0, status);
}

static struct mlx5dv_mkey *list_key(struct end *end, unsigned access, struct ibv_sge *list,
                                    uint16_t count) {
    struct mlx5dv_mkey *key = new_key(end->pd);
    mlx5dv_wr_mr_list(begin(end), key, access, count, list);
    finish(end, IBV_WC_SUCCESS);
    return key;
}

PAIR(memory, list_joins_regions_device_memory_the_null_region_and_other_lists) {
    struct end *end = direct_end((struct options){0}, 0);
    uint8_t *bytes = end->exposed.bytes, copy[64];
    struct ibv_dm *dm =
        MADE(ibv_alloc_dm(end->pd->context, &(struct ibv_alloc_dm_attr){.length = 64}));
    struct ibv_mr *in_device =
        MADE(ibv_reg_dm_mr(end->pd, dm, 0, 64, IBV_ACCESS_ZERO_BASED | IBV_ACCESS_LOCAL_WRITE));
    struct ibv_sge inner[] = {buffer_piece(&end->exposed, 9000, 7), {0, 64, in_device->lkey}};
    struct ibv_sge outer[] = {
        buffer_piece(&end->exposed, 4000, 1000),
        {1, 70, list_key(end, RIGHTS, inner, 2)->lkey},
        {0, 30, MADE(ibv_alloc_null_mr(end->pd))->lkey},
        buffer_piece(&end->exposed, 0, 900),
    };
    struct region region = {0, list_key(end, RIGHTS, outer, 4)->rkey};
    SHARE_FROM_TARGET(region);
    INITIATOR {
        fill_pattern(end->local.bytes, 2000, 1);
        PERFORM(end, .length = 2000, .remote = &region);
        wipe(end->local.bytes, 2000);
        PERFORM(end, .opcode = IBV_WR_RDMA_READ, .length = 1995, .local_offset = 5,
                .remote_offset = 5, .remote = &region);
        take_pattern_from(end->local.bytes + 5, 1065, 1, 5);
        CHECK(!memcmp(end->local.bytes + 1070, (uint8_t[30]){0}, 30));
        wipe(end->local.bytes + 1070, 30);
        take_pattern_from(end->local.bytes + 1100, 900, 1, 1100);
    }
    TARGET {
        take_pattern(bytes + 4000, 1000, 1);
        take_pattern_from(bytes + 9001, 6, 1, 1000);
        OK(ibv_memcpy_from_dm(copy, dm, 0, 64));
        take_pattern_from(copy, 64, 1, 1006);
        take_pattern_from(bytes, 900, 1, 1100);
        put_word(bytes + 4016, 40);
    }
    INITIATOR {
        PERFORM(end, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 2, .remote = &region,
                .remote_offset = 16);
        CHECK_EQ(take_word(end->local.bytes), 40);
    }
    TARGET {
        CHECK_EQ(take_word(bytes + 4016), 42);
    }
    struct work past_the_end = {.length = 2000, .remote = &region, .remote_offset = 1};
    verify_refusal(end, past_the_end, IBV_WC_REM_ACCESS_ERR);
}

/* More pieces than one system call takes, and more bytes than one packet stands for. */
PAIR(memory, interleaved_keys_gather_and_scatter_a_long_message) {
    enum { ROUNDS = 1100, HEAD = 8, BODY = 1000, SKIP = 3, BODIES = 64 * KIB };
    struct end *end = direct_end((struct options){.bytes = 2 * MIB}, 0);
    struct buffer *own = plays(ROLE_TARGET) ? &end->exposed : &end->local;
    struct mlx5dv_mr_interleaved layout[] = {{own->iova, HEAD, SKIP, own->mr->lkey},
                                             {own->iova + BODIES, BODY, SKIP, own->mr->lkey}};
    struct mlx5dv_mkey *key = new_key(end->pd);
    mlx5dv_wr_mr_interleaved(begin(end), key, RIGHTS, ROUNDS, 2, layout);
    finish(end, IBV_WC_SUCCESS);
    struct ibv_sge all = {0, ROUNDS * (HEAD + BODY), key->lkey};
    TARGET {
        post_receive_pieces(end, 0, &all, 1);
    }
    INITIATOR {
        for (size_t round = 0; round < ROUNDS; round++) {
            fill_pattern(own->bytes + round * (HEAD + SKIP), HEAD, round);
            fill_pattern(own->bytes + BODIES + round * (BODY + SKIP), BODY, ~round);
        }
        PERFORM(end, .opcode = IBV_WR_SEND, .pieces = &all, .piece_count = 1);
    }
    TARGET {
        CHECK_EQ(expect_received(end, 0, IBV_WC_SUCCESS).byte_len, all.length);
    }
    for (size_t round = 0; round < ROUNDS; round++) {
        take_pattern(own->bytes + round * (HEAD + SKIP), HEAD, round);
        take_pattern(own->bytes + BODIES + round * (BODY + SKIP), BODY, ~round);
    }
    expect_clean(own);
}

PAIR(memory, indirect_key_gives_no_more_than_it_and_its_entries_have) {
    enum { FREE, INVALIDATED, DESTROYED, READ_ONLY, INNER_READ_ONLY, INNER_GONE, OTHER_PD, LOOP };
    for (int flaw = FREE; flaw <= LOOP; flaw++) {
        struct end *end = direct_end((struct options){0}, 0);
        struct ibv_pd *pd = flaw == OTHER_PD ? MADE(ibv_alloc_pd(end->pd->context)) : end->pd;
        struct ibv_mr *inner = MADE(ibv_reg_mr(pd, end->exposed.bytes, end->exposed.length,
                                               flaw == INNER_READ_ONLY ? 0 : RIGHTS));
        struct mlx5dv_mkey *key = new_key(end->pd);
        struct region region = {0, key->rkey};
        struct ibv_sge list[] = {buffer_piece(&end->exposed, 500, 100),
                                 {end->exposed.iova, 100, inner->lkey}};
        if (flaw == LOOP)
            list[1] = (struct ibv_sge){100, 100, key->lkey};
        if (flaw != FREE) {
            unsigned access = flaw == READ_ONLY ? IBV_ACCESS_REMOTE_READ : RIGHTS;
            mlx5dv_wr_mr_list(begin(end), key, access, 2, list);
            finish(end, IBV_WC_SUCCESS);
        }
        if (flaw == INVALIDATED)
            PERFORM(end, .opcode = IBV_WR_LOCAL_INV, .immediate = key->lkey);
        if (flaw == DESTROYED)
            OK(mlx5dv_destroy_mkey(key));
        if (flaw == INNER_GONE)
            OK(ibv_dereg_mr(inner));
        SHARE_FROM_TARGET(region);
        verify_refusal(end, (struct work){.length = 200, .remote = &region}, IBV_WC_REM_ACCESS_ERR);
    }
}

SOLO(memory, key_of_another_domain_cannot_be_configured) {
    struct end *end = direct_end((struct options){0}, 0);
    struct mlx5dv_mkey *key = new_key(MADE(ibv_alloc_pd(end->pd->context)));
    struct ibv_sge piece = buffer_piece(&end->exposed, 0, 8);
    mlx5dv_wr_mr_list(begin(end), key, RIGHTS, 1, &piece);
    finish(end, IBV_WC_MW_BIND_ERR);
}

/* Waits for the CQ's entry `index`, without taking it, and returns the bytes that it holds. */
static const uint8_t *peek_scattered(struct ibv_cq *cq, uint32_t index) {
    struct mlx5dv_cq ring;
    OK(mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {cq, &ring}}, MLX5DV_OBJ_CQ));
    struct mlx5_cqe64 *entry = (struct mlx5_cqe64 *)(ring.buf + (index + 1) * ring.cqe_size) - 1;
    WAIT_UNTIL(__atomic_load_n(&entry->op_own, __ATOMIC_ACQUIRE) >> 4 != MLX5_CQE_INVALID);
    if (entry->op_own & MLX5_INLINE_SCATTER_64)
        return (uint8_t *)(entry - 1);
    return entry->op_own & MLX5_INLINE_SCATTER_32 ? (uint8_t *)entry : NULL;
}

/* The message is in the completion if it fits, and in the buffer only if not. */
static void expect_placed(struct ibv_cq *cq, uint32_t index, bool fits, uint8_t *buffer,
                          uint32_t length) {
    const uint8_t *scattered = peek_scattered(cq, index);
    CHECK_EQ(scattered != NULL, fits);
    if (fits) {
        expect_untouched(buffer, length);
        memcpy(buffer, scattered, length);
    }
    take_pattern(buffer, length, length);
}

PAIR(memory, short_messages_and_responses_arrive_in_their_completions) {
    static const uint32_t lengths[] = {1, 32, 33, 64, 65};
    for (uint32_t size = 64; size <= 128; size *= 2) {
        struct end *end = direct_end((struct options){.cqe_bytes = size},
                                     MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE);
        for (uint32_t index = 0; index < COUNT(lengths); index++) {
            uint32_t length = lengths[index];
            TARGET {
                post_receive(end, 0, 0, 100);
                fill_pattern(end->exposed.bytes + 200, length, length);
            }
            INITIATOR {
                fill_pattern(end->local.bytes + 200, length, length);
                POST(end, .opcode = IBV_WR_SEND, .length = length, .local_offset = 200,
                     .unsignalled = true);
                POST(end, .opcode = IBV_WR_RDMA_READ, .length = length, .remote_offset = 200);
                expect_placed(end->send_cq, index, length <= size / 2, end->local.bytes, length);
            }
            TARGET {
                expect_placed(end->recv_cq, index, length <= size / 2, end->exposed.bytes, length);
            }
        }
        TARGET {
            fill_pattern(end->exposed.bytes, 8, 8);
        }
        INITIATOR {
            POST(end, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD);
            expect_placed(end->send_cq, COUNT(lengths), true, end->local.bytes, 8);
        }
    }
}

PAIR(memory, provider_copies_responses_out_of_completions_of_either_size) {
    for (uint32_t size = 64; size <= 128; size *= 2) {
        struct end *end = CONNECTED(.signal_all = true, .cqe_bytes = size, .pieces = 2);
        TRANSFER(end, .opcode = IBV_WR_RDMA_READ, .length = 32, .local_pieces = 2);
        INITIATOR {
            CHECK(peek_scattered(end->send_cq, 0));
        }
        end = CONNECTED(.signal_all = true, .cqe_bytes = size);
        for (uint32_t length = 1; length < 70; length += 7)
            TRANSFER(end, .opcode = IBV_WR_RDMA_READ, .length = length);
        verify_atomics(end, 8, 16);
    }
}
