/* What Linux and the firmware let a program's own commands do. */
#include "checker.h"

#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>

#include "devx.h"

static struct ibv_context *second_context(void) {
    return MADE(ibv_open_device(adapter()->context->device));
}

SOLO(devx, linux_refuses_commands_that_are_not_on_its_lists) {
    struct receiver *receiver = receiver_create();
    enum opcode opcodes[] = {MAD_IFC, ACCESS_REG, SET_HCA_CAP, ALLOC_MEMIC, DESTROY_QP, SQD_RTS_QP};
    FOR_EACH(opcode, opcodes) {
        struct mailbox *box = COMMAND(*opcode, {NUMBER, receiver->qp.number});
        CHECK_EQ(mlx5dv_devx_general_cmd(adapter()->context, BOTH_WAYS(box)), EINVAL);
        CHECK_EQ(try_to_create(adapter()->context, box), EINVAL);
        CHECK_EQ(mlx5dv_devx_obj_modify(receiver->qp.handle, BOTH_WAYS(box)), EINVAL);
        CHECK_EQ(mlx5dv_devx_obj_query(receiver->qp.handle, BOTH_WAYS(box)), EINVAL);
    }
    struct mailbox *box = command(ALLOC_PD);
    CHECK_EQ(mlx5dv_devx_general_cmd(adapter()->context, BOTH_WAYS(box)), EINVAL);
    box = COMMAND(TO_ERR_QP, {NUMBER, receiver->qp.number});
    CHECK_EQ(mlx5dv_devx_obj_query(receiver->qp.handle, BOTH_WAYS(box)), EINVAL);
    CHECK_EQ(mlx5dv_devx_obj_modify(receiver->cq.handle, BOTH_WAYS(box)), EINVAL);
    CHECK_EQ(mlx5dv_devx_obj_modify(create(qp_command(receiver)).handle, BOTH_WAYS(box)), EINVAL);
    CHECK_EQ(mlx5dv_devx_obj_modify(receiver->qp.handle, box->in, 12, box->out, 16), EINVAL);
    CHECK_EQ(OUT(query(receiver->qp, QUERY_QP), QP_STATE), 0);
}

SOLO(devx, firmware_refuses_with_a_status_and_a_syndrome) {
    struct receiver *receiver = receiver_create();
    struct mailbox *short_input = qp_command(receiver), *short_output = command(QUERY_HCA_CAP);
    short_input->in_bytes = short_output->out_bytes = 64;
    struct {
        struct mailbox *box;
        enum status status;
    } creations[] = {
        {command(CREATE_PSV), BAD_OPCODE},
        {short_input, BAD_INPUT_LENGTH},
        {CHANGED(qp_command(receiver), {QP_SERVICE, 0x7f}), BAD_PARAMETER},
        {CHANGED(qp_command(receiver), {QP_SEND_CQ, 0xffffff}), BAD_RESOURCE},
        {CHANGED(cq_command(receiver), {CQ_EQN, 0}), BAD_PARAMETER},
        {CHANGED(cq_command(receiver), {CQ_LOG_SIZE, 7}), BAD_PARAMETER},
        {CHANGED(cq_command(receiver), {CQ_RECORD, 4092}), BAD_PARAMETER},
        {CHANGED(cq_command(receiver), {CQ_UMEM, receiver->records.id}), BAD_PARAMETER},
        {CHANGED(key_command(receiver), {KEY_UMEM_OFFSET, 1}), BAD_PARAMETER},
        {CHANGED(key_command(receiver), {KEY_UMEM_OFFSET, -4096ll}), BAD_PARAMETER},
        {CHANGED(key_command(receiver), {KEY_UMEM, receiver->records.id}), BAD_PARAMETER},
    };
    FOR_EACH(creation, creations) {
        note("creation %td", creation - creations);
        CHECK_STATUS(try_to_create(adapter()->context, creation->box), creation->box,
                     creation->status);
    }
    /* The syndrome names the check, whatever the values. */
    CHECK(OUT(creations[2].box, SYNDROME) != OUT(creations[4].box, SYNDROME));
    CHECK_EQ(OUT(creations[8].box, SYNDROME), OUT(creations[9].box, SYNDROME));

    CHECK_STATUS(mlx5dv_devx_general_cmd(adapter()->context, BOTH_WAYS(short_output)), short_output,
                 BAD_OUTPUT_LENGTH);
    struct mailbox *early = COMMAND(RTR2RTS_QP, {NUMBER, receiver->qp.number});
    CHECK_STATUS(mlx5dv_devx_obj_modify(receiver->qp.handle, BOTH_WAYS(early)), early,
                 BAD_QP_STATE);
}

