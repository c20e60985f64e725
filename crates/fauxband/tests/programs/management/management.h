/* MADs on the raw umad files. */
#pragma once
#define _GNU_SOURCE

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/ib_user_mad.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "../checker/check.h"

enum { SUBNET = 0x01, ADMINISTRATION = 0x03, VENDOR = 0x0b, LONG_VENDOR = 0x30, DIRECTED = 0x81 };
enum { GET = 0x01, SET = 0x02, SEND = 0x03, GET_TABLE = 0x12, DELETE = 0x15, RESPONSE = 0x80 };
enum { NODE_INFO = 0x11, PORT_INFO = 0x15, MEMBER_RECORD = 0x38 };

/* Of the mixed fabric: the ports of umad0 and umad1, their switch, and a LID that nobody has. */
enum { FIRST_LID = 11, SECOND_LID = 12, SWITCH_LID = 10, UNUSED_LID = 99 };

struct mad {
    uint8_t base_version, class, class_version, method;
    __be16 status;
    uint8_t hop_pointer, hop_count;
    __be32 agent, transaction;
    __be16 attribute, reserved;
    __be32 modifier;
    union {
        struct {
            __be64 m_key;
            __be16 dr_slid, dr_dlid;
            uint8_t reserved[28], data[64], path[64], return_path[64];
        } smp;
        struct __attribute__((packed)) {
            uint8_t version, type, flags, status;
            __be32 segment, length;
            __be64 sm_key;
            __be16 record_words, reserved;
            __be64 components;
            uint8_t data[200];
        } sa;
        uint8_t body[232];
    };
};

struct packet {
    struct ib_user_mad_hdr header;
    struct mad mad;
};
_Static_assert(sizeof(struct packet) == 64 + 256, "a header with a P_Key index, and a MAD");

int open_device(const char *kind, int number, int flags);
/* Blocking, and with the long header. */
int open_umad(int number);
/* Returns its ID, or -1. It serves `method`, unless that is 0. */
int add_agent(int fd, int class, int method);
/* From agent 0, with a transaction of its own and a timeout that does not expire. */
struct packet request(int class, int method, int attribute, int lid);
void post(int fd, const struct packet *packet);
struct packet take(int fd);
struct packet ask(int fd, struct packet packet);
bool is_readable(int fd);
/* From the first port of mlx5_`adapter`. */
unsigned long port_number(int adapter, const char *file);

struct command {
    const char *name;
    void (*run)(void);
};
#define COMMAND(function) {#function, function}
/* Each ends with an empty entry. */
extern const struct command file_commands[], random_commands[], verbs_commands[];
/* The number after the command's name. */
extern unsigned long argument;
