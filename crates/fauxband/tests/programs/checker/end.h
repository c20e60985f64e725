/* The process's adapter, and one end of a connection: a QP with its queues and buffers. */
#pragma once

enum { PORT = 1, QKEY = 0x1badcafe, GRH_BYTES = 40, PSN_MASK = 0xffffff };

#define RELIABLE_OPERATIONS \
    (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE | \
     IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ | \
     IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD)

struct adapter {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    struct ibv_port_attr port;
    union ibv_gid gid;
};

/* Opens the node's device at the first call. */
struct adapter *adapter(void);
void adapter_close(void);
/* For a forked child that wants a context of its own. */
void adapter_forget(void);

/* Zero selects the default. */
struct options {
    enum ibv_qp_type type; /* RC */
    size_t bytes;          /* of each buffer: 64 KiB */
    uint32_t depth;        /* of each work queue: 64 */
    uint32_t pieces;       /* scatter/gather entries: 1 */
    uint32_t inline_bytes;
    uint32_t cq_entries; /* the depth */
    uint32_t cqe_bytes;
    uint64_t wc_flags;
    bool builders; /* post by ibv_wr_* */
    bool signal_all;
    bool channel; /* one completion channel for both CQs */
    bool global;  /* send a GRH */
    struct ibv_pd *parent_domain;
    struct ibv_srq *srq;
    struct ibv_cq *recv_cq;
};

struct address {
    union ibv_gid gid;
    struct region exposed;
    uint32_t lid, qpn, psn, qkey, srqn;
    uint64_t dc_key;
};

struct end {
    struct options options;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_qp *qp;
    /* As granted, with only as much inline data as can be posted. */
    struct ibv_qp_cap cap;
    struct ibv_ah *ah;
    uint16_t stream; /* of a DCI's next requests */
    /* What connecting will set; a case may change it first. */
    struct ibv_qp_attr attr;
    /* This end's own work requests use `local`; what the other end sends meets `exposed`. */
    struct buffer local, exposed;
    struct address peer;
    /* The end that this process uses in TARGET steps: itself, except in a loopback. */
    struct end *target;
};

#define UNCONNECTED(...) end_create((struct options){__VA_ARGS__})
/* Connected to the other process's end, or in a SOLO case to itself. */
#define CONNECTED(...) end_connect(UNCONNECTED(__VA_ARGS__))
/* Connected to a second end in this process, its `target`. */
#define LOOPBACK(...) end_loop_back(UNCONNECTED(__VA_ARGS__), UNCONNECTED(__VA_ARGS__))

struct end *end_create(struct options options);
/* Gives up on a silent peer after a quarter of a second. */
struct end *watchful_end(struct options options);
void end_destroy(struct end *end);
void end_destroy_qp(struct end *end);
struct end *end_connect(struct end *end);
struct end *end_loop_back(struct end *end, struct end *target);

/* The parts of connecting, for cases that interfere. */
struct address end_address(const struct end *end);
void end_aim(struct end *end, struct address peer);
void end_meet(struct end *end);
int required_attributes(const struct end *end, enum ibv_qp_state state);
/* Takes the QP from RESET up to `state`. */
void end_raise(struct end *end, enum ibv_qp_state state);
int end_modify(struct end *end, enum ibv_qp_state state, int mask);
/* A transition that needs no attributes. */
void end_move(struct end *end, enum ibv_qp_state state);
struct ibv_qp_attr end_query(const struct end *end);

/* Tells the initiator where the target's `exposed` is, after it was registered again. */
void end_share_exposed(struct end *end);
struct ibv_srq *srq_create(uint32_t depth, uint32_t pieces);
