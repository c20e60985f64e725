/* Firmware commands written by hand. No installed header has their layouts (mlx5_ifc.h). */
#pragma once

enum opcode {
    QUERY_HCA_CAP = 0x100, QUERY_ADAPTER = 0x101, SET_HCA_CAP = 0x109, QUERY_ISSI = 0x10a,
    CREATE_MKEY = 0x200, QUERY_MKEY = 0x201, ALLOC_MEMIC = 0x205, CREATE_CQ = 0x400,
    QUERY_CQ = 0x402, MODIFY_CQ = 0x403, CREATE_QP = 0x500, DESTROY_QP = 0x501,
    RST2INIT_QP = 0x502, INIT2RTR_QP = 0x503, RTR2RTS_QP = 0x504, RTS2RTS_QP = 0x505,
    TO_ERR_QP = 0x507, TO_RST_QP = 0x50a, QUERY_QP = 0x50b, SQD_RTS_QP = 0x50c, MAD_IFC = 0x50d,
    CREATE_PSV = 0x600, CREATE_XRC_SRQ = 0x705, QUERY_XRC_SRQ = 0x707, ARM_XRC_SRQ = 0x708,
    CREATE_DCT = 0x710, QUERY_DCT = 0x713, ARM_DCT = 0x714, QUERY_VPORT_STATE = 0x750,
    QUERY_NIC_VPORT_CONTEXT = 0x754, QUERY_ROCE_ADDRESS = 0x760, QUERY_HCA_VPORT_CONTEXT = 0x762,
    QUERY_VPORT_COUNTER = 0x770, ALLOC_Q_COUNTER = 0x771, QUERY_Q_COUNTER = 0x773,
    ALLOC_PD = 0x800, ACCESS_REG = 0x805, ATTACH_TO_MCG = 0x806, NOP = 0x80d, ALLOC_XRCD = 0x80e,
    ALLOC_TRANSPORT_DOMAIN = 0x816, QUERY_CONG_PARAMS = 0x824, CREATE_TIR = 0x900,
    MODIFY_TIR = 0x901, QUERY_TIR = 0x903, CREATE_SQ = 0x904, MODIFY_SQ = 0x905, QUERY_SQ = 0x907,
    CREATE_RQ = 0x908, MODIFY_RQ = 0x909, QUERY_RQ = 0x90b, CREATE_RMP = 0x90c, MODIFY_RMP = 0x90d,
    QUERY_RMP = 0x90f, CREATE_TIS = 0x912, QUERY_TIS = 0x915, CREATE_RQT = 0x916,
    MODIFY_RQT = 0x917, QUERY_RQT = 0x919,
};

enum status {
    BAD_OPCODE = 0x02, BAD_PARAMETER = 0x03, BAD_RESOURCE = 0x05, BAD_QP_STATE = 0x10,
    BAD_INPUT_LENGTH = 0x50, BAD_OUTPUT_LENGTH = 0x51,
};

/* A field is its offset and its width in bits. A context is at one place in inputs and outputs. */
#define STATUS 0x0, 8
#define SYNDROME 0x20, 32
#define OP_MOD 0x30, 16
#define NUMBER 0x48, 24
#define CAP(at, bits) 0x80 + at, bits

#define KEY_RIGHTS 0x91, 5 /* atomic, remote write and read, local write and read */
#define KEY_MODE 0x96, 2
#define KEY_QPN 0xa0, 24
#define KEY_TAG 0xb8, 8
#define KEY_PD 0xe8, 24
#define KEY_START 0x100, 64
#define KEY_LENGTH 0x140, 64
#define KEY_UMEM 0x320, 32
#define KEY_UMEM_OFFSET 0x340, 64

#define CQ_RECORD_UMEM 0xa0, 32
#define CQ_LOG_SIZE 0xe3, 5
#define CQ_UAR 0xe8, 24
#define CQ_EQN 0x120, 32
#define CQ_PRODUCED 0x1e8, 24
#define CQ_RECORD 0x240, 64
#define CQ_UMEM_OFFSET 0x280, 64
#define CQ_UMEM 0x2c0, 32

#define RMP_SETS_LIMIT 0xbf, 1
#define QUEUE_STATE 0x108, 4
#define WQ_TYPE 0x280, 4
#define WQ_LIMIT 0x2b0, 16
#define WQ_PD 0x2c8, 24
#define WQ_UAR 0x2e8, 24
#define WQ_RECORD 0x300, 64
#define WQ_LOG_STRIDE 0x38c, 4
#define WQ_LOG_SIZE 0x39b, 5
#define WQ_RECORD_UMEM 0x3c0, 32
#define WQ_UMEM 0x3e0, 32

