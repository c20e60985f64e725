/* Raw Ethernet queues, between the two adapters of one host. */
#pragma once
#define _GNU_SOURCE

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../checker/check.h"

enum { DEPTH = 128, ROOM = 10240, MTU = 1500, ETHERNET_HEADER = 14 };

/* A context, with one buffer to send from and one for each receive. */
struct end {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    uint8_t mac[6];
    uint8_t (*buffers)[ROOM];
    unsigned buffers_used;
};

/* A raw packet QP or a work queue, with a CQ of its own. */
struct queue {
    struct end *end;
    struct ibv_cq_ex *cq;
    struct ibv_qp *qp;
    struct ibv_wq *wq;
};

/* What goes into a frame's headers. An address is the last byte of one. */
struct headers {
    const uint8_t *to;
    uint16_t vlan;
    bool ipv6, tcp;
    uint8_t source, destination;
    uint16_t source_port, destination_port;
};

struct frame {
    size_t length;
    uint8_t bytes[ROOM];
};

struct arrival {
    enum ibv_wc_status status;
    uint32_t length, tag;
    uint16_t vlan;
    unsigned flags;
    const uint8_t *bytes;
};

extern const uint8_t GROUP[6], STRANGER[6];

struct end *open_end(int adapter);
struct queue *new_qp(struct end *end, uint32_t create_flags, uint32_t mlx5_flags);
struct queue *new_wq(struct end *end, uint32_t create_flags);
struct ibv_qp *new_rss_qp(struct queue **queues, unsigned log_count, uint64_t fields,
                          uint8_t key[40]);
void move_qp(struct ibv_qp *qp, enum ibv_qp_state state);
void move_wq(struct ibv_wq *wq, enum ibv_wq_state state);
void post_receives(struct queue *queue, unsigned count);
void post_receive_of(struct queue *queue, uint32_t length);

/* `specs` are `count` specifications, one after the other. NULL if it is refused. */
struct ibv_flow *try_flow(struct ibv_qp *qp, struct ibv_flow_attr attributes, const void *specs,
                          size_t length, int count);
struct ibv_flow_spec_eth to_mac(const uint8_t mac[6]);
struct ibv_flow *steer(struct ibv_qp *qp, const uint8_t mac[6]);

struct frame build(struct headers headers, size_t length);
/* Returns the completion's status. Without a delay, the frame has then arrived if it ever will. */
enum ibv_wc_status try_send(struct queue *from, const struct frame *frame, unsigned flags);
void send_frame(struct queue *from, const struct frame *frame);
bool arrives(struct queue *queue, struct arrival *arrival);
struct arrival expect_frame(struct queue *queue, const struct frame *frame);
void expect_nothing(struct queue *queue);

long read_number(const char *directory, const char *file);

void frame_bytes(void);
void offloads(void);
void lengths(void);
void switching(void);
void loopback(void);
void dead_link(void);
void lossy_link(void);
void states(void);
void uses(void);
void beside_dc_targets(void);
void broken_queues(void);
void filters(void);
void priorities(void);
void special_rules(void);
void bad_rules(void);
void matchers(void);
void rss(void);
void delay_drop(void);
void unprivileged(void);
