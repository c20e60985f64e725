/* umad and issm behave as in Linux's drivers/infiniband/core/user_mad.c. */
#include "management.h"

#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>

#define HEADER sizeof(struct ib_user_mad_hdr)
#define OLD_HEADER sizeof(struct ib_user_mad_hdr_old)
#define MAD_HEADER offsetof(struct mad, body)
#define IS_SM 0x2

static int open_agent(int number, int class, int method) {
    int fd = open_umad(number);
    CHECK_EQ(add_agent(fd, class, method), 0);
    return fd;
}

static struct packet switch_query(void) {
    return request(SUBNET, GET, NODE_INFO, SWITCH_LID);
}

static void *unmapped_page(void) {
    return mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void check_header_length(int fd, size_t length) {
    struct packet packet = switch_query();
    uint8_t *mad = (uint8_t *)&packet + length;
    memmove(mad, &packet.mad, sizeof packet.mad);
    CHECK_EQ(write(fd, &packet, length + 256), length + 256);
    CHECK_EQ(read(fd, &packet, length + 256), length + 256);
    CHECK_EQ(packet.header.length, length + 256);
    CHECK_EQ(be16toh(packet.header.lid), SWITCH_LID);
    CHECK_EQ(mad[offsetof(struct mad, method)], GET | RESPONSE);
}

static void header_has_a_pkey_index_only_on_request(void) {
    int fd = SYS(open_device("umad", 0, 0));
    SYS(add_agent(fd, SUBNET, 0));
    CHECK_ERRNO(ioctl(fd, IB_USER_MAD_ENABLE_PKEY) < 0, EINVAL);
    check_header_length(fd, OLD_HEADER);

    check_header_length(open_agent(0, SUBNET, 0), HEADER);

    fd = SYS(open_device("umad", 0, 0));
    struct ib_user_mad_reg_req2 agent = {.flags = ~0u};
    CHECK_ERRNO(ioctl(fd, IB_USER_MAD_REGISTER_AGENT2, &agent) < 0, EINVAL);
    CHECK_EQ(agent.flags, IB_USER_MAD_REG_FLAGS_CAP);
    agent.flags = 0;
    OK(ioctl(fd, IB_USER_MAD_REGISTER_AGENT2, &agent));
    check_header_length(fd, HEADER);
}

static void a_file_has_32_agents(void) {
    int fd = open_umad(0);
    for (int id = 0; id < 32; id++)
        CHECK_EQ(add_agent(fd, SUBNET, 0), id);
    CHECK_ERRNO(add_agent(fd, SUBNET, 0) < 0, ENOMEM);
    uint32_t id = 7;
    OK(ioctl(fd, IB_USER_MAD_UNREGISTER_AGENT, &id));
    CHECK_ERRNO(ioctl(fd, IB_USER_MAD_UNREGISTER_AGENT, &id) < 0, EINVAL);
    CHECK_EQ(add_agent(fd, SUBNET, 0), id);

    struct packet query = switch_query();
    query.header.id = 31;
    CHECK_EQ(ask(fd, query).header.id, 31);
}

static void a_method_has_one_owner_on_a_port(void) {
    int owner = open_agent(0, VENDOR, GET), other = open_umad(0);
    CHECK_ERRNO(add_agent(other, VENDOR, GET) < 0, EINVAL);
    SYS(add_agent(other, VENDOR, SET));
    int client = open_agent(1, VENDOR, GET);
    OK(close(owner));
    CHECK_EQ(be16toh(ask(client, request(VENDOR, GET, 1, FIRST_LID)).mad.status), 0x000c);
    SYS(add_agent(other, VENDOR, GET));
}

static void bad_writes_are_refused(void) {
    int fd = open_agent(0, DIRECTED, 0);
    struct packet packet = switch_query();
    CHECK_ERRNO(write(fd, &packet, 0) < 0, EINVAL);
    CHECK_ERRNO(write(fd, &packet, HEADER + 35) < 0, EINVAL);
    CHECK_ERRNO(write(fd, unmapped_page(), sizeof packet) < 0, EFAULT);
    packet.header.id = 32;
    CHECK_ERRNO(write(fd, &packet, sizeof packet) < 0, EINVAL);
    packet.header.id = 1;
    CHECK_ERRNO(write(fd, &packet, sizeof packet) < 0, EIO);

    packet = request(DIRECTED, GET, NODE_INFO, 0xffff);
    packet.mad.smp.dr_slid = packet.mad.smp.dr_dlid = 0xffff;
    packet.mad.hop_count = 1;
    packet.mad.smp.path[1] = 2;
    CHECK_ERRNO(write(fd, &packet, sizeof packet) < 0, EINVAL);
    packet.mad.smp.path[1] = 1;
    CHECK_EQ(be16toh(ask(fd, packet).mad.status), 0x8000);
    CHECK(!is_readable(fd));
}

static void bad_reads_keep_the_message(void) {
    int fd = open_agent(0, SUBNET, 0);
    struct packet query = switch_query(), answer;
    post(fd, &query);
    CHECK_ERRNO(read(fd, &answer, HEADER - 1) < 0, EINVAL);
    CHECK_ERRNO(read(fd, &answer, sizeof answer - 1) < 0, EINVAL);
    CHECK_ERRNO(read(fd, unmapped_page(), sizeof answer) < 0, EFAULT);
    CHECK(is_readable(fd));
    CHECK_EQ(take(fd).mad.transaction, query.mad.transaction);
    /* The size is checked before there is any waiting. */
    CHECK_ERRNO(read(fd, &answer, HEADER - 1) < 0, EINVAL);
}

static void a_pending_transaction_cannot_be_repeated(void) {
    int fd = open_agent(0, SUBNET, 0);
    struct packet lost = request(SUBNET, GET, NODE_INFO, UNUSED_LID), answered = switch_query();
    post(fd, &lost);
    CHECK_ERRNO(write(fd, &lost, sizeof lost) < 0, EINVAL);
    post(open_agent(0, SUBNET, 0), &lost);
    ask(fd, answered);
    ask(fd, answered);
}

static void a_request_is_retried_and_then_reported(void) {
    int client = open_agent(0, VENDOR, 0), server = open_agent(1, VENDOR, GET);
    struct packet query = request(VENDOR, GET, 7, SECOND_LID), report, copy;
    query.header.timeout_ms = 5;
    query.header.retries = 2;
    post(client, &query);
    CHECK_EQ(read(client, &report, sizeof report), HEADER + MAD_HEADER);
    CHECK_EQ(report.header.status, ETIMEDOUT);
    CHECK_EQ(be16toh(report.header.lid), SECOND_LID);
    CHECK_EQ(report.mad.transaction, query.mad.transaction);
    for (int try = 0; try < 3; try++) {
        copy = take(server);
        CHECK_EQ(be16toh(copy.header.lid), FIRST_LID);
        CHECK_EQ(copy.mad.transaction, query.mad.transaction);
        CHECK(copy.mad.agent != 0);
    }
    CHECK(!is_readable(server));

    /* A response that comes too late is dropped, so the next one is the first to be read. */
    query = request(VENDOR, GET, 7, SECOND_LID);
    post(client, &query);
    struct packet responses[] = {copy, take(server)};
    FOR_EACH(response, responses) {
        response->mad.method |= RESPONSE;
        post(server, response);
    }
    CHECK_EQ(take(client).mad.transaction, query.mad.transaction);
}

static void a_long_message_waits_for_a_buffer_that_fits(void) {
    enum { OUI_END = 15, LENGTH = HEADER + 50001 };
    static union {
        struct packet packet;
        uint8_t bytes[LENGTH];
    } sent, got;
    int client = open_agent(0, LONG_VENDOR, 0), server = open_agent(1, LONG_VENDOR, SEND);
    sent.packet = request(LONG_VENDOR, SEND, 1, SECOND_LID);
    sent.packet.header.timeout_ms = 0;
    sent.packet.mad.body[OUI_END] = 1;
    struct packet follower = sent.packet;
    follower.mad.transaction = ~follower.mad.transaction;
    sent.packet.mad.sa.flags = 1;
    size_t data = HEADER + MAD_HEADER + OUI_END + 1;
    for (size_t at = data; at < LENGTH; at++)
        sent.bytes[at] = random_below(256);
    CHECK_EQ(write(client, &sent, LENGTH), LENGTH);
    WAIT_UNTIL(is_readable(server));
    post(client, &follower);

    CHECK_ERRNO(read(server, &got, sizeof got.packet - 1) < 0, EINVAL);
    size_t sizes[] = {sizeof got.packet, LENGTH - 1};
    FOR_EACH(size, sizes) {
        CHECK_ERRNO(read(server, &got, *size) < 0, ENOSPC);
        CHECK_EQ(got.packet.header.length, LENGTH);
        OK(memcmp(got.bytes + data, sent.bytes + data, sizeof got.packet - data));
        CHECK(is_readable(server));
    }
    CHECK_EQ(read(server, &got, LENGTH), LENGTH);
    OK(memcmp(got.bytes + data, sent.bytes + data, LENGTH - data));
    CHECK_EQ(take(server).mad.transaction, follower.mad.transaction);
}

static void ignore(int signal) {
    (void)signal;
}

/* Again and again, since one may come before the call that it is to interrupt. */
static void interrupt_every(long microseconds) {
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL));
}

