/* Programs that own their queue memory, or drive it without the provider. */
#include "checker.h"

#include <dirent.h>

/* Packs queues and doorbell records into shared pages, with guard bytes between them. */
struct arena {
    struct buffer memory;
    size_t used, count, live;
    struct block {
        uint8_t *bytes;
        size_t length;
    } blocks[16];
};

static void *arena_allocate(struct ibv_pd *pd, void *context, size_t length, size_t alignment,
                            uint64_t type) {
    (void)pd, (void)type;
    struct arena *arena = context;
    size_t offset = (arena->used + alignment) / alignment * alignment;
    arena->used = offset + length;
    CHECK(arena->used <= arena->memory.length && arena->count < COUNT(arena->blocks));
    arena->blocks[arena->count++] = (struct block){arena->memory.bytes + offset, length};
    arena->live++;
    return memset(arena->memory.bytes + offset, 0, length);
}

static void arena_free(struct ibv_pd *pd, void *context, void *bytes, uint64_t type) {
    (void)pd, (void)type;
    struct arena *arena = context;
    FOR_EACH(block, arena->blocks) {
        if (block->bytes == bytes) {
            wipe(block->bytes, block->length);
            arena->live--;
        }
    }
}

PAIR(data, queues_from_a_custom_allocator_carry_traffic) {
    NEEDS(CONNECTX);
    struct arena arena = {.memory = buffer_create(NULL, MIB)};
    struct ibv_td *thread_domain =
        MADE(ibv_alloc_td(adapter()->context, &(struct ibv_td_init_attr){0}));
    struct ibv_parent_domain_init_attr init = {
        .pd = adapter()->pd,
        .td = thread_domain,
        .comp_mask =
            IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
        .alloc = arena_allocate,
        .free = arena_free,
        .pd_context = &arena,
    };
    struct ibv_pd *domain = MADE(ibv_alloc_parent_domain(adapter()->context, &init));
    struct end *end = CONNECTED(.parent_domain = domain, .depth = 4);
    CHECK(arena.live > 0);
    for (int round = 0; round < 4; round++) {
        verify_traffic(end);
        swap_roles();
    }
    end_destroy(end);
    CHECK_EQ(arena.live, 0);
    expect_clean(&arena.memory);
    OK(ibv_dealloc_pd(domain));
    OK(ibv_dealloc_td(thread_domain));
}

struct raw_cq {
    struct mlx5dv_cq ring;
    uint32_t consumed;
};

struct raw_end {
    struct end *end;
    struct mlx5dv_qp qp;
    struct raw_cq sends, receives;
    uint16_t sent, receives_posted;
};

/* A send leaves out the remote address; a NOP has only the control segment. */
struct raw_request {
    struct mlx5_wqe_ctrl_seg control;
    union {
        struct mlx5_wqe_data_seg send;
        struct {
            struct mlx5_wqe_raddr_seg remote;
            struct mlx5_wqe_data_seg local;
        } rdma;
    };
};

