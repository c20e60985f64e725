/* Seeded MADs that are right enough to reach the agents, with anything at all wrong in them. */
#include "management.h"

#define ANY(...) \
    ({ \
        static const uint32_t choices_[] = {__VA_ARGS__}; \
        choices_[random_below(COUNT(choices_))]; \
    })

enum { ROUNDS = 20000, CONGESTION = 0x21 };
static const int classes[] = {SUBNET, DIRECTED, ADMINISTRATION, 4, 9, 10, CONGESTION, LONG_VENDOR};

static bool one_in(uint32_t odds) {
    return random_below(odds) == 0;
}

static void scramble(void *start, size_t length, uint32_t odds) {
    for (uint8_t *byte = start; length--; byte++)
        if (one_in(odds))
            *byte = one_in(2) ? random_below(256) : ANY(0, 1, 2, 4, 10, 11, 0x80, 0xff);
}

static struct packet random_packet(void) {
    uint32_t agent = random_below(COUNT(classes));
    int class = classes[agent];
    int method = ANY(GET, GET, SET, SET, SET, SEND, 0x05, 0x07, GET_TABLE, 0x14, DELETE, 0x81);
    int attribute =
        one_in(8) ? ANY(1, 2, 3, 0xf3, 0xff90) : 0x10 + random_below(one_in(2) ? 12 : 44);
    int lid = ANY(10, 10, 10, 11, 12, 13, 14, 20, 23, 24, 33, UNUSED_LID, 0, 0xc000, 0xffff);
    struct packet packet = request(class, method, attribute, lid);
    struct mad *mad = &packet.mad;
    packet.header.id = agent;
    packet.header.timeout_ms = random_below(3);
    packet.header.retries = random_below(2);
    mad->class_version += class == CONGESTION;
    mad->modifier = htobe32(random_below(one_in(4) ? UINT32_MAX >> random_below(32) : 9));
    scramble(mad->body, sizeof mad->body, ANY(1, 4, 30, 200));
    if (class == DIRECTED && !one_in(8)) {
        packet.header.lid = mad->smp.dr_slid = mad->smp.dr_dlid = 0xffff;
        mad->hop_count = random_below(4);
        for (int hop = 1; hop <= mad->hop_count; hop++)
            mad->smp.path[hop] = hop == 1 ? 1 : random_below(10);
    } else if (class == ADMINISTRATION && !one_in(4)) {
        mad->sa.flags = 0;
        mad->sa.components = htobe64(random_key() & random_key() & ANY(0, 0xff, 0x3ffff));
    }
    if (one_in(4))
        scramble(&packet, offsetof(struct packet, mad.body), 20);
    return packet;
}

static void send_random_mads(bool may_configure) {
    static union {
        struct packet packet;
        uint8_t bytes[MIB];
    } buffer;
    int fd = open_umad(0), answers = 0;
    FOR_EACH(class, classes)
        SYS(add_agent(fd, *class, 0));
    for (int round = 0; round < ROUNDS; round++) {
        note("MAD %d", round);
        buffer.packet = random_packet();
        struct mad *mad = &buffer.packet.mad;
        if ((mad->class == SUBNET || mad->class == DIRECTED) && mad->method == SET) {
            /* With an M_Key, a port would ignore all that follows. */
            if (mad->attribute == htobe16(PORT_INFO))
                memset(mad->smp.data, 0, sizeof mad->smp.m_key);
            mad->method = may_configure ? SET : GET;
        }
        ssize_t length = one_in(10) ? random_below(2000) : sizeof buffer.packet;
        ssize_t written = write(fd, &buffer, length);
        REQUIRE(written == length || errno == EINVAL || errno == EIO, "write: %m");
        while (is_readable(fd)) {
            SYS(read(fd, &buffer, sizeof buffer));
            answers += buffer.packet.header.status == 0;
            memset(&buffer, 0, 2000);
        }
    }
    CHECK_LE(ROUNDS / 100, answers);
}

static void random_queries(void) {
    send_random_mads(false);
}

static void random_mads(void) {
    send_random_mads(true);
}

const struct command random_commands[] = {COMMAND(random_queries), COMMAND(random_mads), {}};
