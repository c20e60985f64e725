/* What management does to verbs: P_Keys, and multicast among the adapters of one host. */
#include "management.h"

#include <infiniband/verbs.h>

enum { ADAPTERS = 4, QPS = 3, ATTACHED = 2, DEPTH = 4, GRH = 40, PAYLOAD = 200 };

/* The group that perftest uses. */
enum { QKEY = 0x11111111 };
static const union ibv_gid group = {.raw = {0xff, 0x01, 0, 0, 0, 0x02, 0xc9, 0x85}};

struct member_record {
    union ibv_gid mgid, port_gid;
    __be32 qkey;
    __be16 mlid;
    uint8_t mtu, traffic_class;
    __be16 pkey;
    uint8_t rate, life;
    __be32 flow;
    uint8_t join_state;
};
/* The MGID, port, Q_Key, traffic class, P_Key, service level, flow label and join state. */
#define JOIN_COMPONENTS 0x130c7

static struct ibv_context *open_adapter(int number) {
    char name[16];
    snprintf(name, sizeof name, "mlx5_%d", number);
    for (struct ibv_device **device = MADE(ibv_get_device_list(NULL)); *device; device++)
        if (strcmp(ibv_get_device_name(*device), name) == 0)
            return MADE(ibv_open_device(*device));
    FAIL("there is no %s", name);
}

static void pkeys(void) {
    struct ibv_context *context = open_adapter(0);
    __be16 key;
    for (int index = 0; ibv_query_pkey(context, 1, index, &key) == 0 && key; index++)
        printf("0x%04x ", be16toh(key));
}

/* Prints the group's LID. */
static void change_membership(int method) {
    struct member_record record = {
        .mgid = group, .qkey = htobe32(QKEY), .pkey = 0xffff, .join_state = 1};
    OK(ibv_query_gid(open_adapter(argument), 1, 0, &record.port_gid));
    int fd = open_umad(argument), manager = port_number(argument, "sm_lid");
    SYS(add_agent(fd, ADMINISTRATION, 0));
    struct packet packet = request(ADMINISTRATION, method, MEMBER_RECORD, manager);
    packet.mad.sa.components = htobe64(JOIN_COMPONENTS);
    memcpy(packet.mad.sa.data, &record, sizeof record);
    packet = ask(fd, packet);
    CHECK_EQ(be16toh(packet.mad.status), 0);
    memcpy(&record, packet.mad.sa.data, sizeof record);
    printf("%#x\n", be16toh(record.mlid));
}

static void join(void) {
    change_membership(SET);
}

static void leave(void) {
    change_membership(DELETE);
}

struct end {
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    uint8_t slots[DEPTH][GRH + PAYLOAD];
};

static void make_end(struct end *end, struct ibv_pd *pd) {
    struct ibv_cq *cq = MADE(ibv_create_cq(pd->context, 2 * DEPTH, NULL, NULL, 0));
    struct ibv_qp_init_attr shape = {
        .send_cq = cq, .recv_cq = cq, .cap = {DEPTH, DEPTH, 1, 1, 0}, .qp_type = IBV_QPT_UD};
    end->qp = MADE(ibv_create_qp(pd, &shape));
    end->mr = MADE(ibv_reg_mr(pd, end->slots, sizeof end->slots, IBV_ACCESS_LOCAL_WRITE));
    struct ibv_qp_attr state = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
    int first_attributes = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
    OK(ibv_modify_qp(end->qp, &state, IBV_QP_STATE | first_attributes));
    state.qp_state = IBV_QPS_RTR;
    OK(ibv_modify_qp(end->qp, &state, IBV_QP_STATE));
    state.qp_state = IBV_QPS_RTS;
    OK(ibv_modify_qp(end->qp, &state, IBV_QP_STATE | IBV_QP_SQ_PSN));
    for (int slot = 0; slot < DEPTH; slot++) {
        struct ibv_sge entry = {(uintptr_t)end->slots[slot], GRH + PAYLOAD, end->mr->lkey};
        struct ibv_recv_wr work = {.wr_id = slot, .sg_list = &entry, .num_sge = 1}, *bad;
        OK(ibv_post_recv(end->qp, &work, &bad));
    }
}

static struct ibv_wc next_completion(struct end *end) {
    struct ibv_wc completion;
    WAIT_UNTIL(SYS(ibv_poll_cq(end->qp->recv_cq, 1, &completion)));
    CHECK_EQ(completion.status, IBV_WC_SUCCESS);
    return completion;
}

static void send_to(struct end *from, struct ibv_ah_attr address, uint32_t qpn, uint32_t length) {
    struct ibv_sge entry = {(uintptr_t)from->slots[0], length, from->mr->lkey};
    struct ibv_send_wr *bad, work = {
        .sg_list = &entry,
        .num_sge = 1,
        .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.ud = {MADE(ibv_create_ah(from->qp->pd, &address)), qpn, QKEY},
    };
    OK(ibv_post_send(from->qp, &work, &bad));
    next_completion(from);
}

/* A short datagram from the same sender comes after every copy, and ends the wait for more. */
static int count_copies(struct end *sender, struct end *end, int lid) {
    send_to(sender, (struct ibv_ah_attr){.dlid = lid, .port_num = 1}, end->qp->qp_num, 1);
    for (int copies = 0;; copies++) {
        struct ibv_wc completion = next_completion(end);
        if (completion.byte_len == GRH + 1)
            return copies;
        uint8_t *slot = end->slots[completion.wr_id];
        CHECK_EQ(completion.byte_len, GRH + PAYLOAD);
        CHECK_EQ(completion.src_qp, sender->qp->qp_num);
        CHECK(completion.wc_flags & IBV_WC_GRH);
        OK(memcmp(slot + offsetof(struct ibv_grh, dgid), &group, sizeof group));
        OK(memcmp(slot + GRH, sender->slots[0], PAYLOAD));
    }
}

/* Sends once from the first adapter to the group's LID, and prints how many copies each QP got. */
static void multicast(void) {
    static struct end sender, ends[ADAPTERS][QPS];
    for (int adapter = 0; adapter < ADAPTERS; adapter++) {
        struct ibv_pd *pd = MADE(ibv_alloc_pd(open_adapter(adapter)));
        FOR_EACH(end, ends[adapter]) {
            make_end(end, pd);
            /* A second attachment adds nothing, and one detachment undoes both. */
            OK(ibv_attach_mcast(end->qp, &group, argument));
            OK(ibv_attach_mcast(end->qp, &group, argument));
            if (end - ends[adapter] >= ATTACHED)
                OK(ibv_detach_mcast(end->qp, &group, argument));
        }
    }
    make_end(&sender, ends[0][0].qp->pd);
    FOR_EACH(byte, sender.slots[0])
        *byte = random_below(256);
    struct ibv_ah_attr address = {
        .grh.dgid = group, .dlid = argument, .is_global = 1, .port_num = 1};
    send_to(&sender, address, 0xffffff, PAYLOAD);
    for (int adapter = 0; adapter < ADAPTERS; adapter++) {
        FOR_EACH(end, ends[adapter])
            printf("%d", count_copies(&sender, end, port_number(adapter, "lid")));
        printf(" ");
    }
    puts("");
}

const struct command verbs_commands[] = {
    COMMAND(pkeys), COMMAND(join), COMMAND(leave), COMMAND(multicast), {},
};