static void a_signal_interrupts_a_blocking_read(void) {
    int fd = open_agent(0, SUBNET, 0);
    struct packet packet;
    interrupt_every(2000);
    CHECK_ERRNO(read(fd, &packet, sizeof packet) < 0, EINTR);
    interrupt_every(0);
    ask(fd, switch_query());
}

static void poll_shows_whether_a_message_waits(void) {
    struct pollfd file = {SYS(open_device("umad", 0, O_NONBLOCK)), POLLIN | POLLOUT, 0};
    OK(ioctl(file.fd, IB_USER_MAD_ENABLE_PKEY));
    SYS(add_agent(file.fd, SUBNET, 0));
    struct packet packet = switch_query();
    post(file.fd, &packet);
    CHECK_EQ(poll(&(struct pollfd){file.fd, POLLIN, 0}, 1, -1), 1);
    CHECK_EQ(poll(&file, 1, 0), 1);
    CHECK_EQ(file.revents, POLLIN | POLLOUT);
    take(file.fd);
    CHECK_EQ(poll(&file, 1, 0), 1);
    CHECK_EQ(file.revents, POLLOUT);
    CHECK_ERRNO(read(file.fd, &packet, sizeof packet) < 0, EAGAIN);
}

static void unread_mads_are_kept_in_order(void) {
    enum { MANY = 20000 };
    int fd = open_agent(0, SUBNET, 0);
    for (int sent = 0; sent < MANY; sent++) {
        struct packet query = switch_query();
        post(fd, &query);
    }
    for (int transaction = 1; transaction <= MANY; transaction++) {
        struct packet answer = take(fd);
        CHECK_EQ(answer.header.status, 0);
        CHECK_EQ(be32toh(answer.mad.transaction), transaction);
    }
    CHECK(!is_readable(fd));
}

