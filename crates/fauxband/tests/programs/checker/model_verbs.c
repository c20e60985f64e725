/* Regions against the model of pinned pages. */
#include "checker.h"

#include "model.h"

static struct ibv_mr *regions[PIN_SLOTS];

static bool register_slot(int slot, uint8_t *bytes, size_t length, bool is_writable) {
    unsigned writing = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    regions[slot] = try_pin(bytes, length, IBV_ACCESS_REMOTE_READ | (is_writable ? writing : 0));
    return regions[slot];
}

static void deregister_slot(int slot) {
    unpin(regions[slot]);
}

static enum route random_route(void) {
    return random_below(2) ? BY_RKEY : BY_LKEY;
}

static void write_slot(int slot, size_t offset, const uint8_t *bytes, size_t length) {
    dma_write(random_route(), regions[slot], offset, bytes, length);
}

static void read_slot(int slot, size_t offset, uint8_t *bytes, size_t length) {
    dma_read(random_route(), regions[slot], offset, bytes, length);
}

static const struct pinner verbs = {true, register_slot, deregister_slot, write_slot, read_slot};

SOLO(model, regions_behave_as_pinned_pages) {
    dma_begin();
    compare_with_model(&verbs);
}

static void *sleep_for_ever(void *unused) {
    pause();
    FAIL("the second thread was interrupted");
    return unused;
}

SOLO(model, regions_behave_as_pinned_pages_beside_a_second_thread) {
    pthread_t thread;
    dma_begin();
    OK(pthread_create(&thread, NULL, sleep_for_ever, NULL));
    compare_with_model(&verbs);
}