#define QP_OPTIONS 0x80, 32
#define QP_STATE 0xc0, 4
#define QP_SERVICE 0xc8, 8
#define QP_PD 0xe8, 24
#define QP_MTU 0x100, 3
#define QP_NO_SQ 0x110, 1
#define QP_COUNTER_SET 0x120, 8
#define QP_UAR 0x128, 24
#define QP_USER_INDEX 0x148, 24
#define QP_PEER 0x168, 24
#define QP_LID 0x1b0, 16
#define QP_PORT 0x2a8, 8
#define QP_SEND_CQ 0x4a8, 24
#define QP_RIGHTS 0x550, 3 /* read, write and atomic */
#define QP_RNR_TIMER 0x563, 5
#define QP_RECEIVE_PSN 0x568, 24
#define QP_XRCD 0x588, 24
#define QP_RECEIVE_CQ 0x5a8, 24
#define QP_RECORD 0x5c0, 64
#define QP_RQ_TYPE 0x625, 3
#define QP_SRQ 0x628, 24
#define QP_RECORD_UMEM 0x7e0, 32

#define DCT_USER_INDEX 0xa8, 24
#define DCT_CQ 0xc8, 24
#define DCT_SRQ 0x128, 24
#define DCT_PD 0x148, 24
#define DCT_KEY 0x180, 64
#define DCT_MTU 0x1c5, 3
#define DCT_PORT 0x1c8, 8
#define DCT_KEY_VIOLATIONS 0x200, 32

#define XRC_LOG_SIZE 0x84, 4
#define XRC_LOG_STRIDE 0xa5, 3
#define XRC_DOMAIN 0xa8, 24
#define XRC_CQ 0xc8, 24
#define XRC_RECORD_UMEM 0xe0, 32
#define XRC_USER_INDEX 0x108, 24
#define XRC_PD 0x148, 24
#define XRC_LIMIT 0x160, 16
#define XRC_RECORD 0x1c0, 64
#define XRC_UMEM 0x2c0, 32
#define ARM_LIMIT 0x70, 16

enum { OPTION_WRITE = 1 << 3, OPTION_COUNTER_SET = 1 << 25 };
enum { MAILBOX_BYTES = 1024, RING_ENTRIES = 8 };

struct setting {
    unsigned at, bits;
    uint64_t value;
};

struct mailbox {
    uint8_t in[MAILBOX_BYTES], out[MAILBOX_BYTES];
    size_t in_bytes, out_bytes;
};

/* Mailboxes are never freed. */
#define COMMAND(opcode, ...) CHANGED(command(opcode), __VA_ARGS__)
#define CHANGED(box, ...) \
    changed(box, (struct setting[]){__VA_ARGS__}, COUNT(((struct setting[]){__VA_ARGS__})))
#define BOTH_WAYS(box) (box)->in, (box)->in_bytes, (box)->out, (box)->out_bytes
#define OUT(box, ...) get_bits((box)->out, __VA_ARGS__)

struct mailbox *command(enum opcode opcode);
struct mailbox *changed(struct mailbox *box, const struct setting *settings, size_t count);
uint64_t get_bits(const uint8_t *bytes, unsigned at, unsigned bits);

struct object {
    struct mlx5dv_devx_obj *handle;
    uint32_t number;
};

/* Each must succeed. */
struct mailbox *general(struct mailbox *box);
struct object create(struct mailbox *box);
void modify(struct object object, struct mailbox *box);
struct mailbox *query(struct object object, enum opcode opcode);

/* `error` is what a call gave, which the firmware must have refused with `status`. */
#define CHECK_STATUS(error, box, status) \
    do { \
        CHECK_EQ(error, EREMOTEIO); \
        CHECK_EQ(OUT(box, STATUS), status); \
        CHECK(OUT(box, SYNDROME) != 0); \
    } while (0)
/* The errno, or 0. */
int try_to_create(struct ibv_context *context, struct mailbox *box);

/* A guarded page that is registered as a UMEM. */
struct umem {
    struct buffer buffer;
    struct mlx5dv_devx_umem *handle;
    uint32_t id;
};

struct umem umem_create(unsigned access);

/* One object of each kind that a receiver needs. A queue's doorbell record ends its page. */
struct receiver {
    struct umem data, completions, receives, records;
    struct mlx5dv_devx_uar *uar;
    struct object pd, key, cq, rmp, qp;
    uint32_t lkey, posted, consumed, armings;
};

#define RECORD_OFFSET (4096 - 8)
#define KEY_ADDRESS 0x7000000
#define USER_INDEX 0x123456
#define DC_ACCESS_KEY 0x5ec2e7

struct mailbox *key_command(const struct receiver *receiver);
struct mailbox *cq_command(const struct receiver *receiver);
struct mailbox *rmp_command(const struct receiver *receiver);
struct mailbox *qp_command(const struct receiver *receiver);
struct mailbox *dct_command(const struct receiver *receiver);
struct mailbox *xrc_srq_command(const struct receiver *receiver, struct object domain);
struct receiver *receiver_create(void);
/* Takes the receiver's QP to RTR, and returns a QP of the verbs that is connected to it. */
struct end *receiver_connect(struct receiver *receiver);
/* Into `data`, at this offset. */
void receiver_post(struct receiver *receiver, size_t offset, uint32_t length);
struct mlx5_cqe64 receiver_poll(struct receiver *receiver);
void receiver_arm(struct receiver *receiver);
