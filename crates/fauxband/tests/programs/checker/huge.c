/* The largest message. Each side has one big buffer, to halve the memory this takes. */
#include "checker.h"

static struct end *connect_huge(void) {
    struct end *end = UNCONNECTED();
    struct buffer *big = plays(ROLE_INITIATOR) ? &end->local : &end->exposed;
    buffer_destroy(big);
    *big = buffer_create(end->pd, GIB + 1);
    CHECK_EQ(adapter()->port.max_msg_sz, GIB);
    return end_connect(end);
}

PAIR(huge, gibibyte_write_read_and_send_arrive_whole) {
    struct end *end = connect_huge();
    TRANSFER(end, .opcode = IBV_WR_RDMA_WRITE, .length = GIB, .remote_offset = 1);
    TRANSFER(end, .opcode = IBV_WR_RDMA_READ, .length = GIB, .local_offset = 1);
    TRANSFER(end, .opcode = IBV_WR_SEND, .length = GIB);
}

PAIR(huge, one_byte_more_is_a_local_length_error) {
    struct end *end = connect_huge();
    verify_failure(end, (struct work){.length = GIB + 1}, IBV_WC_LOC_LEN_ERR);
    verify_target_unaffected(end);
}
