/* The adapter's own memory, and its null region. */
#include "checker.h"

enum {
    ACCESS = IBV_ACCESS_ZERO_BASED | IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS,
    ICM_ACCESS = ACCESS & ~IBV_ACCESS_REMOTE_ATOMIC,
    ICM_BLOCK = 4096,
    LENGTH = 5000,
};

static struct ibv_dm *allocate(enum mlx5dv_alloc_dm_type type, size_t length, uint32_t log_align) {
    struct ibv_alloc_dm_attr size = {.length = length, .log_align_req = log_align};
    return mlx5dv_alloc_dm(adapter()->context, &size, &(struct mlx5dv_alloc_dm_attr){.type = type});
}

static struct ibv_dm *memic(size_t length, uint32_t log_align) {
    return allocate(MLX5DV_DM_TYPE_MEMIC, length, log_align);
}

static struct mlx5dv_dm look_at(struct ibv_dm *dm) {
    struct mlx5dv_dm inside = {.comp_mask = MLX5DV_DM_MASK_REMOTE_VA};
    OK(mlx5dv_init_obj(&(struct mlx5dv_obj){.dm = {dm, &inside}}, MLX5DV_OBJ_DM));
    return inside;
}

static void expect_zeros(const uint8_t *bytes, size_t length) {
    for (size_t at = 0; at < length; at++)
        REQUIRE(bytes[at] == 0, "byte %zu is %#x", at, bytes[at]);
}

PAIR(memory, device_memory_is_source_and_target_of_every_operation) {
    enum { OFFSET = 72, BYTES = 2 * LENGTH };
    struct end *end = CONNECTED(.pieces = 2);
    struct ibv_dm *dm = MADE(memic(BYTES, 0));
    uint8_t *mapped = look_at(dm).buf, copy[BYTES];
    expect_zeros(mapped, BYTES);
    wipe(mapped, BYTES);
    struct ibv_mr *mr = MADE(ibv_reg_dm_mr(end->pd, dm, OFFSET, LENGTH, ACCESS));
    struct region theirs = {0, mr->rkey};
    SHARE_FROM_TARGET(theirs);
    struct ibv_sge own = {0, LENGTH, mr->lkey};
    INITIATOR {
        fill_pattern(copy, LENGTH, 1);
        OK(ibv_memcpy_to_dm(dm, OFFSET, copy, LENGTH));
        PERFORM(end, .pieces = &own, .piece_count = 1, .remote = &theirs);
        wipe(mapped, BYTES);
        PERFORM(end, .opcode = IBV_WR_RDMA_READ, .pieces = &own, .piece_count = 1,
                .remote = &theirs);
    }
    OK(ibv_memcpy_from_dm(copy, dm, 0, BYTES));
    take_pattern(copy + OFFSET, LENGTH, 1);
    expect_untouched(copy, BYTES);

    struct ibv_sge mixed[] = {{8, 100, mr->lkey}, buffer_piece(&end->exposed, 0, 200)};
    TARGET {
        wipe(mapped, BYTES);
        put_word(mapped + OFFSET, 40);
        post_receive_pieces(end, 0, mixed, 2);
    }
    INITIATOR {
        PERFORM(end, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 2, .remote = &theirs);
        CHECK_EQ(take_word(end->local.bytes), 40);
        fill_pattern(end->local.bytes, 300, 2);
        PERFORM(end, .opcode = IBV_WR_SEND, .length = 300);
        wipe(end->local.bytes, 300);
    }
    TARGET {
        expect_received(end, 0, IBV_WC_SUCCESS);
        CHECK_EQ(take_word(mapped + OFFSET), 42);
        take_pattern(mapped + OFFSET + 8, 100, 2);
        take_pattern_from(end->exposed.bytes, 200, 2, 100);
    }
    struct work too_long = {.length = LENGTH, .remote = &theirs, .remote_offset = 1};
    verify_refusal(end, too_long, IBV_WC_REM_ACCESS_ERR);
    TARGET {
        expect_untouched(mapped, BYTES);
    }
}

SOLO(memory, device_memory_runs_out_and_comes_back_as_zeros) {
    struct ibv_device_attr_ex device;
    OK(ibv_query_device_ex(adapter()->context, NULL, &device));
    CHECK_EQ(device.max_dm_size, 128 * KIB);
    struct ibv_dm *parts[64];
    FOR_EACH(part, parts) {
        /* Rounded up to 64 bytes. */
        *part = MADE(memic(2 * KIB - 60, 0));
        memset(look_at(*part).buf, part - parts + 1, 2 * KIB - 60);
    }
    CHECK(!memic(1, 0));
    OK(ibv_free_dm(parts[7]));
    CHECK(!memic(2 * KIB + 1, 0));
    parts[7] = MADE(memic(2 * KIB, 0));
    FOR_EACH(part, parts) {
        CHECK_EQ(*(uint8_t *)look_at(*part).buf, part == parts + 7 ? 0 : part - parts + 1);
    }
    /* Closing frees what a context holds. */
    OK(ibv_close_device(adapter()->context));
    adapter_forget();
    struct ibv_dm *all = MADE(memic(128 * KIB, 0));
    expect_zeros(look_at(all).buf, 128 * KIB);
}

