#include "checker.h"

#include "dma.h"

#include <sys/socket.h>

enum { CHUNK = 32 * KIB };

/* The bytes pass through the other process's `exposed`, which no case looks at. */
struct request {
    enum ibv_wr_opcode opcode;
    struct region region;
    uint32_t length;
};

static struct end *end;

static uint64_t add_until_told(const struct region *region) {
    uint64_t additions = 0;
    do {
        PERFORM(end, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1, .remote = region);
        if (additions++ == 0)
            rendezvous();
    } while (!is_readable(peer_socket()));
    return additions;
}

static void connect_to_other_side(void) {
    peer_begin("dma/serve");
    traits_meet();
    end = CONNECTED(.bytes = CHUNK);
}

ROUTINE(dma, serve) {
    connect_to_other_side();
    struct request request;
    while (recv(peer_socket(), &request, sizeof request, 0) == sizeof request) {
        struct ibv_sge piece = buffer_piece(&end->exposed, 0, request.length);
        if (is_atomic(request.opcode)) {
            uint64_t additions = add_until_told(&request.region);
            trade(&additions, sizeof additions);
        } else {
            PERFORM(end, .opcode = request.opcode, .pieces = &piece, .piece_count = 1,
                    .remote = &request.region);
            rendezvous();
        }
    }
}

void dma_begin(void) {
    connect_to_other_side();
}

struct ibv_mr *try_pin(const void *bytes, size_t length, unsigned access) {
    return ibv_reg_mr_iova2(adapter()->pd, (void *)bytes, length, (uintptr_t)bytes, access);
}

void unpin(struct ibv_mr *mr) {
    OK(ibv_dereg_mr(mr));
}

static void ask(enum ibv_wr_opcode opcode, struct ibv_mr *mr, size_t offset, uint32_t length) {
    struct request request;
    memset(&request, 0, sizeof request);
    request.opcode = opcode;
    request.region = (struct region){(uintptr_t)mr->addr + offset, mr->rkey};
    request.length = length;
    SYS(send(peer_socket(), &request, sizeof request, MSG_NOSIGNAL));
    rendezvous();
}

/* Between the region and the other process's `exposed`. */
static void move(enum route route, bool inwards, struct ibv_mr *mr, size_t offset,
                 uint32_t length) {
    struct ibv_sge piece = {(uintptr_t)mr->addr + offset, length, mr->lkey};
    if (route == BY_RKEY)
        ask(inwards ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, mr, offset, length);
    else
        PERFORM(end, .opcode = inwards ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, .pieces = &piece,
                .piece_count = 1);
}

void dma_write(enum route route, struct ibv_mr *mr, size_t offset, const uint8_t *bytes,
               size_t length) {
    for (size_t done = 0; done < length; done += CHUNK) {
        uint32_t chunk = MIN(CHUNK, length - done);
        memcpy(end->local.bytes, bytes + done, chunk);
        PERFORM(end, .length = chunk);
        move(route, true, mr, offset + done, chunk);
    }
}

void dma_read(enum route route, struct ibv_mr *mr, size_t offset, uint8_t *bytes, size_t length) {
    for (size_t done = 0; done < length; done += CHUNK) {
        uint32_t chunk = MIN(CHUNK, length - done);
        /* Or a read that moved nothing would find the bytes of the last write. */
        wipe(end->local.bytes, chunk);
        PERFORM(end, .length = chunk);
        move(route, false, mr, offset + done, chunk);
        PERFORM(end, .opcode = IBV_WR_RDMA_READ, .length = chunk);
        memcpy(bytes + done, end->local.bytes, chunk);
    }
}

void dma_start_adding(struct ibv_mr *mr) {
    ask(IBV_WR_ATOMIC_FETCH_AND_ADD, mr, 0, sizeof(uint64_t));
}

uint64_t dma_stop_adding(void) {
    uint64_t additions = 0;
    trade(&additions, sizeof additions);
    return additions;
}
