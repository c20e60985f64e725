/* Short, in one process and freeing all it made: for debuggers and memory checkers. */
#include "checker.h"

static void use_window(struct end *end) {
    struct ibv_mw *window = MADE(ibv_alloc_mw(end->pd, IBV_MW_TYPE_2));
    struct region region = bind_window(end->target, window, 0, 100, REMOTE_ACCESS);
    TRANSFER(end, .opcode = IBV_WR_RDMA_WRITE, .length = 100, .through = &region);
    TRANSFER(end, .opcode = IBV_WR_SEND_WITH_INV, .length = 100, .invalidate = region.rkey);
    OK(ibv_dealloc_mw(window));
}

SOLO(smoke, common_verbs_work_and_free_everything) {
    struct end *end = LOOPBACK(.channel = true, .pieces = 3, .inline_bytes = 64);
    OK(ibv_req_notify_cq(end->target->recv_cq, 0));
    verify_traffic(end);
    expect_cq_event(end->target->recv_cq);
    verify_opcodes(end, (struct transfer){.length = 5000, .local_pieces = 3, .remote_pieces = 2});
    verify_opcodes(end, (struct transfer){.length = 50, .flags = IBV_SEND_INLINE});
    if (has(WINDOWS))
        use_window(end);
    if (has(CONNECTX))
        OK(ibv_resize_cq(end->send_cq, 200));
    post_empty_receives(end, 0, 2);
    verify_refusal(end, (struct work){.length = 100, .remote_offset = GIB}, IBV_WC_REM_ACCESS_ERR);
    expect_receives(end, 0, 2, IBV_WC_WR_FLUSH_ERR);
    end_destroy(end);

    struct ibv_srq *srq = srq_create(4, 1);
    const struct options variants[] = {
        {.builders = true, .srq = srq, .cqe_bytes = 128},
        {.type = IBV_QPT_UC},
        {.type = IBV_QPT_UD, .global = true},
    };
    FOR_EACH(options, variants) {
        if (!has_type(options->type))
            continue;
        end = end_loop_back(end_create(*options), end_create(*options));
        verify_traffic(end);
        end_destroy(end);
    }
    OK(ibv_destroy_srq(srq));
    adapter_close();
}