SOLO(devx, another_context_cannot_use_an_object) {
    struct receiver *receiver = receiver_create();
    struct ibv_context *stranger = second_context();
    struct mailbox *boxes[] = {key_command(receiver), cq_command(receiver), rmp_command(receiver),
                               qp_command(receiver)};
    FOR_EACH(box, boxes) {
        CHECK_STATUS(try_to_create(stranger, *box), *box, BAD_RESOURCE);
    }
}

SOLO(devx, an_object_in_use_cannot_be_destroyed) {
    struct receiver *receiver = receiver_create();
    struct object order[] = {receiver->qp, receiver->rmp, receiver->key, receiver->pd};
    struct umem umems[] = {receiver->records, receiver->receives, receiver->data};
    CHECK_EQ(mlx5dv_devx_obj_destroy(receiver->cq.handle), EINVAL);
    CHECK_EQ(mlx5dv_devx_obj_destroy(receiver->rmp.handle), EINVAL);
    for (size_t step = 0; step < COUNT(umems); step++) {
        CHECK_EQ(mlx5dv_devx_obj_destroy(receiver->pd.handle), EINVAL);
        CHECK_EQ(mlx5dv_devx_umem_dereg(umems[step].handle), EINVAL);
        OK(mlx5dv_devx_obj_destroy(order[step].handle));
        OK(mlx5dv_devx_umem_dereg(umems[step].handle));
    }
    OK(mlx5dv_devx_obj_destroy(receiver->pd.handle));
    OK(mlx5dv_devx_obj_destroy(receiver->cq.handle));
}

SOLO(devx, a_command_holds_the_objects_of_the_verbs_that_it_names) {
    struct receiver *receiver = receiver_create();
    struct ibv_pd *pd = MADE(ibv_alloc_pd(adapter()->context));
    struct mlx5dv_pd numbered = {0};
    OK(mlx5dv_init_obj(&(struct mlx5dv_obj){.pd = {pd, &numbered}}, MLX5DV_OBJ_PD));
    struct object key = create(CHANGED(key_command(receiver), {KEY_PD, numbered.pdn}));
    CHECK_EQ(ibv_dealloc_pd(pd), EINVAL);
    OK(mlx5dv_devx_obj_destroy(key.handle));
    OK(ibv_dealloc_pd(pd));
}

