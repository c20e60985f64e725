/* A device's descriptors in another program, which imports the objects behind them. */
#include "checker.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum { LENGTH = 3000, MR_PATTERN = 1, DM_PATTERN = 2, ANSWER_PATTERN = 3 };
enum way { BY_EXEC, BY_RECVMSG, BY_RECVMMSG, BY_PIDFD_GETFD };

/* The C library has had it since 2.36. */
int pidfd_getfd(int process, int descriptor, unsigned flags) __attribute__((weak));

struct offer {
    int command, channel;
    uint32_t pd, mr, dm;
    uint64_t address;
    dev_t device;
};

union rights {
    struct cmsghdr header;
    char room[CMSG_SPACE(2 * sizeof(int))];
};

static void send_offer(int socket, struct offer offer, bool with_descriptors) {
    union rights rights = {{CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), (int[]){offer.command, offer.channel}, 2 * sizeof(int));
    struct msghdr message = {
        .msg_iov = &(struct iovec){&offer, sizeof offer},
        .msg_iovlen = 1,
        .msg_control = &rights,
        .msg_controllen = with_descriptors ? sizeof rights : 0,
    };
    SYS(sendmsg(socket, &message, 0));
}

static struct offer receive_offer(int socket, enum way way) {
    struct offer offer;
    union rights rights;
    struct mmsghdr message = {.msg_hdr = {
                                  .msg_iov = &(struct iovec){&offer, sizeof offer},
                                  .msg_iovlen = 1,
                                  .msg_control = &rights,
                                  .msg_controllen = sizeof rights,
                              }};
    if (way == BY_RECVMMSG)
        CHECK_EQ(recvmmsg(socket, &message, 1, 0, NULL), 1);
    else
        CHECK_EQ(recvmsg(socket, &message.msg_hdr, 0), sizeof offer);
    if (way == BY_PIDFD_GETFD) {
        int parent = SYS(syscall(SYS_pidfd_open, getppid(), 0));
        offer.command = SYS(pidfd_getfd(parent, offer.command, 0));
        offer.channel = SYS(pidfd_getfd(parent, offer.channel, 0));
    } else if (way != BY_EXEC) {
        memcpy(&offer.command, CMSG_DATA(&rights.header), sizeof(int));
        memcpy(&offer.channel, CMSG_DATA(&rights.header) + sizeof(int), sizeof(int));
    }
    return offer;
}

static dev_t character_device(int descriptor) {
    struct stat status;
    OK(fstat(descriptor, &status));
    CHECK(S_ISCHR(status.st_mode));
    return status.st_rdev;
}

/* Its seed says how the descriptors come. */
ROUTINE(imports, importer) {
    struct offer offer = receive_offer(inherited_descriptor(), run_seed());
    CHECK_EQ(character_device(offer.command), offer.device);

    /* An event names the exporter's CQ. A plain socket would give a byte here. */
    uint64_t event;
    CHECK_EQ(read(offer.channel, &event, sizeof event), sizeof event);

    struct ibv_context *context = MADE(ibv_import_device(offer.command));
    struct ibv_pd *pd = MADE(ibv_import_pd(context, offer.pd));
    struct ibv_mr *mr = MADE(ibv_import_mr(pd, offer.mr));
    CHECK_EQ(mr->length, LENGTH);
    adapter()->context = context;
    adapter()->pd = pd;
    struct end *end = LOOPBACK();
    verify_traffic(end);

    struct region exporters = {offer.address, mr->rkey};
    PERFORM(end, .opcode = IBV_WR_RDMA_READ, .length = LENGTH, .remote = &exporters);
    take_pattern(end->local.bytes, LENGTH, MR_PATTERN);
    fill_pattern(end->local.bytes, LENGTH, ANSWER_PATTERN);
    PERFORM(end, .length = LENGTH, .remote = &exporters);

    uint8_t copy[LENGTH];
    struct ibv_dm *dm = MADE(ibv_import_dm(context, offer.dm));
    OK(ibv_memcpy_from_dm(copy, dm, 0, LENGTH));
    take_pattern(copy, LENGTH, DM_PATTERN);
    OK(ibv_memcpy_to_dm(dm, 0, end->local.bytes, LENGTH));

    end_destroy(end);
    ibv_unimport_dm(dm);
    ibv_unimport_mr(mr);
    ibv_unimport_pd(pd);
    OK(ibv_close_device(context));
}

static void verify_export(enum way way) {
    NEEDS(CONNECTX);
    struct end *end = LOOPBACK(.channel = true);
    OK(ibv_req_notify_cq(end->send_cq, 0));
    PERFORM(end, .length = 0);

    struct ibv_context *context = adapter()->context;
    struct buffer buffer = buffer_create(adapter()->pd, LENGTH);
    struct ibv_dm *dm = MADE(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){.length = LENGTH}));
    fill_pattern(buffer.bytes, LENGTH, DM_PATTERN);
    OK(ibv_memcpy_to_dm(dm, 0, buffer.bytes, LENGTH));
    fill_pattern(buffer.bytes, LENGTH, MR_PATTERN);

    int copy = way == BY_EXEC ? F_DUPFD : F_DUPFD_CLOEXEC, sockets[2];
    struct offer offer = {
        .command = SYS(fcntl(context->cmd_fd, copy, 0)),
        .channel = SYS(fcntl(end->channel->fd, copy, 0)),
        .pd = adapter()->pd->handle,
        .mr = buffer.mr->handle,
        .dm = dm->handle,
        .address = buffer.iova,
        .device = character_device(context->cmd_fd),
    };
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets));
    pid_t importer = spawn_routine("imports/importer", "node1", sockets[1], way);
    send_offer(sockets[0], offer, way == BY_RECVMSG || way == BY_RECVMMSG);
    expect_clean_exit(importer);

    CHECK(!is_readable(end->channel->fd));
    take_pattern(buffer.bytes, LENGTH, ANSWER_PATTERN);
    OK(ibv_memcpy_from_dm(buffer.bytes, dm, 0, LENGTH));
    take_pattern(buffer.bytes, LENGTH, ANSWER_PATTERN);
    verify_traffic(end);
}

SOLO(imports, after_exec) {
    verify_export(BY_EXEC);
}

SOLO(imports, by_recvmsg) {
    verify_export(BY_RECVMSG);
}

SOLO(imports, by_recvmmsg) {
    verify_export(BY_RECVMMSG);
}

SOLO(imports, by_pidfd_getfd) {
    /* Yama and containers' seccomp profiles may forbid the call. */
    int self = syscall(SYS_pidfd_open, getpid(), 0);
    if (!pidfd_getfd || pidfd_getfd(self, self, 0) < 0)
        skip_case();
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    verify_export(BY_PIDFD_GETFD);
}

/* Its seed is the handle of a PD that only the descriptor has kept. */
ROUTINE(imports, successor) {
    struct ibv_context *context = MADE(ibv_import_device(inherited_descriptor()));
    adapter()->context = context;
    adapter()->pd = MADE(ibv_import_pd(context, run_seed()));
    verify_traffic(LOOPBACK());
}

SOLO(imports, by_the_program_that_replaces_the_opener) {
    NEEDS(CONNECTX);
    exec_routine("imports/successor", adapter()->context->cmd_fd, adapter()->pd->handle);
}