SOLO(memory, device_memory_is_refused_as_linux_refuses_it) {
    struct ibv_pd *pd = adapter()->pd;
    CHECK(!memic(0, 0) && !memic(64, 17));
    struct ibv_dm *dm = MADE(memic(100, 16));
    CHECK_ERRNO(!ibv_reg_dm_mr(pd, dm, 0, 100, IBV_ACCESS_LOCAL_WRITE), EINVAL);
    CHECK_ERRNO(!ibv_reg_dm_mr(pd, dm, 0, 100, ACCESS | IBV_ACCESS_MW_BIND), EINVAL);
    CHECK_ERRNO(!ibv_reg_dm_mr(pd, dm, 1, 100, ACCESS), EINVAL);
    CHECK_ERRNO(!ibv_reg_dm_mr(pd, dm, -1, 2, ACCESS), EINVAL);
    CHECK_ERRNO(!mlx5dv_dm_map_op_addr(dm, 0), EOPNOTSUPP);
    struct ibv_mr *mr = MADE(ibv_reg_dm_mr(pd, dm, 0, 100, ACCESS));
    CHECK_EQ(ibv_free_dm(dm), EBUSY);
    OK(ibv_dereg_mr(mr));
    OK(ibv_free_dm(dm));
}

SOLO(memory, sw_icm_comes_in_powers_of_two_and_holds_what_is_written) {
    struct end *end = LOOPBACK();
    enum mlx5dv_alloc_dm_type types[] = {MLX5DV_DM_TYPE_STEERING_SW_ICM,
                                         MLX5DV_DM_TYPE_HEADER_MODIFY_SW_ICM};
    FOR_EACH(type, types) {
        struct ibv_dm *first = MADE(allocate(*type, 1, 0));
        uint64_t start = look_at(first).remote_va;
        struct ibv_dm *dm = MADE(allocate(*type, 2 * ICM_BLOCK + 1, 0));
        CHECK_EQ(look_at(dm).remote_va, start + ICM_BLOCK);
        CHECK_EQ(look_at(MADE(allocate(*type, 1, 0))).remote_va, start + 5 * ICM_BLOCK);
        CHECK_EQ(look_at(MADE(allocate(*type, 1, 16))).remote_va, start + 64 * KIB);
        CHECK(!allocate(*type, 0, 0) && !allocate(*type, 32 * MIB, 0) && !allocate(*type, -1, 0));
        OK(ibv_free_dm(first));
        CHECK_EQ(look_at(MADE(allocate(*type, ICM_BLOCK, 0))).remote_va, start);

        CHECK_ERRNO(!ibv_reg_dm_mr(end->pd, dm, 0, LENGTH, ACCESS), EINVAL);
        struct region region = {0, MADE(ibv_reg_dm_mr(end->pd, dm, 8, LENGTH, ICM_ACCESS))->rkey};
        fill_pattern(end->local.bytes, LENGTH, *type);
        PERFORM(end, .length = LENGTH, .remote = &region);
        wipe(end->local.bytes, LENGTH);
        PERFORM(end, .opcode = IBV_WR_RDMA_READ, .length = LENGTH, .remote = &region);
        take_pattern(end->local.bytes, LENGTH, *type);
    }
}

SOLO(unprivileged, sw_icm_is_refused_and_memic_is_not) {
    CHECK(!allocate(MLX5DV_DM_TYPE_STEERING_SW_ICM, ICM_BLOCK, 0));
    MADE(memic(64, 0));
}

PAIR(memory, null_region_reads_as_zeros_and_discards_writes) {
    enum { LARGE = 2 * MIB + 5 };
    struct end *end = CONNECTED(.pieces = 3, .bytes = LARGE);
    uint32_t null = MADE(ibv_alloc_null_mr(end->pd))->lkey;
    uint32_t lengths[] = {4, LENGTH, LARGE - 20};
    FOR_EACH(length, lengths) {
        /* Its address is no matter, so that of a buffer shows whether it is touched. */
        struct buffer *own = plays(ROLE_TARGET) ? &end->exposed : &end->local;
        struct ibv_sge around[] = {buffer_piece(own, 0, 10), buffer_piece(own, 10, *length),
                                   buffer_piece(own, 10 + *length, 10)};
        around[1].lkey = null;
        INITIATOR {
            fill_pattern(own->bytes, *length + 20, 1);
            PERFORM(end, .pieces = around, .piece_count = 3);
            wipe(own->bytes, *length + 20);
            PERFORM(end, .opcode = IBV_WR_RDMA_READ, .pieces = around, .piece_count = 3);
        }
        TARGET {
            expect_zeros(own->bytes + 10, *length);
            wipe(own->bytes + 10, *length);
        }
        take_pattern(own->bytes, 10, 1);
        take_pattern_from(own->bytes + 10 + *length, 10, 1, 10 + *length);
        expect_clean(own);

        TARGET {
            post_receive_pieces(end, 0, around + 1, 2);
        }
        INITIATOR {
            fill_pattern(own->bytes, *length + 10, 2);
            PERFORM(end, .opcode = IBV_WR_SEND, .length = *length + 10);
            wipe(own->bytes, *length + 10);
        }
        TARGET {
            CHECK_EQ(expect_received(end, 0, IBV_WC_SUCCESS).byte_len, *length + 10);
            take_pattern_from(own->bytes + 10 + *length, 10, 2, *length);
            expect_clean(own);
        }
    }
    struct region remote = {0, null};
    SHARE_FROM_TARGET(remote);
    verify_refusal(end, (struct work){.length = 8, .remote = &remote}, IBV_WC_REM_ACCESS_ERR);
}