SOLO(devx, umem_must_be_memory_with_sensible_rights) {
    struct ibv_context *context = adapter()->context;
    uint8_t *page = map_pages(NULL, page_size(), 0);
    CHECK_ERRNO(!mlx5dv_devx_umem_reg(context, page, 0, 0), EINVAL);
    CHECK_ERRNO(!mlx5dv_devx_umem_reg(context, page, 64, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    CHECK_ERRNO(!mlx5dv_devx_umem_reg(context, page, 64, IBV_ACCESS_MW_BIND), EINVAL);
    SYS(mprotect(page, page_size(), PROT_READ));
    CHECK_ERRNO(!mlx5dv_devx_umem_reg(context, page, 64, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    MADE(mlx5dv_devx_umem_reg(context, page, 64, 0));
    uint32_t eqn;
    CHECK_EQ(mlx5dv_devx_query_eqn(context, context->num_comp_vectors, &eqn), ENOENT);
}

/* libmlx5 always asks for DEVX, so the context is made by hand and then imported. */
SOLO(devx, a_context_without_devx_can_only_ask_for_capabilities) {
    struct {
        struct ib_uverbs_get_context_resp core;
        struct mlx5_ib_alloc_ucontext_resp driver;
    } response;
    struct {
        struct ib_uverbs_cmd_hdr header;
        uint64_t response;
        struct mlx5_ib_alloc_ucontext_req_v2 driver;
    } request = {{IB_USER_VERBS_CMD_GET_CONTEXT, sizeof request / 4, sizeof response / 4},
                 (uintptr_t)&response,
                 {.total_num_bfregs = 2, .max_cqe_version = 1, .lib_caps = MLX5_LIB_CAP_DYN_UAR}};
    int descriptor = SYS(open("/dev/infiniband/uverbs0", O_RDWR));
    SYS(write(descriptor, &request, sizeof request));
    struct ibv_context *context = MADE(ibv_import_device(descriptor));

    struct mailbox *capabilities = command(QUERY_HCA_CAP), *nothing = command(NOP);
    OK(mlx5dv_devx_general_cmd(context, BOTH_WAYS(capabilities)));
    CHECK_EQ(mlx5dv_devx_general_cmd(context, BOTH_WAYS(nothing)), EINVAL);
    CHECK_EQ(try_to_create(context, command(ALLOC_PD)), EINVAL);
    CHECK_ERRNO(!mlx5dv_devx_umem_reg(context, nothing, sizeof *nothing, 0), EINVAL);
    general(nothing);
}

static void spoil(struct mailbox *box) {
    /* Most fields are in the first 272 bytes. */
    for (uint32_t changes = random_below(4); changes > 0; changes--) {
        unsigned bits = 1 << random_below(7), at = 16 + random_below(272 * 8 - 80);
        CHANGED(box, {at, bits, random_below(2) ? random_key() : UINT64_MAX});
    }
    switch (random_below(16)) {
    case 0:
        CHANGED(box, {0, 16, random_below(13) << 8 | random_below(0x80)});
        break;
    case 1:
        fill_pattern(box->in + 16, MAILBOX_BYTES - 16, random_key());
        break;
    case 2:
        box->in_bytes = random_below(300);
        break;
    case 3:
        box->out_bytes = random_below(300);
    }
}

SOLO(devx, random_mailboxes_get_a_status_and_touch_nothing_else) {
    struct end *bystander = LOOPBACK();
    struct receiver *receiver = receiver_create();
    struct mailbox *creations[] = {
        key_command(receiver), CHANGED(key_command(receiver), {KEY_MODE, 2}),
        cq_command(receiver), rmp_command(receiver), qp_command(receiver), dct_command(receiver),
        xrc_srq_command(receiver, create(command(ALLOC_XRCD))),
        CHANGED(qp_command(receiver), {QP_SERVICE, 5}),
        CHANGED(qp_command(receiver), {QP_NO_SQ, 0}, {0x840, 32, receiver->receives.id}),
    };
    enum opcode others[] = {
        QUERY_HCA_CAP, QUERY_HCA_VPORT_CONTEXT, QUERY_ROCE_ADDRESS, QUERY_VPORT_COUNTER,
        QUERY_CONG_PARAMS, ALLOC_PD, ALLOC_XRCD, ALLOC_Q_COUNTER, ALLOC_TRANSPORT_DOMAIN,
        ATTACH_TO_MCG, QUERY_DCT, ARM_DCT, ARM_XRC_SRQ, QUERY_NIC_VPORT_CONTEXT, QUERY_MKEY,
        QUERY_CQ, MODIFY_CQ, QUERY_RMP, MODIFY_RMP, QUERY_XRC_SRQ, QUERY_QP,
        RST2INIT_QP, INIT2RTR_QP, RTR2RTS_QP, RTS2RTS_QP, TO_ERR_QP, TO_RST_QP,
    };
    struct object objects[16] = {0};
    unsigned done = 0, refused = 0;
    for (unsigned round = 0; round < 1500; round++) {
        struct object *object = &objects[random_below(COUNT(objects))];
        struct mailbox box = *creations[random_below(COUNT(creations))];
        if (random_below(3)) {
            struct mailbox *other = COMMAND(others[random_below(COUNT(others))],
                                            {NUMBER, object->number}, {QP_PORT, PORT}, {QP_MTU, 3});
            box = *other;
            free(other);
        }
        spoil(&box);
        note("round %u, opcode %#x", round, (unsigned)get_bits(box.in, 0, 16));

        /* Linux takes it by one method at most. */
        int error = mlx5dv_devx_general_cmd(adapter()->context, BOTH_WAYS(&box));
        if (error == EINVAL && object->handle)
            error = mlx5dv_devx_obj_modify(object->handle, BOTH_WAYS(&box));
        if (error == EINVAL && object->handle)
            error = mlx5dv_devx_obj_query(object->handle, BOTH_WAYS(&box));
        if (error == EINVAL) {
            struct mlx5dv_devx_obj *made =
                mlx5dv_devx_obj_create(adapter()->context, BOTH_WAYS(&box));
            error = made ? 0 : errno;
            if (made && object->handle)
                mlx5dv_devx_obj_destroy(object->handle);
            if (made)
                *object = (struct object){made, OUT(&box, NUMBER)};
        }
        CHECK(error == 0 || error == EINVAL || error == EREMOTEIO);
        CHECK_EQ(OUT(&box, STATUS) != 0, error == EREMOTEIO);
        done += error == 0;
        refused += error == EREMOTEIO;
    }
    CHECK(done > 150 && refused > 150);
    expect_margins_intact(&receiver->data.buffer);
    expect_margins_intact(&receiver->completions.buffer);
    expect_margins_intact(&receiver->receives.buffer);
    expect_margins_intact(&receiver->records.buffer);
    verify_traffic(bystander);
}