static bool is_sm(void) {
    return port_number(0, "cap_mask") & IS_SM;
}

static pid_t start_holder(void) {
    pid_t child = SYS(fork());
    if (child == 0) {
        SYS(open_device("issm", 0, 0));
        pause();
    }
    WAIT_UNTIL(is_sm());
    return child;
}

static pid_t doomed;

static void kill_doomed(int signal) {
    (void)signal;
    kill(doomed, SIGKILL);
}

static void issm_has_one_holder_until_it_dies(void) {
    CHECK(!is_sm());
    doomed = start_holder();
    CHECK_ERRNO(open_device("issm", 0, O_NONBLOCK) < 0, EAGAIN);
    OK(close(SYS(open_device("issm", 1, O_NONBLOCK))));
    interrupt_every(2000);
    CHECK_ERRNO(open_device("issm", 0, 0) < 0, EINTR);

    struct sigaction restarting = {.sa_handler = kill_doomed, .sa_flags = SA_RESTART};
    OK(sigaction(SIGALRM, &restarting, NULL));
    int fd = SYS(open_device("issm", 0, 0));
    interrupt_every(0);
    SYS(waitpid(doomed, NULL, 0));
    CHECK(is_sm());
    OK(close(fd));
    CHECK(!is_sm());

    OK(kill(start_holder(), SIGKILL));
    WAIT_UNTIL(!is_sm());
}

static void outlive_the_daemon(void) {
    int fd = open_agent(0, SUBNET, 0);
    struct packet packet = switch_query();
    puts("ready");
    fflush(stdout);
    CHECK_ERRNO(read(fd, &packet, sizeof packet) < 0, EIO);
    CHECK(is_readable(fd));
    CHECK_ERRNO(write(fd, &packet, sizeof packet) < 0, EIO);
    OK(close(fd));
}

const struct command file_commands[] = {
    COMMAND(header_has_a_pkey_index_only_on_request),
    COMMAND(a_file_has_32_agents),
    COMMAND(a_method_has_one_owner_on_a_port),
    COMMAND(bad_writes_are_refused),
    COMMAND(bad_reads_keep_the_message),
    COMMAND(a_pending_transaction_cannot_be_repeated),
    COMMAND(a_request_is_retried_and_then_reported),
    COMMAND(a_long_message_waits_for_a_buffer_that_fits),
    COMMAND(a_signal_interrupts_a_blocking_read),
    COMMAND(poll_shows_whether_a_message_waits),
    COMMAND(unread_mads_are_kept_in_order),
    COMMAND(issm_has_one_holder_until_it_dies),
    COMMAND(outlive_the_daemon),
    {},
};