static struct raw_end take_over(struct end *end) {
    struct raw_end raw = {.end = end};
    struct mlx5dv_obj objects = {.qp = {end->qp, &raw.qp}, .cq = {end->send_cq, &raw.sends.ring}};
    OK(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
    objects = (struct mlx5dv_obj){.cq = {end->recv_cq, &raw.receives.ring}};
    OK(mlx5dv_init_obj(&objects, MLX5DV_OBJ_CQ));
    return raw;
}

static void set_piece(struct mlx5_wqe_data_seg *segment, struct buffer *buffer, uint32_t length) {
    mlx5dv_set_data_seg(segment, length, buffer->mr->lkey, buffer->iova);
}

static void raw_post(struct raw_end *raw, uint8_t opcode, uint32_t length) {
    struct raw_request request = {0};
    size_t size = sizeof request.control;
    if (opcode == MLX5_OPCODE_SEND) {
        set_piece(&request.send, &raw->end->local, length);
        size += sizeof request.send;
    } else if (opcode != MLX5_OPCODE_NOP) {
        request.rdma.remote.raddr = htobe64(raw->end->peer.exposed.address);
        request.rdma.remote.rkey = htobe32(raw->end->peer.exposed.rkey);
        set_piece(&request.rdma.local, &raw->end->local, length);
        size += sizeof request.rdma;
    }
    mlx5dv_set_ctrl_seg(&request.control, raw->sent, opcode, 0, raw->end->qp->qp_num,
                        MLX5_WQE_CTRL_CQ_UPDATE, size / 16, 0, 0);
    memcpy(raw->qp.sq.buf + raw->sent % raw->qp.sq.wqe_cnt * raw->qp.sq.stride, &request, size);
    __atomic_store_n(&raw->qp.dbrec[MLX5_SND_DBR], htobe32(++raw->sent), __ATOMIC_SEQ_CST);
    uint64_t doorbell;
    memcpy(&doorbell, &request.control, sizeof doorbell);
    *(volatile uint64_t *)raw->qp.bf.reg = doorbell;
    atomic_thread_fence(memory_order_seq_cst);
}

static void raw_post_receive(struct raw_end *raw, uint32_t length) {
    size_t index = raw->receives_posted++ % raw->qp.rq.wqe_cnt;
    set_piece(raw->qp.rq.buf + index * raw->qp.rq.stride, &raw->end->exposed, length);
    __atomic_store_n(&raw->qp.dbrec[MLX5_RCV_DBR], htobe32(raw->receives_posted), __ATOMIC_SEQ_CST);
}

static bool is_ours(const struct raw_cq *cq, const struct mlx5_cqe64 *entry) {
    uint8_t op_own = __atomic_load_n(&entry->op_own, __ATOMIC_ACQUIRE);
    return op_own >> 4 != MLX5_CQE_INVALID &&
           (op_own & MLX5_CQE_OWNER_MASK) == cq->consumed / cq->ring.cqe_cnt % 2;
}

static struct mlx5_cqe64 raw_expect(struct raw_end *raw, struct raw_cq *cq, uint8_t kind) {
    struct mlx5_cqe64 *slot = (struct mlx5_cqe64 *)cq->ring.buf + cq->consumed % cq->ring.cqe_cnt;
    WAIT_UNTIL(is_ours(cq, slot));
    struct mlx5_cqe64 entry = *slot;
    CHECK_EQ(mlx5dv_get_cqe_opcode(&entry), kind);
    CHECK_EQ(be16toh(entry.wqe_counter), (uint16_t)cq->consumed);
    CHECK_EQ(be32toh(entry.sop_drop_qpn) & 0xffffff, raw->end->qp->qp_num);
    __atomic_store_n(cq->ring.dbrec, htobe32(++cq->consumed), __ATOMIC_SEQ_CST);
    return entry;
}

static void raw_perform(struct raw_end *raw, uint8_t opcode, uint32_t length) {
    raw_post(raw, opcode, length);
    CHECK_EQ(be32toh(raw_expect(raw, &raw->sends, MLX5_CQE_REQ).sop_drop_qpn) >> 24, opcode);
}

/* After connecting, neither side calls the library: only the doorbells tell the device. */
PAIR(data, requests_built_and_rung_by_hand_are_served) {
    NEEDS(CONNECTX);
    struct end *end = CONNECTED(.depth = 4);
    struct raw_end raw = take_over(end);
    for (int round = 0; round < 20; round++) {
        uint32_t length = 100 + random_below(9000);
        TARGET {
            raw_post_receive(&raw, length);
        }
        INITIATOR {
            fill_pattern(end->local.bytes, length, round);
            raw_perform(&raw, MLX5_OPCODE_SEND, length);
        }
        TARGET {
            CHECK_EQ(be32toh(raw_expect(&raw, &raw.receives, MLX5_CQE_RESP_SEND).byte_cnt), length);
            take_pattern(end->exposed.bytes, length, round);
        }
        INITIATOR {
            raw_perform(&raw, MLX5_OPCODE_RDMA_WRITE, length);
            wipe(end->local.bytes, length);
            raw_perform(&raw, MLX5_OPCODE_NOP, 0);
            raw_perform(&raw, MLX5_OPCODE_RDMA_READ, length);
            take_pattern(end->local.bytes, length, round);
            expect_clean(&end->local);
        }
        TARGET {
            take_pattern(end->exposed.bytes, length, round);
            expect_clean(&end->exposed);
        }
    }
}

/* Without this, only a thread on another core could have served it so soon. */
PAIR(data, releasing_a_spin_lock_serves_a_doorbell_rung_under_it) {
    NEEDS(CONNECTX);
    struct end *end = CONNECTED();
    struct raw_end raw = take_over(end);
    INITIATOR {
        pthread_spinlock_t lock;
        OK(pthread_spin_init(&lock, PTHREAD_PROCESS_PRIVATE));
        int served_at_once = 0;
        for (int round = 0; round < 20; round++) {
            struct mlx5_cqe64 *ring = raw.sends.ring.buf;
            OK(pthread_spin_lock(&lock));
            raw_post(&raw, MLX5_OPCODE_NOP, 0);
            OK(pthread_spin_unlock(&lock));
            served_at_once += is_ours(&raw.sends, ring + raw.sends.consumed % raw.sends.ring.cqe_cnt);
            raw_expect(&raw, &raw.sends, MLX5_CQE_REQ);
        }
        CHECK(served_at_once > 0 || getenv("FAUXBAND_WRAPPERS"));
    }
}

static bool has_thread_on(const cpu_set_t *cores) {
    DIR *threads = MADE(opendir("/proc/self/task"));
    bool is_found = false;
    for (struct dirent *entry; (entry = readdir(threads));) {
        cpu_set_t its;
        is_found |= atoi(entry->d_name) > 0 &&
                    sched_getaffinity(atoi(entry->d_name), sizeof its, &its) == 0 &&
                    CPU_EQUAL(&its, cores);
    }
    SYS(closedir(threads));
    return is_found;
}

/* The fabric was started on the same cores as this program. */
SOLO(data, device_keeps_off_the_core_that_its_program_is_bound_to) {
    NEEDS(CONNECTX);
    cpu_set_t all, own, others;
    SYS(sched_getaffinity(0, sizeof all, &all));
    CPU_ZERO(&own);
    CPU_SET(sched_getcpu(), &own);
    CPU_XOR(&others, &all, &own);
    SYS(sched_setaffinity(0, sizeof own, &own));
    struct raw_end raw = take_over(end_loop_back(UNCONNECTED(), UNCONNECTED()));
    WAIT_UNTIL((raw_perform(&raw, MLX5_OPCODE_NOP, 0),
                CPU_COUNT(&others) == 0 || has_thread_on(&others)));
    SYS(sched_getaffinity(0, sizeof all, &all));
    CHECK(CPU_EQUAL(&all, &own));
}

PAIR(errors, hand_built_request_with_an_unknown_opcode_fails) {
    NEEDS(CONNECTX);
    struct end *end = CONNECTED();
    struct raw_end raw = take_over(end);
    INITIATOR {
        raw_post(&raw, 0x7f, 100);
        raw_expect(&raw, &raw.sends, MLX5_CQE_REQ_ERR);
        expect_state(end, IBV_QPS_ERR);
    }
    verify_target_unaffected(end);
}
